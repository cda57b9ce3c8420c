"""The talker stage for models that sample codec frames, each from the next token of the text."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import torch

from ray_omni.engines.prompt import Prompt
from ray_omni.engines.torch.decoder import Decoder
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.runner import Runner
from ray_omni.engines.torch.sampler import History, Sampler
from ray_omni.engines.torch.scheduler import Seq, Span
from ray_omni.engines.torch.transfer import move, upload
from ray_omni.kernels.operands import Linear
from ray_omni.pipeline.errors import HandoffError
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.worker.stage import Stage, Task, most_urgent
from ray_omni.stages.first_audio import FirstAudio
from ray_omni.stages.streams import ANSWER_HIDDEN_STATES, CODES, PROMPT_HIDDEN_STATES, SPEECH_TEXT
from ray_omni.stages.vocoder import Vocoder

if TYPE_CHECKING:
    from ray_omni.engines.settings import EngineSettings


@dataclass(eq=False)
class TalkerParams:
    #: The thinker's prompt, without its media.
    prompt: Prompt
    #: The positions in the talker's own prompt. The last takes the first token of the text, so the rest need none.
    prompt_length: int
    sampling: Sampling
    voice: str


class TalkerModel(Protocol):
    """After its prompt, position i takes frame i - 1 and token i of the text.

    `opening_frame` comes before the first frame. After the text come `end_token` once, and then `pad_token`.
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

    def prompt_inputs(self, params: TalkerParams, hidden_states: torch.Tensor | None) -> torch.Tensor:
        """The inputs before that of the text's first token."""

    def speech_inputs(
        self, frames: torch.Tensor, tokens: torch.Tensor, hidden_states: torch.Tensor | None
    ) -> torch.Tensor: ...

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


_TalkerTask = Task[TalkerParams, _Speech]


def _text_known(task: _TalkerTask) -> int:
    """How many tokens of the text can be fed. Once all are in, padding follows without end."""
    streams = [task.inputs[name] for name in (SPEECH_TEXT, ANSWER_HIDDEN_STATES) if name in task.inputs]
    lengths = [stream.length for stream in streams]
    if any(stream.complete and stream.length < max(lengths) for stream in streams):
        raise HandoffError(f"The talker got {lengths[-1]} hidden states for {lengths[0]} answer tokens.")
    return sys.maxsize if all(stream.complete for stream in streams) else min(lengths)


class TalkerStage(Stage[TalkerParams, _Speech]):
    params_type = TalkerParams

    def __init__(
        self,
        pool: PoolId,
        model: TalkerModel,
        settings: EngineSettings,
        graphs: Graphs,
        first_audio: Vocoder | None = None,
    ) -> None:
        super().__init__(pool)
        self.model = model
        self.sampler = Sampler(graphs.kernels, model.head.outputs, settings.max_requests)
        self.runner = Runner(model.decoder, settings, model.context, graphs)
        self.context: int = self.runner.context
        self.first_audio = FirstAudio(first_audio, self) if first_audio else None
        self._prefill_only = pool.role == "prefill"
        self._frame_sampler = _FrameSampler(self)

    def stats(self) -> dict[str, Any]:
        return super().stats() | self.runner.stats()

    def close(self) -> None:
        super().close()
        if self.first_audio:
            self.first_audio.close()

    def _open(self, task: _TalkerTask) -> None:
        sampling, room = task.params.sampling, self.context - task.params.prompt_length
        frames, opening = list(task.job.replay(CODES).items), self.model.prompt_codes
        banned = self.model.stop_codes if sampling.ignore_eos else ()
        history = History(lambda: opening + [frame[0] for frame in frames], len(opening), banned)
        task.state = _Speech(frames, history, min(sampling.max_tokens or room, room))
        self.emit(task, CODES, list(frames))

    def _close(self, task: _TalkerTask) -> None:
        self.runner.scheduler.remove(task.key)

    def _consumed(self, task: _TalkerTask, stream: str) -> int:
        return min(len(task.state.frames), task.inputs[SPEECH_TEXT].length)

    def _ready(self, task: _TalkerTask) -> bool:
        if self._settled_finish(task):
            return True
        prompt_streams = (PROMPT_HIDDEN_STATES, self.pool_id.kv_stream)
        if not all(stream.complete for name, stream in task.inputs.items() if name in prompt_streams):
            return False
        state, before_text = task.state, task.params.prompt_length - 1
        seq = state.seq = state.seq or self._admit(task)
        seq.length = before_text + (0 if self._prefill_only else min(len(state.frames) + 1, _text_known(task)))
        # A prefilled prompt is loaded together with the text's first token.
        return seq.computed < seq.length and (seq.length > before_text or not seq.prefilled)

    def _advance(self, tasks: list[_TalkerTask]) -> list[_TalkerTask]:
        for task in tasks:
            if finish := self._settled_finish(task):
                self._end(task, finish)
        speaking = most_urgent([task for task in tasks if task.key in self.tasks])
        spans = self.runner.step([task.state.seq for task in speaking if task.state.seq], self._frame_sampler)
        if self.first_audio:
            self.first_audio.submit()
        stepped = {span.seq.key for span in spans}
        return [task for task in tasks if task.key in stepped]

    def _settled_finish(self, task: _TalkerTask) -> str | None:
        """Why the speech is over without another step, if it is."""
        if self._prefill_only:
            return None
        if task.inputs[SPEECH_TEXT].complete and not task.inputs[SPEECH_TEXT].length:
            return "stop"
        return task.job.replay(CODES).finish or ("length" if len(task.state.frames) >= task.state.limit else None)

    def _admit(self, task: _TalkerTask) -> Seq:
        prompt = task.params.prompt
        kept, positions = self.model.prompt_layout(prompt)
        kv = task.inputs.get(self.pool_id.kv_stream)
        seq = Seq(task.key, 0, positions, prefilled=kv.take()[0] if kv else None)
        if not kv:
            states: Any = task.inputs[PROMPT_HIDDEN_STATES].read() if PROMPT_HIDDEN_STATES in task.inputs else []
            if len(states) != len(prompt.captured_positions):
                raise HandoffError(
                    f"The talker got {len(states)} hidden states for {len(prompt.captured_positions)} prompt positions."
                )
            identity = {position: prompt.token_ids[position] for position in kept}
            for position, state in zip(prompt.captured_positions, states, strict=True):
                digest = hashlib.blake2b(state.view(torch.uint8).numpy().data, digest_size=7).digest()
                identity[position] = -1 - int.from_bytes(digest, "little")
            seq.identity = list(identity.values())
            kernels = self.model.decoder.kernels
            on_device = move(states.to(kernels.dtype), kernels.device) if len(states) else None
            task.state.prompt_inputs = self.model.prompt_inputs(task.params, on_device)
        self.runner.scheduler.add(seq)
        return seq

    def _end(self, task: _TalkerTask, finish: str) -> None:
        self.emit(task, CODES, [], finish)
        self.finish(task)

    def take(self, task: _TalkerTask, seq: Seq, frame: list[int] | None) -> None:
        """Act on a step's result."""
        state = task.state
        if self._prefill_only and seq.computed == seq.length:
            self.emit(task, self.pool_id.kv_stream, [self.runner.cache.export(seq, seq.computed)], "stop")
            self.finish(task)
        elif frame and (frame[0] in self.model.stop_codes or frame[0] in task.params.sampling.stop_token_ids):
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
        states: list[torch.Tensor | None] = []
        prompts: list[tuple[int, torch.Tensor]] = []
        for seq, start, end in spans:
            task = self._stage.tasks[seq.key]
            before_text = task.params.prompt_length - 1
            if start < before_text:
                assert task.state.prompt_inputs is not None
                prompts.append((len(tokens), task.state.prompt_inputs[start:end]))
            for index in range(max(start - before_text, 0), end - before_text):
                text = task.inputs[SPEECH_TEXT]
                if last is None:
                    frames.append(task.state.frames[index - 1] if index else model.opening_frame)
                if index < text.length:
                    tokens.append(text.read(index, index + 1)[0][0])
                else:
                    tokens.append(model.end_token if index == text.length else model.pad_token)
                has_state = ANSWER_HIDDEN_STATES in task.inputs and index < text.length
                states.append(task.inputs[ANSWER_HIDDEN_STATES].read(index, index + 1) if has_state else None)
        if not tokens:
            return torch.cat([prompt for _, prompt in prompts]), []
        stacked = None
        if (known := next((state for state in states if state is not None), None)) is not None:
            blank = torch.zeros_like(known)
            stacked = torch.cat([blank if state is None else state for state in states])
            stacked = move(stacked.to(self._kernels.dtype), device)
        x = model.speech_inputs(upload(frames, device) if last is None else last, upload(tokens, device), stacked)
        if not prompts:
            return x, []
        between = x.tensor_split([at for at, _ in prompts])
        pairs = zip([prompt for _, prompt in prompts], between[1:], strict=True)
        return torch.cat([between[0], *(part for pair in pairs for part in pair)]), []

    def is_due(self, span: Span) -> bool:
        task = self._stage.tasks[span.seq.key]
        return span.end >= task.params.prompt_length + len(task.state.frames)

    def choose(self, spans: Sequence[Span], hidden: torch.Tensor) -> torch.Tensor:
        tasks = [self._stage.tasks[span.seq.key] for span in spans]
        samplings, histories = [task.params.sampling for task in tasks], [task.state.history for task in tasks]
        positions = [span.end - task.params.prompt_length for span, task in zip(spans, tasks, strict=True)]
        first = self._stage.sampler(self._kernels.linear(hidden, self._model.head), samplings, histories, positions)
        return self._model.complete_frames(hidden, first, samplings, positions)

    def can_follow(self, span: Span) -> bool:
        task = self._stage.tasks[span.seq.key]
        return len(task.state.frames) + 1 < min(_text_known(task), task.state.limit)

    def advance(self, seq: Seq, chosen: list[int] | None) -> None:
        self._stage.take(self._stage.tasks[seq.key], seq, chosen)

    def fail(self, seq: Seq, error: Exception) -> None:
        self._stage.fail(self._stage.tasks[seq.key], error)
