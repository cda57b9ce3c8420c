"""Pieces of plans that several families use. A family adds them together."""

import asyncio
import hashlib
import secrets
from collections.abc import AsyncIterable, AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

import soxr
import torch

from ray_omni.engines.prompt import Prompt
from ray_omni.models.chat.format import ChatFormat
from ray_omni.models.chat.grammar_trial import find_fault
from ray_omni.pipeline.errors import BadRequest
from ray_omni.pipeline.protocol.checks import is_text
from ray_omni.pipeline.protocol.graph import INGRESS, Affinity, Plan, PoolId, StreamSpec, Work
from ray_omni.pipeline.protocol.request import Audio, Image, Request, Sampling, Video
from ray_omni.pipeline.settings import Flow
from ray_omni.stages.answer_format import AnswerFormat
from ray_omni.stages.streams import ANSWER, ANSWER_HIDDEN_STATES, PROMPT_HIDDEN_STATES, SPEECH_TEXT, text_delta
from ray_omni.stages.thinker import ThinkerParams
from ray_omni.text.markdown import shows_anything

_NEUTRAL = Sampling(
    temperature=1.0, top_p=1.0, top_k=0, repetition_penalty=1.0, presence_penalty=0.0, frequency_penalty=0.0
)


def stage_seed(request: Request, stage: str) -> int:
    """Unless it has a seed of its own, each stage draws from a sequence that follows from the request's."""
    if (own := getattr(request, stage).seed) is not None:
        return own
    return int.from_bytes(hashlib.blake2b(f"{request.seed}/{stage}".encode(), digest_size=7).digest(), "little")


def stage_sampling(request: Request, stage: str, defaults: Sampling) -> Sampling:
    """With no None left but `max_tokens`."""
    return replace(getattr(request, stage).over(defaults).over(_NEUTRAL), seed=stage_seed(request, stage))


def plan_thinking(
    request: Request,
    prompt: Prompt,
    defaults: Sampling,
    chat: ChatFormat,
    flow: Flow,
    given: list[int] | None = None,
    talker_reads_text: bool = False,
) -> Plan:
    """The thinker writes the answer, or takes a `given` one. If it is to be spoken, the caller adds a talker."""
    form = chat.answer_format(request, prompt.token_ids) if given is None else AnswerFormat()
    form = replace(form, pauses_at_calls=talker_reads_text)
    params = ThinkerParams(prompt, stage_sampling(request, "thinker", defaults), given, form, request.logprobs)
    new_tokens = (request.thinker.max_tokens, "max_tokens") if given is None else (len(given), "say")
    media_bytes = sum(item.values.nbytes for item in prompt.media)
    work = Work(params, len(prompt.token_ids), *new_tokens, media_bytes)
    work.check_fit(PoolId("thinker"), chat.context)  # Now, so that it need not wait for a lease to be refused.
    to_event = partial(text_delta, call_prefix=f"call_{secrets.token_hex(10)}_")
    streams = [StreamSpec(ANSWER, "thinker", journaled=True, window=flow.tokens_ahead, to_event=to_event)]
    if request.speak:
        streams.append(StreamSpec(SPEECH_TEXT, "thinker", ["talker"], window=flow.tokens_ahead))
    if prompt.captured_positions:
        streams.append(StreamSpec(PROMPT_HIDDEN_STATES, "thinker", ["talker"], is_prompt=True))
    if prompt.captures_answer:
        streams.append(StreamSpec(ANSWER_HIDDEN_STATES, "thinker", ["talker"]))
    check = partial(_check_grammar, form.grammar, request) if form.grammar else None
    return Plan({"thinker": work}, streams, affinity=_affinity(request), prompt_tokens=work.prompt_tokens, check=check)


async def _check_grammar(grammar: str, request: Request) -> None:
    if request.thinker.ignore_eos:
        raise BadRequest("ignore_eos cannot be set for an answer that is held to a schema or to tools.", "ignore_eos")
    if fault := await find_fault(grammar):
        is_forced = request.tool_choice not in ("auto", "none")
        param = "tools" if is_forced or request.schema is None else "schema"
        raise BadRequest(f"{param}: the JSON Schema cannot be enforced: {fault}.", param)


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


def require_visible_text(markdown: str) -> None:
    if not shows_anything(markdown):
        message = "say: nothing is left to read. Comments, scripts, front matter and struck-out text are silent."
        raise BadRequest(message, "say")


def at_rate(audio: Audio, rate: int) -> torch.Tensor:
    samples = audio.samples.astype("float32")
    return torch.from_numpy(samples if audio.sample_rate == rate else soxr.resample(samples, audio.sample_rate, rate))


def _affinity(request: Request) -> Affinity:
    """A turn is known by all its messages. The turn before it ended where the last answer begins."""
    digest, turn, previous_turn = hashlib.blake2b(digest_size=7), 0, 0
    for message in request.messages:
        if message.role == "assistant":
            previous_turn = turn
        for part in message.parts:
            digest.update(part.encode() if isinstance(part, str) else _fingerprint(part))
        turn = int.from_bytes(digest.digest(), "little")
    return Affinity(turn, previous_turn)


def _fingerprint(part: Audio | Image | Video) -> bytes:
    array = part.samples if isinstance(part, Audio) else part.frames if isinstance(part, Video) else part.pixels
    return array.flat[:: max(1, array.size // 256)].tobytes()
