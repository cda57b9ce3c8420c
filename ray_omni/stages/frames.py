"""What the talkers that sample codec frames share: each position takes a frame and a token of the text."""

import sys
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeVar

import torch

from ray_omni.engines.settings import EngineSettings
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
    #: The frames that have been sampled.
    frames: list[list[int]]
    #: The most frames that may be sampled.
    limit: int = sys.maxsize
    #: The frames that come before the sampled ones. Once the sequence can begin, there is at least the opening frame.
    given: list[list[int]] = field(default_factory=list)
    #: The text so far. Once that is whole it has the end token, and padding follows without end.
    tokens: list[int] = field(default_factory=list)
    has_all_text: bool = False
    #: How many frames must be sampled before a stop code is allowed.
    least_frames: int = 0
    #: Codes that the repetition penalty applies to from the start.
    prompt_codes: list[int] = field(default_factory=list)
    #: The sampler's record of the codes so far. There is one with the stop codes banned, and one without.
    histories: dict[bool, History] = field(default_factory=dict)
    seq: Seq | None = None
    prompt_inputs: torch.Tensor | None = field(default=None, repr=False)

    @property
    def text_known(self) -> int:
        """How many positions have their token. Once the text is whole, all do."""
        return sys.maxsize if self.has_all_text else len(self.tokens)

    @property
    def first_due(self) -> int:
        """The length at which the first frame is sampled."""
        return self.prompt_length + len(self.given)

    def frame_at(self, index: int) -> list[int]:
        """The frame that is input at this position after the prompt."""
        return self.given[index] if index < len(self.given) else self.frames[index - len(self.given)]

    def history(self, position: int, stop_codes: list[int]) -> History:
        bans = self.sampling.ignore_eos or position < self.least_frames
        if bans not in self.histories:
            opening = self.prompt_codes
            frames = self.frames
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
        """Act on a step's result. `frame` is None if the step computed only a part of the prompt."""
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
        if not state.given or not self._has_whole_prompt(task):
            return False
        if not state.seq:
            state.seq = self._admit(task)
            self.runner.scheduler.add(state.seq)
        frames = len(state.given) + len(state.frames)
        if self._prefill_only:
            # The position that samples the first frame is left to the decode pool.
            frames = len(state.given) - 1
        state.seq.length = state.prompt_length + min(frames, state.text_known)
        return state.seq.length > max(state.seq.computed, state.seq.prefilled_length)

    def _advance(self, tasks: list[Task[P, S]]) -> list[Task[P, S]]:
        for task in tasks:
            if not self._prefill_only and (finish := self._settled_finish(task)):
                self._end(task, finish)
        speaking = most_urgent([task for task in tasks if task.key in self.tasks])
        spans = self.runner.step([task.state.seq for task in speaking if task.state.seq], self._frame_sampler)
        stepped = {span.seq.key for span in spans}
        return [task for task in tasks if task.key in stepped]

    def _has_whole_prompt(self, task: Task[P, S]) -> bool:
        names = (PROMPT_HIDDEN_STATES, self.pool_id.kv_stream)
        return all(task.inputs[name].complete for name in names if name in task.inputs)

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
        self._stage = stage
        self._model = stage.model
        self._kernels = stage.model.decoder.kernels

    def embed(self, spans: Sequence[Span], last: torch.Tensor | None) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The inputs of a step. `last` has the frames of the step before, if the host has not read them yet."""
        frames: list[list[int]] = []
        tokens: list[int] = []
        states: list[torch.Tensor | None] = []
        # Each piece of a prompt comes with the number of speech positions that go before it.
        prompts: list[tuple[int, torch.Tensor]] = []
        for seq, start, end in spans:
            speech = self._speech(seq)
            thinker_states = self._stage.tasks[seq.key].inputs.get(ANSWER_HIDDEN_STATES)
            if start < speech.prompt_length:
                assert speech.prompt_inputs is not None
                prompts.append((len(tokens), speech.prompt_inputs[start:end]))
            for index in range(max(start - speech.prompt_length, 0), end - speech.prompt_length):
                if last is None:
                    frames.append(speech.frame_at(index))
                tokens.append(speech.tokens[index] if index < len(speech.tokens) else self._model.pad_token)
                if thinker_states and index < thinker_states.length:
                    states.append(thinker_states.read(index, index + 1))
                else:
                    states.append(None)
        if not tokens:
            return torch.cat([prompt for _, prompt in prompts]), []

        device = self._kernels.device
        frame_inputs = upload(frames, device) if last is None else last
        inputs = self._model.speech_inputs(frame_inputs, upload(tokens, device), self._stacked(states))
        return _with_prompts(inputs, prompts), []

    def _stacked(self, states: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        """The thinker's hidden states on the device, with zeros for the positions that have none."""
        example = next((state for state in states if state is not None), None)
        if example is None:
            return None
        blank = torch.zeros_like(example)
        stacked = torch.cat([blank if state is None else state for state in states])
        return move(stacked.to(self._kernels.dtype), self._kernels.device)

    def is_due(self, span: Span) -> bool:
        speech = self._speech(span.seq)
        return span.end >= speech.first_due + len(speech.frames)

    def choose(self, spans: Sequence[Span], hidden: torch.Tensor) -> torch.Tensor:
        speeches = [self._speech(span.seq) for span in spans]
        stop_codes = self._model.stop_codes
        samplings = [speech.sampling for speech in speeches]
        positions = [span.end - speech.first_due for span, speech in zip(spans, speeches, strict=True)]
        histories = [speech.history(at, stop_codes) for speech, at in zip(speeches, positions, strict=True)]
        first = self._stage.sampler(self._kernels.linear(hidden, self._model.head), samplings, histories, positions)
        return self._model.complete_frames(hidden, first, samplings, positions)

    def can_follow(self, span: Span) -> bool:
        speech = self._speech(span.seq)
        count = len(speech.frames) + 1
        has_next_token = len(speech.given) + count <= speech.text_known
        # Where the ban on stopping ends, a new history is counted on the host, which must have every frame by then.
        return has_next_token and count < speech.limit and count != speech.least_frames

    def guesses(self, span: Span) -> list[int]:
        return []

    def advance(self, seq: Seq, chosen: list[int] | None) -> None:
        self._stage.take(self._stage.tasks[seq.key], seq, chosen)

    def fail(self, seq: Seq, error: Exception) -> None:
        self._stage.fail(self._stage.tasks[seq.key], error)

    def _speech(self, seq: Seq) -> Speech:
        return self._stage.tasks[seq.key].state


def _with_prompts(inputs: torch.Tensor, prompts: Sequence[tuple[int, torch.Tensor]]) -> torch.Tensor:
    """Insert each piece of a prompt before its row of `inputs`."""
    if not prompts:
        return inputs
    first, *rest = inputs.tensor_split([row for row, _ in prompts])
    pieces = [first]
    for (_, prompt), following in zip(prompts, rest, strict=True):
        pieces += [prompt, following]
    return torch.cat(pieces)
