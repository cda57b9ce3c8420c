"""The plan of a text that is given, and is to be read aloud."""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any

from ray_omni.common.checks import is_text
from ray_omni.common.errors import BadRequest
from ray_omni.pipeline.protocol.graph import INGRESS, Plan, StreamSpec
from ray_omni.pipeline.protocol.request import Request
from ray_omni.pipeline.settings import Flow
from ray_omni.stages.streams import SPEECH_TEXT, text_delta
from ray_omni.text.markdown import shows_anything
from ray_omni.text.markdown.code_notice import notice_in

#: This is about a token's length, so that `flow.tokens_ahead` means the same for a model with no tokenizer.
_PIECE_CHARACTERS = 4


def plan_reading(
    request: Request, more: AsyncIterable[str] | None, split: Callable[[str], list[Any]], flow: Flow
) -> Plan:
    """The request's own text is the answer, and goes from the ingress to the talker. `split` makes it into items."""
    if request.speak and more is None:
        require_visible_text(request.say or "")
    first = split(request.say or "")

    async def text() -> AsyncIterator[list[Any]]:
        yield first
        if more is not None:
            async for piece in more:
                if not is_text(piece):
                    raise BadRequest("Each piece of more must be valid Unicode text.", "more")
                yield await asyncio.to_thread(split, piece)

    targets = ["talker"] if request.speak else []
    stream = StreamSpec(SPEECH_TEXT, INGRESS, targets, window=flow.tokens_ahead, to_event=text_delta)
    return Plan(streams=[stream], inputs={SPEECH_TEXT: text()})


def split_evenly(text: str) -> list[Any]:
    """Cut a text into items of the speech text, without a tokenizer."""
    starts = range(0, len(text), _PIECE_CHARACTERS)
    return [[None, text[start : start + _PIECE_CHARACTERS]] for start in starts]


def require_visible_text(markdown: str) -> None:
    if not shows_anything(markdown):
        message = "say: nothing is left to read. Comments, scripts, front matter and struck-out text are silent."
        raise BadRequest(message, "say")


def code_notice(request: Request, language: str | None) -> str | None:
    """What is said in place of a block of code, or None if the code is read. A model's own answer is read whole."""
    return None if request.say is None or request.read_code else notice_in(language)
