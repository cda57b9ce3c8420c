"""Which routes the served model has, and which model names a request may use."""

from ray_omni.api.errors import UnknownModel
from ray_omni.common.errors import BadRequest, quoted
from ray_omni.pipeline.control.model_info import Ability, ModelInfo

#: Each route is served by a model that has one of these abilities.
_ROUTES = {
    "/v1/chat/completions": {"chat"},
    "/v1/responses": {"chat"},
    "/v1/realtime": {"chat", "transcription"},
    "/v1/audio/speech": {"speech"},
    "/v1/audio/transcriptions": {"transcription"},
    "/v1/audio/translations": {"transcription"},
}


def check_model(name: str | None, info: ModelInfo) -> None:
    if name and not info.answers_to(name):
        raise UnknownModel(f"The model {quoted(name)} is not served here. Use {info.name!r}.", "model")


def check_route(ability: Ability, info: ModelInfo) -> None:
    if ability not in info.abilities:
        raise BadRequest(f"{info.refusal(ability)} Its routes are {', '.join(served_routes(info))}.", "model")


def served_routes(info: ModelInfo) -> list[str]:
    routes = [route for route, abilities in _ROUTES.items() if abilities & info.abilities]
    return [route for route in routes if info.translates or route != "/v1/audio/translations"]
