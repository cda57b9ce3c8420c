"""The thinker stage, over either engine. It decides where an answer ends and what the talker gets."""

import math
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from ray_omni.engines.base import Engine, Generation, Output
from ray_omni.engines.prompt import Prompt
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.worker.stage import Stage, Task
from ray_omni.stages.answer import Answer
from ray_omni.stages.streams import ANSWER, ANSWER_HIDDEN_STATES, PROMPT_HIDDEN_STATES, SPEECH_TEXT
from ray_omni.text.chat.answer_format import AnswerFormat
from ray_omni.text.chat.grammar import Matcher, TokenTable

#: The key under which a prefill pool sends its count of cached tokens, beside the KV cache.
_CACHED_TOKENS = "cached_tokens"


@dataclass(eq=False)
class ThinkerParams:
    prompt: Prompt
    sampling: Sampling
    #: An answer that is given, for a talker that needs the thinker's hidden states to read it aloud.
    given_answer: list[int] | None = None
    form: AnswerFormat = field(default_factory=AnswerFormat)
    logprobs: int | None = None
    #: Whether only the ingress reads this answer. Then nothing but its grammar or its length ends it.
    is_internal: bool = False


@dataclass
class _ThinkerState:
    answer: Answer
    #: Whether the request has been added to the engine.
    in_engine: bool = False
    #: Follows the answer through its grammar, if it has one. It is compiled on another thread.
    matcher: Future[Matcher] | None = None
    #: By token index, the hidden states that have not been sent and may yet be spoken.
    held_states: dict[int, torch.Tensor] = field(default_factory=dict)
    #: How many of the answer's hidden states the engine has given.
    states_seen: int = 0
    #: The prefill pool's count of cached tokens, if there is one. It has computed all the rest of the prompt.
    cached_by_prefill: int | None = None


_ThinkerTask = Task[ThinkerParams, _ThinkerState]


def _cache_hit(state: _ThinkerState, output: Output) -> dict[str, int]:
    """The count of cached tokens goes with the answer's first token, so the journal keeps it through a failover."""
    count = output.cached_tokens if state.cached_by_prefill is None else state.cached_by_prefill
    is_first = not state.answer.sampled
    return {"cached_tokens": count} if count and is_first else {}


class ThinkerStage(Stage[ThinkerParams, _ThinkerState]):
    params_type = ThinkerParams

    def __init__(
        self,
        pool: PoolId,
        engine: Engine,
        decode: Callable[[list[int]], str],
        vocabulary: TokenTable,
        eos_tokens: Collection[int],
        *,
        stop_strings: Sequence[str] = (),
        suppressed_tokens: Sequence[int] = (),
    ) -> None:
        """The last three arguments are the checkpoint's own, and hold for every request."""
        super().__init__(pool)
        self.engine = engine
        # The hidden state of the last answer token takes one more step, and so one more position.
        self.context: int = engine.context - 1
        self._decode = decode
        self._vocabulary = vocabulary
        self._eos_tokens = eos_tokens
        self._stop_strings = stop_strings
        self._suppressed_tokens = list(suppressed_tokens)

    def stats(self) -> dict[str, Any]:
        return super().stats() | self.engine.stats()

    def close(self) -> None:
        super().close()
        self.engine.close()

    def _open(self, task: _ThinkerTask) -> None:
        params = task.params
        answer = self._new_answer(params)
        # After a crash, the journal's tokens bring the answer and its grammar back to where they were.
        tokens = params.given_answer or [item[0] for item in task.job.replay(ANSWER).items]
        for token in tokens:
            answer.push(token)
        task.state = _ThinkerState(answer)
        if params.form.grammar and self.pool_id.role != "prefill" and not answer.finish:
            task.state.matcher = self._vocabulary.compile(params.form.grammar, tokens)
            task.state.matcher.add_done_callback(lambda _: self.wake())

    def _new_answer(self, params: ThinkerParams) -> Answer:
        if params.given_answer is not None:
            return Answer(self._decode, (), (), len(params.given_answer), limit_reason="stop")
        sampling = params.sampling
        stop_tokens = set(sampling.stop_token_ids)
        stop_strings = [*sampling.stop, *params.form.stop_strings]
        if not sampling.ignore_eos:
            stop_tokens.update(self._eos_tokens)
            stop_strings += [] if params.is_internal else self._stop_strings
        room = self.context - len(params.prompt.token_ids)
        limit = min(sampling.max_tokens or room, room)
        return Answer(self._decode, stop_tokens, stop_strings, limit, form=params.form)

    def _ready(self, task: _ThinkerTask) -> bool:
        matcher = task.state.matcher
        if not task.has_all_input or (matcher and not matcher.done()):
            return False
        if matcher:
            matcher.result()  # If the grammar could not be compiled, this fails the request.
        return True

    def _advance(self, tasks: list[_ThinkerTask]) -> list[_ThinkerTask]:
        for task in tasks:
            if not task.state.in_engine:
                self.guard(task, self._begin)
        moving = {task.key: task.state.matcher for task in tasks if task.key in self.tasks}
        masks = {key: matcher.result().mask for key, matcher in moving.items() if matcher}
        batch = []
        for output in self.engine.step(list(moving), masks):
            if stepped := self.tasks.get(output.key):
                batch.append(stepped)
                self.guard(stepped, partial(self._take, output=output))
        return list(dict.fromkeys(batch))

    def _close(self, task: _ThinkerTask) -> None:
        self.engine.remove(task.key)
        if hasattr(task, "state") and task.state.matcher:
            task.state.matcher.cancel()  # A grammar that still waits for a thread is never compiled.

    def _begin(self, task: _ThinkerTask) -> None:
        """Add the request to the engine, unless the journal had all of its answer."""
        params = task.params
        prefill_only = self.pool_id.role == "prefill"
        if not prefill_only:
            self._send_text(task)
            if self._finish_if_done(task):
                return
        kv = task.inputs.get(self.pool_id.kv_stream)
        forced = [] if prefill_only else [item[0] for item in task.state.answer.sampled]
        prefilled = None
        if kv:
            prefilled = dict(kv.take()[0])
            task.state.cached_by_prefill = int(prefilled.pop(_CACHED_TOKENS))
        generation = Generation(
            task.key,
            params.prompt,
            params.sampling,
            forced,
            prefill_only,
            prefilled,
            is_masked=task.state.matcher is not None,
            logprobs=params.logprobs,
            banned=self._suppressed_tokens,
        )
        self.engine.add(generation)
        task.state.in_engine = True

    def _take(self, task: _ThinkerTask, output: Output) -> None:
        if output.error:
            raise output.error
        if output.prefilled is not None:
            handoff = output.prefilled | {_CACHED_TOKENS: torch.tensor([output.cached_tokens])}
            self.emit(task, self.pool_id.kv_stream, [handoff], "stop")
            self.finish(task)
            return
        state = task.state
        answer = task.state.answer
        if output.token is not None and not answer.finish:
            answer.push(output.token, **self._logprobs(output), **_cache_hit(state, output))
            self._send_text(task)
            if state.matcher and not answer.finish:
                self._follow_grammar(task, state.matcher.result(), output.token)
        if output.hidden_states is not None:
            self._take_hidden_states(task, output.hidden_states)
        if state.held_states:
            self._send_spoken_states(task)
        if self.pool_id.role != "prefill":
            self._finish_if_done(task)

    def _follow_grammar(self, task: _ThinkerTask, matcher: Matcher, token: int) -> None:
        matcher.advance([token])
        if task.params.is_internal and matcher.is_complete:
            # Only a stop token can follow, so the engine need not spend a step on it.
            end = min(self._eos_tokens)
            task.state.answer.push(end, logprobs=[[end, b"", 0.0]])
            self._send_text(task)

    def _take_hidden_states(self, task: _ThinkerTask, states: torch.Tensor) -> None:
        """The prompt's states come first, and are sent at once. The answer's are held until judged spoken."""
        owed = len(task.params.prompt.captured_positions) - task.sent[PROMPT_HIDDEN_STATES]
        if owed:
            self.emit(task, PROMPT_HIDDEN_STATES, states[:owed], "stop" if len(states) >= owed else None)
        for row in states[owed:]:
            task.state.held_states[task.state.states_seen] = row
            task.state.states_seen += 1

    def _send_spoken_states(self, task: _ThinkerTask) -> None:
        answer = task.state.answer
        held = task.state.held_states
        unsent = answer.spoken_indices[task.sent[ANSWER_HIDDEN_STATES] :]
        if due := [held[index] for index in unsent if index in held]:
            self.emit(task, ANSWER_HIDDEN_STATES, torch.stack(due))
        task.state.held_states = {index: row for index, row in held.items() if index >= answer.judged}

    def _logprobs(self, output: Output) -> dict[str, Any]:
        """The `logprobs` of an item of `ANSWER`, without the tokens that a grammar has ruled out."""
        rows = [
            [token, self._vocabulary.utf8(token), logprob]
            for token, logprob in output.logprobs or ()
            if logprob > -math.inf
        ]
        return {"logprobs": rows} if rows else {}

    def _send_text(self, task: _ThinkerTask) -> None:
        answer = task.state.answer
        self.emit(task, ANSWER, answer.sampled[task.sent[ANSWER] :], answer.finish)
        if SPEECH_TEXT in task.job.routes:
            self.emit(task, SPEECH_TEXT, answer.spoken[task.sent[SPEECH_TEXT] :], answer.finish)

    def _finish_if_done(self, task: _ThinkerTask) -> bool:
        """Finish the request if its answer has ended and the talker has every hidden state that it reads."""
        answer = task.state.answer
        prompt = task.params.prompt
        owed = len(prompt.captured_positions) - task.sent[PROMPT_HIDDEN_STATES]
        if prompt.captures_answer:
            owed += len(answer.spoken) - task.sent[ANSWER_HIDDEN_STATES]
        if not answer.finish or owed:
            return False
        self.emit(task, ANSWER_HIDDEN_STATES, [], answer.finish)
        self.finish(task)
        return True
