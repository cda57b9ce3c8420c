"""The thinker stage, over either engine. It decides where an answer ends and what the talker gets."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch

from ray_omni.engines.base import Engine, Generation, Output
from ray_omni.pipeline.protocol.messages import (
    ANSWER,
    ANSWER_HIDDEN_STATES,
    PROMPT_HIDDEN_STATES,
    SPEECH_TEXT,
    THINKER_KV,
)
from ray_omni.pipeline.worker.stage import Stage, Task
from ray_omni.stages.answer import Answer


@dataclass
class _Writing:
    answer: Answer
    in_engine: bool = False
    #: Rows of answer tokens that may yet turn out to overlap a stop string.
    held_states: list[torch.Tensor] = field(default_factory=list)


class ThinkerStage(Stage[_Writing]):
    def __init__(
        self, pool: str, engine: Engine, decode: Callable[[list[int]], str], eos_tokens: Collection[int]
    ) -> None:
        super().__init__(pool)
        self.engine = engine
        # The row of the last answer token takes one more step, and so one more position.
        self.context: int = engine.context - 1
        self._decode = decode
        self._eos_tokens = eos_tokens

    def stats(self) -> dict[str, Any]:
        return super().stats() | self.engine.stats()

    def close(self) -> None:
        super().close()
        self.engine.close()

    def _open(self, task: Task[_Writing]) -> None:
        job, sampling = task.job, task.job.sampling
        stop_tokens = {*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._eos_tokens)}
        room = self.context - len(job.prompt.token_ids)
        limit = len(job.forced) if job.forced_finish else min(sampling.max_tokens or room, room)
        answer = Answer(self._decode, stop_tokens, sampling.stop, limit, job.forced_finish or "length")
        for token in job.forced:
            answer.push(token)
        task.state = _Writing(answer)

    def _ready(self, task: Task[_Writing]) -> bool:
        return task.has_all_input

    def _advance(self, tasks: list[Task[_Writing]]) -> None:
        for task in tasks:
            if not task.state.in_engine:
                self.guard(task, self._begin)
        for output in self.engine.step([task.key for task in tasks if task.key in self.tasks]):
            if writer := self.tasks.get(output.key):
                self.guard(writer, lambda task, output=output: self._take(task, output))  # type: ignore[misc]

    def _close(self, task: Task[_Writing]) -> None:
        self.engine.remove(task.key)

    def _begin(self, task: Task[_Writing]) -> None:
        job, prefill_only = task.job, THINKER_KV in task.job.routes
        if not prefill_only:
            self._send_text(task)
            if self._finish_if_done(task):
                return
        prefilled = task.inputs[THINKER_KV].read()[0] if THINKER_KV in task.inputs else None
        forced = [] if prefill_only else list(job.forced)
        self.engine.add(Generation(task.key, job.prompt, job.sampling, forced, prefill_only, prefilled))
        task.state.in_engine = True

    def _take(self, task: Task[_Writing], output: Output) -> None:
        if output.error:
            raise output.error
        if output.prefilled is not None:
            self.emit(task, THINKER_KV, [output.prefilled], "stop")
            self.finish(task)
            return
        answer, held = task.state.answer, task.state.held_states
        if output.token is not None and not answer.finish:
            answer.push(output.token)
            self._send_text(task)
        if output.hidden_states is not None:
            owed = len(task.job.prompt.captured_positions) - task.sent[PROMPT_HIDDEN_STATES]
            if owed:
                self.emit(
                    task,
                    PROMPT_HIDDEN_STATES,
                    output.hidden_states[:owed],
                    "stop" if len(output.hidden_states) >= owed else None,
                )
            held += output.hidden_states[owed:].unbind()
        if count := min(len(held), len(answer.words) - task.sent[ANSWER_HIDDEN_STATES]):
            self.emit(task, ANSWER_HIDDEN_STATES, torch.stack(held[:count]))
            del held[:count]
        self._finish_if_done(task)

    def _send_text(self, task: Task[_Writing]) -> None:
        answer = task.state.answer
        self.emit(task, ANSWER, answer.sampled[task.sent[ANSWER] :], answer.finish)
        self.emit(task, SPEECH_TEXT, answer.words[task.sent[SPEECH_TEXT] :], answer.finish)

    def _finish_if_done(self, task: Task[_Writing]) -> bool:
        """The answer has ended, and the talker has one row for each word and each prompt position it wants."""
        answer, prompt = task.state.answer, task.job.prompt
        states_owed = len(prompt.captured_positions) - task.sent[PROMPT_HIDDEN_STATES]
        if prompt.captures_answer:
            states_owed += len(answer.words) - task.sent[ANSWER_HIDDEN_STATES]
        if not answer.finish or states_owed:
            return False
        self.emit(task, ANSWER_HIDDEN_STATES, [], answer.finish)
        self.finish(task)
        return True
