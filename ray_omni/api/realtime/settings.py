"""A session's settings: the model's defaults, and the checks of any change to them."""

from typing import Any

from ray_omni.api.abilities import check_model, check_route
from ray_omni.api.realtime.schema import SessionSettings
from ray_omni.common.blame import blaming
from ray_omni.common.errors import BadRequest
from ray_omni.pipeline.control.model_info import ModelInfo
from ray_omni.pipeline.protocol.request import Request
from ray_omni.schemas.body import parse
from ray_omni.schemas.tools import WireChoice, tool_fields


def default_settings(info: ModelInfo, intent: str | None = None) -> SessionSettings:
    answers = "chat" in info.abilities and intent != "transcription"
    session = {
        "type": "realtime" if answers else "transcription",
        "audio": {"input": {"turn_detection": {}}, "output": {"voice": next(iter(info.voice_names()), None)}},
        "output_modalities": ["audio" if info.voices else "text"],
    }
    check_route("chat" if answers else "transcription", info)
    return checked_settings(session, "", info)


def checked_settings(values: dict[str, Any], root: str, info: ModelInfo) -> SessionSettings:
    """Parse a session's settings, and check them against the model. `root` is where they are in the event."""
    settings = parse(SessionSettings, values, root)
    check_model(settings.model, info)
    check_route("chat" if settings.answers else "transcription", info)
    # Clients may set `tool_choice` before the tools, so it is checked against them only when a response is made.
    check_tools(settings, "auto", root)
    if voice := info.unaliased(settings.audio.output.voice):
        with blaming(f"{root}.audio.output.voice"):
            info.voice(voice)
    if hints := settings.audio.input.transcription:
        with blaming(f"{root}.audio.input.transcription.prompt"):
            info.check_transcription_prompt(hints.context)
    if not (settings.answers or settings.audio.input.transcription):
        # A session that makes no answers always transcribes.
        return parse(SessionSettings, settings.changed_by({"audio": {"input": {"transcription": {}}}}))
    return settings


def check_tools(settings: SessionSettings, choice: WireChoice, root: str) -> None:
    try:
        Request(say="Any request checks its tools.", **tool_fields(settings.tools, choice, None))
    except BadRequest as error:
        raise BadRequest(f"{root}.{error}", f"{root}.{error.param}") from None
