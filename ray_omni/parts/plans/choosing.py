"""The plan of the choice step, which leads either to calls or to an answer in words."""

import json
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ray_omni.engines.prompt import Prompt
from ray_omni.parts.plans.sampling import GREEDY
from ray_omni.parts.plans.thinking import check_schemas, settle_grammar
from ray_omni.pipeline.protocol.events import FinishReason
from ray_omni.pipeline.protocol.graph import INGRESS, EndOfInput, Plan, PoolId, StreamSpec, Work
from ray_omni.pipeline.protocol.request import Request, Sampling
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.stages.streams import ANSWER, answer_events
from ray_omni.stages.thinker import ThinkerParams
from ray_omni.text.chat.answer_format import AnswerFormat
from ray_omni.text.choice.grammar import choice_grammar
from ray_omni.text.choice.questions import with_question_about
from ray_omni.text.choice.review import Call, Token, review
from ray_omni.text.choice.transcript import NO_CALL

#: This ends a model that loops inside an argument, if the request has no `max_tokens`.
_MOST_TOKENS = 1024


def plan_choice(
    request: Request, prompt: Prompt, plan_words: Callable[[Request], Plan], context: int, checks_values: bool
) -> Plan:
    """`prompt` is the choice step's own. `plan_words` plans the answer, if the model chooses to give one."""
    # The answer is planned first, so that whatever is wrong with it is refused before the caller's stream starts.
    words = plan_words(request)
    answer_work = words.work["thinker"]
    sampling = replace(GREEDY, max_tokens=request.thinker.max_tokens or _MOST_TOKENS)
    form = AnswerFormat(grammar=choice_grammar(request))
    params = ThinkerParams(prompt, sampling, form=form, logprobs=request.logprobs or 0, is_internal=True)
    shorter, longer = sorted([len(prompt.token_ids), answer_work.prompt_tokens])
    work = Work(
        params,
        prompt_tokens=longer,
        new_tokens=answer_work.new_tokens,
        other_prompt_tokens=shorter,
        media_bytes=sum(item.values.nbytes for item in prompt.media),
    )
    work.check_fit(PoolId("thinker"), context)

    async def check() -> None:
        check_schemas(request)
        await settle_grammar(params, request, partial(choice_grammar, request, only_strict=True))
        if words.check:
            await words.check()

    def decide(streams: Mapping[str, Stream]) -> Plan:
        items = streams[ANSWER].read()
        line = [Token(text, extras["logprobs"][0][2]) for _, text, extras in items]
        if streams[ANSWER].finish == "length" and not NO_CALL.startswith("".join(token.text for token in line)):
            return _plan_calls(request, prompt, items, [], "length")
        decision = review(line, request.messages, request.tools, checks_values)
        if decision.calls:
            return _plan_calls(request, prompt, items, decision.calls, "tool_calls")
        # After a tool's result, the model has that to tell.
        if decision.lack and request.messages[-1].role == "user":
            messages = with_question_about(decision.lack, request.messages)
            # A small model that samples often forgets to ask.
            return plan_words(
                replace(request, messages=messages, thinker=request.thinker.over(Sampling(temperature=0)))
            )
        return words

    return Plan(
        {"thinker": work},
        [StreamSpec(ANSWER, "thinker", journaled=True)],
        affinity=words.affinity,
        prompt_tokens=shorter + longer,
        then=decide,
        check=check,
        starts_stream=True,
    )


def _plan_calls(
    request: Request, prompt: Prompt, items: Sequence[Any], calls: Sequence[Call], finish: FinishReason
) -> Plan:
    """A plan with no stage, which gives the caller the calls and the tokens that the model wrote for them."""
    hidden = {"logprobs"} if request.logprobs is None else set()
    answer: list[Any] = [
        [token, "", {key: extras[key] for key in extras.keys() - hidden}] for token, _, extras in items
    ]
    written = [[at, call.tool.name, json.dumps(call.arguments, ensure_ascii=False)] for at, call in enumerate(calls)]
    answer[-1][2]["calls"] = written

    async def source() -> AsyncIterator[list[Any] | EndOfInput]:
        yield answer
        yield EndOfInput(finish)

    stream = StreamSpec(ANSWER, INGRESS, to_event=answer_events())
    return Plan(streams=[stream], inputs={ANSWER: source()}, prompt_tokens=len(prompt.token_ids))
