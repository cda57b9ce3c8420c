"""The talker stage for models that sample codec frames, each fed with the next word of the answer."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch

from ray_omni.engines.torch.decoder import Decoder
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.runner import Runner
from ray_omni.engines.torch.sampler import History, Sampler
from ray_omni.engines.torch.scheduler import Seq, Span
from ray_omni.engines.torch.transfer import move, upload
from ray_omni.kernels.operands import Linear
from ray_omni.pipeline.errors import HandoffError
from ray_omni.pipeline.protocol.messages import (
    ANSWER_HIDDEN_STATES,
    CODES,
    PROMPT_HIDDEN_STATES,
    SPEECH_TEXT,
    TALKER_KV,
    Job,
    Prompt,
)
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.worker.stage import Stage, Task, most_urgent
from ray_omni.stages.first_audio import FirstAudio
from ray_omni.stages.vocoder import Vocoder

if TYPE_CHECKING:
    from ray_omni.pipeline.settings import Pool


class TalkerModel(Protocol):
    """After its prompt, position i takes frame i - 1 (first, `opening_frame`) and word i (then end, then pad).

    `Prompt.talker_length` counts the position of the first word, so the rest of the prompt needs no answer.
    """

    decoder: Decoder
    #: Gives the logits of a frame's first code, with all that is neither sound nor a stop ruled out.
    head: Linear
    context: int
    frame_seconds: float
    opening_frame: list[int]
    end_token: int
    pad_token: int
    stop_codes: list[int]
    #: Codes that the repetition penalty applies to from the start.
    prompt_codes: list[int]

    def prompt_layout(self, prompt: Prompt) -> tuple[list[int], torch.Tensor | None]:
        """The thinker's positions that open the talker's prompt, and the rotary positions that they get here."""

    def prompt_inputs(self, job: Job, rows: torch.Tensor | None) -> torch.Tensor:
        """The inputs before the first word's."""

    def speech_inputs(self, frames: torch.Tensor, tokens: torch.Tensor, rows: torch.Tensor | None) -> torch.Tensor: ...

    def complete_frames(
        self, hidden: torch.Tensor, first: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
    ) -> torch.Tensor:
        """Whole frames (rows, codes), given their first codes."""


@dataclass
class _Speech:
    frames: list[list[int]]
    history: History
    limit: int
    seq: Seq | None = None
    prompt_inputs: torch.Tensor | None = field(default=None, repr=False)


def _words_known(task: Task[_Speech]) -> int:
    """How many words can be fed. Once all are in, there is no end of padding."""
    streams = [task.inputs[name] for name in (SPEECH_TEXT, ANSWER_HIDDEN_STATES) if name in task.inputs]
    lengths = [stream.length for stream in streams]
    if any(stream.complete and stream.length < max(lengths) for stream in streams):
        raise HandoffError(f"The talker got {lengths[-1]} rows for {lengths[0]} answer tokens.")
    return sys.maxsize if all(stream.complete for stream in streams) else min(lengths)


class TalkerStage(Stage[_Speech]):
    def __init__(
        self, pool: str, model: TalkerModel, settings: Pool, graphs: Graphs, short_cut: Vocoder | None = None
    ) -> None:
        super().__init__(pool)
        self.model = model
        self.sampler = Sampler(graphs.kernels, model.head.outputs, settings.max_requests)
        self.runner = Runner(model.decoder, settings, model.context, graphs)
        self.context: int = self.runner.context
        self.first_audio = FirstAudio(short_cut, self) if short_cut else None
        self._prefill_only = pool.endswith("_prefill")
        self.paced_input = None if self._prefill_only else SPEECH_TEXT
        self._frame_sampler = _FrameSampler(self)

    def stats(self) -> dict[str, Any]:
        return super().stats() | self.runner.stats()

    def close(self) -> None:
        super().close()
        if self.first_audio:
            self.first_audio.close()

    def _open(self, task: Task[_Speech]) -> None:
        job = task.job
        room = self.context - job.prompt.talker_length
        frames, opening = list(job.forced), self.model.prompt_codes
        banned = self.model.stop_codes if job.sampling.ignore_eos else ()
        history = History(lambda: opening + [frame[0] for frame in frames], len(opening), banned)
        task.state = _Speech(frames, history, min(job.sampling.max_tokens or room, room))
        self.emit(task, CODES, job.forced)

    def _close(self, task: Task[_Speech]) -> None:
        self.runner.scheduler.remove(task.key)

    def _used(self, task: Task[_Speech]) -> int:
        return min(len(task.state.frames), task.inputs[SPEECH_TEXT].length)

    def _ready(self, task: Task[_Speech]) -> bool:
        if self._settled_finish(task):
            return True
        if not all(
            stream.complete for name, stream in task.inputs.items() if name in (PROMPT_HIDDEN_STATES, TALKER_KV)
        ):
            return False
        state, before_words = task.state, task.job.prompt.talker_length - 1
        seq = state.seq = state.seq or self._admit(task)
        seq.length = before_words + (0 if self._prefill_only else min(len(state.frames) + 1, _words_known(task)))
        # A prefilled prompt is loaded together with the first word.
        return seq.computed < seq.length and (seq.length > before_words or not seq.prefilled)

    def _advance(self, tasks: list[Task[_Speech]]) -> None:
        for task in tasks:
            if finish := self._settled_finish(task):
                self._end(task, finish)
        speaking = most_urgent([task for task in tasks if task.key in self.tasks])
        self.runner.step([task.state.seq for task in speaking if task.state.seq], self._frame_sampler)
        if self.first_audio:
            self.first_audio.submit()

    def _settled_finish(self, task: Task[_Speech]) -> str | None:
        """Why the speech is over without another step, if it is."""
        if self._prefill_only:
            return None
        if task.inputs[SPEECH_TEXT].complete and not task.inputs[SPEECH_TEXT].length:
            return "stop"
        return task.job.forced_finish or ("length" if len(task.state.frames) >= task.state.limit else None)

    def _admit(self, task: Task[_Speech]) -> Seq:
        prompt = task.job.prompt
        kept, positions = self.model.prompt_layout(prompt)
        seq = Seq(task.key, 0, positions)
        if TALKER_KV in task.inputs:
            (seq.prefilled,) = task.inputs[TALKER_KV].read()
        else:
            rows: Any = task.inputs[PROMPT_HIDDEN_STATES].read() if PROMPT_HIDDEN_STATES in task.inputs else []
            if len(rows) != len(prompt.captured_positions):
                raise HandoffError(
                    f"The talker got {len(rows)} rows for {len(prompt.captured_positions)} prompt places."
                )
            identity = {position: prompt.token_ids[position] for position in kept}
            for position, row in zip(prompt.captured_positions, rows, strict=True):
                digest = hashlib.blake2b(row.view(torch.uint8).numpy().data, digest_size=7).digest()
                identity[position] = -1 - int.from_bytes(digest, "little")
            seq.identity = list(identity.values())
            kernels = self.model.decoder.kernels
            on_device = move(rows.to(kernels.dtype), kernels.device) if len(rows) else None
            task.state.prompt_inputs = self.model.prompt_inputs(task.job, on_device)
        self.runner.scheduler.add(seq)
        return seq

    def _end(self, task: Task[_Speech], finish: str) -> None:
        self.emit(task, CODES, [], finish)
        self.finish(task)

    def take(self, task: Task[_Speech], seq: Seq, frame: list[int] | None) -> None:
        """Act on a step's result."""
        state = task.state
        if self._prefill_only and seq.computed == seq.length:
            self.emit(task, TALKER_KV, [self.runner.cache.export(seq)], "stop")
            self.finish(task)
        elif frame and (frame[0] in self.model.stop_codes or frame[0] in task.job.sampling.stop_token_ids):
            self._end(task, "stop")
        elif frame:
            state.frames.append(frame)
            task.add_playback(self.model.frame_seconds)
            self.emit(task, CODES, [frame])
            if self.first_audio and len(state.frames) == 1:
                self.first_audio.take(task, frame)
            if len(state.frames) == state.limit:
                self._end(task, "length")


class _FrameSampler:
    """Turns the stage's requests into the runner's inputs, and its hidden states into frames."""

    def __init__(self, stage: TalkerStage) -> None:
        self._stage, self._model, self._kernels = stage, stage.model, stage.model.decoder.kernels

    def embed(self, spans: Sequence[Span], last: torch.Tensor | None) -> tuple[torch.Tensor, list[torch.Tensor]]:
        model, device = self._model, self._kernels.device
        frames: list[list[int]] = []
        tokens: list[int] = []
        rows: list[torch.Tensor | None] = []
        prompts: list[tuple[int, torch.Tensor]] = []
        for seq, start, end in spans:
            task = self._stage.tasks[seq.key]
            before_words = task.job.prompt.talker_length - 1
            if start < before_words:
                assert task.state.prompt_inputs is not None
                prompts.append((len(tokens), task.state.prompt_inputs[start:end]))
            for index in range(max(start - before_words, 0), end - before_words):
                words = task.inputs[SPEECH_TEXT]
                if last is None:
                    frames.append(task.state.frames[index - 1] if index else model.opening_frame)
                if index < words.length:
                    tokens.append(words.read(index, index + 1)[0][0])
                else:
                    tokens.append(model.end_token if index == words.length else model.pad_token)
                has_row = ANSWER_HIDDEN_STATES in task.inputs and index < words.length
                rows.append(task.inputs[ANSWER_HIDDEN_STATES].read(index, index + 1) if has_row else None)
        if not tokens:
            return torch.cat([prompt for _, prompt in prompts]), []
        stacked = None
        if (some_row := next((row for row in rows if row is not None), None)) is not None:
            blank = torch.zeros_like(some_row)
            stacked = move(torch.cat([blank if row is None else row for row in rows]).to(self._kernels.dtype), device)
        x = model.speech_inputs(upload(frames, device) if last is None else last, upload(tokens, device), stacked)
        if not prompts:
            return x, []
        between = x.tensor_split([at for at, _ in prompts])
        pairs = zip([prompt for _, prompt in prompts], between[1:], strict=True)
        return torch.cat([between[0], *(part for pair in pairs for part in pair)]), []

    def is_due(self, span: Span) -> bool:
        task = self._stage.tasks[span.seq.key]
        return span.end >= task.job.prompt.talker_length + len(task.state.frames)

    def choose(self, spans: Sequence[Span], hidden: torch.Tensor) -> torch.Tensor:
        tasks = [self._stage.tasks[span.seq.key] for span in spans]
        samplings, histories = [task.job.sampling for task in tasks], [task.state.history for task in tasks]
        positions = [span.end - task.job.prompt.talker_length for span, task in zip(spans, tasks, strict=True)]
        first = self._stage.sampler(self._kernels.linear(hidden, self._model.head), samplings, histories, positions)
        return self._model.complete_frames(hidden, first, samplings, positions)

    def can_follow(self, span: Span) -> bool:
        task = self._stage.tasks[span.seq.key]
        return len(task.state.frames) + 1 < min(_words_known(task), task.state.limit)

    def advance(self, seq: Seq, chosen: list[int] | None) -> None:
        self._stage.take(self._stage.tasks[seq.key], seq, chosen)

    def fail(self, seq: Seq, error: Exception) -> None:
        self._stage.fail(self._stage.tasks[seq.key], error)
