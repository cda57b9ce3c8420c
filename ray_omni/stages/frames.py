"""What the talkers that sample codec frames share: each position takes a frame and a token of the text."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

import torch

from ray_omni.engines.torch.decoder import Decoder
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.runner import Runner
from ray_omni.engines.torch.sampler import History, Sampler
from ray_omni.engines.torch.scheduler import Seq, Span
from ray_omni.engines.torch.transfer import move, upload
from ray_omni.kernels.operands import Linear
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.worker.stage import Stage, Task, most_urgent
from ray_omni.stages.streams import ANSWER_HIDDEN_STATES, PROMPT_HIDDEN_STATES

if TYPE_CHECKING:
    from ray_omni.engines.settings import EngineSettings


class FrameModel(Protocol):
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

    def speech_inputs(
        self, frames: torch.Tensor, tokens: torch.Tensor, hidden_states: torch.Tensor | None
    ) -> torch.Tensor: ...

    def complete_frames(
        self, hidden: torch.Tensor, first: torch.Tensor, samplings: Sequence[Sampling], positions: Sequence[int]
    ) -> torch.Tensor:
        """Whole frames (rows, codes), given their first codes."""


@dataclass
class Speech:
    """One sequence of a talker: its prompt, then the given frames and the sampled ones, each beside a token."""

    sampling: Sampling
    prompt_length: int
    frames: list[list[int]]
    limit: int = sys.maxsize
    #: It has at least the opening frame, once the sequence can begin.
    given: list[list[int]] = field(default_factory=list)
    #: The text so far. Once that is whole it has the end token, and padding follows without end.
    tokens: list[int] = field(default_factory=list)
    has_all_text: bool = False
    #: The frames that cannot be a stop.
    least_frames: int = 0
    #: Codes that the repetition penalty applies to from the start.
    prompt_codes: list[int] = field(default_factory=list)
    #: By whether stop codes are banned.
    histories: dict[bool, History] = field(default_factory=dict)
    seq: Seq | None = None
    prompt_inputs: torch.Tensor | None = field(default=None, repr=False)

    @property
    def text_known(self) -> int:
        return sys.maxsize if self.has_all_text else len(self.tokens)

    @property
    def first_due(self) -> int:
        """The length at which the first frame is sampled."""
        return self.prompt_length + len(self.given)

    def history(self, position: int, stop_codes: list[int]) -> History:
        bans = self.sampling.ignore_eos or position < self.least_frames
        if bans not in self.histories:
            opening, frames = self.prompt_codes, self.frames
            banned = stop_codes if bans else ()
            self.histories[bans] = History(lambda: opening + [frame[0] for frame in frames], len(opening), banned)
        return self.histories[bans]


P = TypeVar("P")
S = TypeVar("S", bound=Speech)
M = TypeVar("M", bound=FrameModel)


class FrameStage(Stage[P, S], Generic[P, S, M]):
    def __init__(self, pool: PoolId, model: M, settings: EngineSettings, graphs: Graphs) -> None:
        super().__init__(pool)
        self.model = model
        self.sampler = Sampler(graphs.kernels, model.head.outputs, settings.max_requests)
        self.runner = Runner(model.decoder, settings, model.context, graphs)
        self.context: int = self.runner.context
        self._prefill_only = pool.role == "prefill"
        self._frame_sampler = _FrameSampler(self)

    def stats(self) -> dict[str, Any]:
        return super().stats() | self.runner.stats()

    def take(self, task: Task[P, S], seq: Seq, frame: list[int] | None) -> None:
        """Act on a step's result."""
        state = task.state
        if self._prefill_only and seq.computed == seq.length:
            self.emit(task, self.pool_id.kv_stream, [self.runner.cache.export(seq, seq.computed)], "stop")
            self.finish(task)
        elif frame and (frame[0] in self.model.stop_codes or frame[0] in state.sampling.stop_token_ids):
            self._end(task, "stop")
        elif frame:
            state.frames.append(frame)
            task.add_playback(self.model.frame_seconds)
            self._send_frame(task, frame)
            if len(state.frames) == state.limit:
                self._end(task, "length")

    def _close(self, task: Task[P, S]) -> None:
        self.runner.scheduler.remove(task.key)

    def _ready(self, task: Task[P, S]) -> bool:
        state = task.state
        if not self._prefill_only:
            self._read_text(task)
            if self._settled_finish(task):
                return True
        prompt_streams = (PROMPT_HIDDEN_STATES, self.pool_id.kv_stream)
        if not (state.given and all(s.complete for name, s in task.inputs.items() if name in prompt_streams)):
            return False
        if not state.seq:
            state.seq = self._admit(task)
            self.runner.scheduler.add(state.seq)
        # A prefill pool stops short of the position that samples, which is loaded together with its work.
        frames = len(state.given) + (-1 if self._prefill_only else len(state.frames))
        state.seq.length = state.prompt_length + min(frames, state.text_known)
        return state.seq.length > max(state.seq.computed, state.seq.prefilled_length)

    def _advance(self, tasks: list[Task[P, S]]) -> list[Task[P, S]]:
        for task in () if self._prefill_only else tasks:
            if finish := self._settled_finish(task):
                self._end(task, finish)
        speaking = most_urgent([task for task in tasks if task.key in self.tasks])
        spans = self.runner.step([task.state.seq for task in speaking if task.state.seq], self._frame_sampler)
        stepped = {span.seq.key for span in spans}
        return [task for task in tasks if task.key in stepped]

    @abstractmethod
    def _read_text(self, task: Task[P, S]) -> None:
        """Bring the state up to date with the text that has come."""

    @abstractmethod
    def _settled_finish(self, task: Task[P, S]) -> str | None:
        """Why the sequence is over without another step, if it is."""

    @abstractmethod
    def _admit(self, task: Task[P, S]) -> Seq:
        """Make the sequence, and its `prompt_inputs` unless it is prefilled."""

    @abstractmethod
    def _send_frame(self, task: Task[P, S], frame: list[int]) -> None: ...

    @abstractmethod
    def _end(self, task: Task[P, S], finish: str) -> None: ...


class _FrameSampler:
    """Turns the stage's requests into the runner's inputs, and its hidden states into frames."""

    def __init__(self, stage: FrameStage[Any, Any, Any]) -> None:
        self._stage, self._model, self._kernels = stage, stage.model, stage.model.decoder.kernels

    def embed(self, spans: Sequence[Span], last: torch.Tensor | None) -> tuple[torch.Tensor, list[torch.Tensor]]:
        model, device = self._model, self._kernels.device
        frames: list[list[int]] = []
        tokens: list[int] = []
        states: list[torch.Tensor | None] = []
        prompts: list[tuple[int, torch.Tensor]] = []
        for seq, start, end in spans:
            speech, thought = self._speech(seq), self._stage.tasks[seq.key].inputs.get(ANSWER_HIDDEN_STATES)
            if start < speech.prompt_length:
                assert speech.prompt_inputs is not None
                prompts.append((len(tokens), speech.prompt_inputs[start:end]))
            for index in range(max(start - speech.prompt_length, 0), end - speech.prompt_length):
                if last is None:
                    sampled = index - len(speech.given)
                    frames.append(speech.given[index] if sampled < 0 else speech.frames[sampled])
                tokens.append(speech.tokens[index] if index < len(speech.tokens) else model.pad_token)
                states.append(thought.read(index, index + 1) if thought and index < thought.length else None)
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
        speech = self._speech(span.seq)
        return span.end >= speech.first_due + len(speech.frames)

    def choose(self, spans: Sequence[Span], hidden: torch.Tensor) -> torch.Tensor:
        speeches, stop_codes = [self._speech(span.seq) for span in spans], self._model.stop_codes
        samplings = [speech.sampling for speech in speeches]
        positions = [span.end - speech.first_due for span, speech in zip(spans, speeches, strict=True)]
        histories = [speech.history(at, stop_codes) for speech, at in zip(speeches, positions, strict=True)]
        first = self._stage.sampler(self._kernels.linear(hidden, self._model.head), samplings, histories, positions)
        return self._model.complete_frames(hidden, first, samplings, positions)

    def can_follow(self, span: Span) -> bool:
        speech = self._speech(span.seq)
        count = len(speech.frames) + 1
        # Where the ban on stopping ends, a new history is counted on the host, which must have every frame by then.
        return count < min(speech.text_known - len(speech.given) + 1, speech.limit) and count != speech.least_frames

    def advance(self, seq: Seq, chosen: list[int] | None) -> None:
        self._stage.take(self._stage.tasks[seq.key], seq, chosen)

    def fail(self, seq: Seq, error: Exception) -> None:
        self._stage.fail(self._stage.tasks[seq.key], error)

    def _speech(self, seq: Seq) -> Speech:
        return self._stage.tasks[seq.key].state
