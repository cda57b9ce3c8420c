"""The plan of an answer that the thinker writes."""

import hashlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ray_omni.common.errors import BadRequest, quoted
from ray_omni.engines.prompt import Prompt
from ray_omni.media.items import Audio, Video
from ray_omni.parts.plans.sampling import stage_sampling
from ray_omni.pipeline.protocol.graph import Affinity, Plan, PoolId, StreamSpec, Work
from ray_omni.pipeline.protocol.request import Part, Request, Sampling
from ray_omni.pipeline.settings import Flow
from ray_omni.stages.streams import ANSWER, ANSWER_HIDDEN_STATES, PROMPT_HIDDEN_STATES, SPEECH_TEXT, answer_events
from ray_omni.stages.thinker import ThinkerParams
from ray_omni.text.chat.answer_format import AnswerFormat
from ray_omni.text.chat.format import ChatFormat
from ray_omni.text.chat.grammar_trial import find_fault
from ray_omni.text.chat.grammars import write_grammar
from ray_omni.text.chat.json_schema import circular_reference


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
    if given is None:
        answer_format = chat.answer_format(request, prompt.token_ids)
        new_tokens = request.thinker.max_tokens
    else:
        answer_format = AnswerFormat()
        new_tokens = len(given)
    answer_format = replace(answer_format, pauses_at_calls=talker_reads_text)

    sampling = stage_sampling(request, "thinker", defaults)
    params = ThinkerParams(prompt, sampling, given, answer_format, request.logprobs)
    work = Work(
        params,
        prompt_tokens=len(prompt.token_ids),
        new_tokens=new_tokens,
        new_tokens_param="max_tokens" if given is None else "say",
        media_bytes=sum(item.values.nbytes for item in prompt.media),
    )
    # A request that cannot fit is refused now, so that it does not wait for a lease first.
    work.check_fit(PoolId("thinker"), chat.context)

    async def check() -> None:
        check_schemas(request)
        await settle_grammar(params, request, partial(write_grammar, request, answer_format, only_strict=True))

    return Plan(
        {"thinker": work},
        _streams(request, prompt, flow),
        affinity=_affinity(request),
        prompt_tokens=work.prompt_tokens,
        check=check if answer_format.grammar else None,
    )


def _streams(request: Request, prompt: Prompt, flow: Flow) -> list[StreamSpec]:
    streams = [StreamSpec(ANSWER, "thinker", journaled=True, window=flow.tokens_ahead, to_event=answer_events())]
    if request.speak:
        streams.append(StreamSpec(SPEECH_TEXT, "thinker", ["talker"], window=flow.tokens_ahead))
    if prompt.captured_positions:
        streams.append(StreamSpec(PROMPT_HIDDEN_STATES, "thinker", ["talker"], is_prompt=True))
    if prompt.captures_answer:
        streams.append(StreamSpec(ANSWER_HIDDEN_STATES, "thinker", ["talker"]))
    return streams


def check_schemas(request: Request) -> None:
    """Refuse what llguidance would compile, and then fail on in the middle of the answer."""
    if request.thinker.ignore_eos:
        raise BadRequest("ignore_eos cannot be set for an answer that is held to a schema or to tools.", "ignore_eos")
    schemas = [("schema", request.schema or {}), *(("tools", tool.parameters) for tool in request.tools)]
    for param, schema in schemas:
        if reference := circular_reference(schema):
            cause = f"$ref {quoted(reference)} only leads back to itself, so no value satisfies it"
            raise BadRequest(f"{param}: the JSON Schema cannot be enforced: {cause}.", param)


async def settle_grammar(params: ThinkerParams, request: Request, write_looser: Callable[[], str | None]) -> None:
    """Make sure that the grammar compiles. If it does not, one that enforces only the strict tools takes its place."""
    assert params.form.grammar
    fault = await find_fault(params.form.grammar)
    if fault and (looser := write_looser()):
        params.form = replace(params.form, grammar=looser)
        fault = await find_fault(looser)
    if fault:
        is_forced = request.tool_choice not in ("auto", "none")
        param = "tools" if is_forced or request.schema is None or params.is_internal else "schema"
        raise BadRequest(f"{param}: the JSON Schema cannot be enforced: {fault}.", param)


def _affinity(request: Request) -> Affinity:
    """A turn is known by a digest of all its messages. The turn before it ended where the last answer begins."""
    digest = hashlib.blake2b(digest_size=7)
    turn = 0
    previous_turn = 0
    for message in request.messages:
        if message.role == "assistant":
            previous_turn = turn
        for part in message.parts:
            digest.update(_fingerprint(part))
        turn = int.from_bytes(digest.digest(), "little")
    return Affinity(turn, previous_turn)


def _fingerprint(part: Part) -> bytes:
    """A few hundred values are enough to tell media apart, and quick to hash."""
    if isinstance(part, str):
        return part.encode()
    if isinstance(part, Audio):
        array = part.samples
    elif isinstance(part, Video):
        array = part.frames
    else:
        array = part.pixels
    return array.flat[:: max(1, array.size // 256)].tobytes()
