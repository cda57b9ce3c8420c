"""What the routes share: reading JSON bodies, and writing streams."""

import base64
import json
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic_core
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ray_omni.api.errors import TooLarge, UnknownModel, Unsupported, describe
from ray_omni.pipeline.control.service import Ability, ModelInfo
from ray_omni.pipeline.errors import BadRequest, quoted

# Millions of tiny values fit in a body, and checking them would hold up the event loop for minutes.
_MAX_COMMAS = 250_000
#: How many runs of words `X-Left-Out` lists, and how much of each.
_HEADER_ITEMS = 10
_HEADER_CHARACTERS = 24
#: Each is served by a model that has one of these abilities.
_ROUTES = {
    "/v1/chat/completions": {"chat"},
    "/v1/responses": {"chat"},
    "/v1/realtime": {"chat", "transcription"},
    "/v1/audio/speech": {"speech"},
    "/v1/audio/transcriptions": {"transcription"},
    "/v1/audio/translations": {"transcription"},
}

T = TypeVar("T")
B = TypeVar("B", bound="Body")
Items = Annotated[tuple[T, ...], Field(max_length=10_000, fail_fast=True)]
VoiceName = Annotated[str, BeforeValidator(lambda v: v.get("id") if isinstance(v, dict) else v)]


class Body(BaseModel):
    """A JSON object. Null is the same as absent, and unknown fields are ignored."""

    model_config = ConfigDict(allow_inf_nan=False)

    #: Fields that would change the answer, each with the values, besides empty ones, that would not.
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            raise ValueError("Input should be an object")
        for name, harmless in cls.unsupported.items():
            if value.get(name) not in (None, "", [], {}, *harmless):
                raise pydantic_core.PydanticCustomError("unsupported", "is not supported", {"field": name})
        kept = {k: v for k, v in value.items() if k not in cls.unsupported}
        return {k: v for k, v in kept.items() if v is not None or k not in cls.model_fields}


def load_json(data: bytes) -> Any:
    """Unlike `json.loads`, this refuses NaN, half of a surrogate pair and very deep nesting."""
    if data.count(b",") > _MAX_COMMAS:
        raise TooLarge(f"The body has too many values: over {_MAX_COMMAS:,} commas.")
    try:
        return pydantic_core.from_json(data.decode(json.detect_encoding(data)), allow_inf_nan=False)
    except UnicodeError:
        raise BadRequest("The body is not valid UTF-8.") from None
    except ValueError as error:
        raise BadRequest(f"The body is not valid JSON: {error}.") from None


def parse(kind: type[B], value: Any, root: str = "") -> B:
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        fault = error.errors(include_input=False)[0]
    path = root + "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
    if fault["type"] == "unsupported":
        param = f"{path}.{fault['ctx']['field']}".lstrip(".")
        raise Unsupported(f"{param} is not supported with this value. Leave it out.", param)
    param = path.lstrip(".")
    cause = fault["msg"].removeprefix("Value error, ").replace("tuple", "list").replace("Tuple", "List")
    raise BadRequest(f"{param or 'The body'}: {cause}.", param or None)


def check_model(name: str | None, info: ModelInfo) -> None:
    if name and not info.answers_to(name):
        raise UnknownModel(f"The model {quoted(name)} is not served here. Use {info.name!r}.", "model")


def check_route(ability: Ability, info: ModelInfo) -> None:
    if ability not in info.abilities:
        raise BadRequest(f"{info.refusal(ability)} Its routes are {', '.join(served_routes(info))}.", "model")


def served_routes(info: ModelInfo) -> list[str]:
    routes = [route for route, abilities in _ROUTES.items() if abilities & info.abilities]
    return [route for route in routes if info.translates or route != "/v1/audio/translations"]


def pick_voice(name: str | None, info: ModelInfo) -> str | None:
    return info.unaliased(name)


def b64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def timings_header(timings: dict[str, Any]) -> dict[str, str]:
    """For a reply whose body is not JSON."""
    return {"X-Timings": json.dumps(timings, separators=(",", ":"))}


def left_out_field(left_out: Sequence[str]) -> dict[str, Any]:
    """For a reply or an event in JSON: the words that the voice could not read, if there are any."""
    return {"left_out": list(left_out)} if left_out else {}


def left_out_header(left_out: Sequence[str]) -> dict[str, str]:
    """The same for a reply whose body is sound. Proxies refuse long headers, so a long list is cut short."""
    shown = [words if len(words) <= _HEADER_CHARACTERS else f"{words[:_HEADER_CHARACTERS]}..." for words in left_out]
    if len(shown) > _HEADER_ITEMS:
        shown[_HEADER_ITEMS:] = ["..."]
    return {"X-Left-Out": json.dumps(shown, separators=(",", ":"))} if shown else {}


def sse(event: dict[str, Any]) -> bytes:
    # ASCII only: some clients split lines at characters such as U+2028.
    return f"data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()


class Streamed(Response):
    """Sends its headers with the first piece, so that an earlier failure is a plain HTTP error.

    The next piece is asked for only once the last was sent, and `pieces` is closed however this ends.
    """

    def __init__(
        self,
        pieces: AsyncGenerator[bytes, None],
        media_type: str = "text/event-stream",
        late_headers: Callable[[], dict[str, str]] = dict,
    ) -> None:
        """`late_headers` gives the headers that are known only once the first piece has been made."""
        self.pieces = pieces
        self.media_type = media_type
        self.background = None
        self._late_headers = late_headers
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = b""
        async with aclosing(self.pieces):
            piece: bytes | None = await anext(self.pieces, b"")
            self.headers.update(self._late_headers())
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while piece is not None:
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                try:
                    piece = await anext(self.pieces, None)
                except Exception as error:
                    if self.media_type != "text/event-stream":
                        raise  # Raw audio has no place for an error, so the connection is cut.
                    piece, ending = None, sse({"error": describe(error, scope["state"]["request_id"])})
        await send({"type": "http.response.body", "body": ending})
