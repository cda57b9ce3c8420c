"""The talker stage of a model that reads plain text. A long text is read in passages, each a sequence of its own."""

import hashlib
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, repeat
from typing import Any, Protocol

import torch

from ray_omni.common.errors import ContextOverflow
from ray_omni.engines.torch.sampler import draw_id
from ray_omni.engines.torch.scheduler import Seq
from ray_omni.pipeline.protocol.events import CodesDelta
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.worker.stage import Task
from ray_omni.stages.frames import FrameModel, FrameStage, Speech
from ray_omni.stages.streams import AUDIO, CODES, SPEECH_TEXT, codes_delta
from ray_omni.text.passages import Passages

#: A journaled stream. It has each frame, and after a passage's last frame the reason that the passage ended.
READING = "reading"
#: A talker can fail to stop, so a passage is cut short after this many frames and `_FRAMES_PER_TOKEN` for each token.
_SPARE_FRAMES = 192
_FRAMES_PER_TOKEN = 12


@dataclass
class ReaderParams:
    #: For each position of the prompt that opens every passage: its token, and its code if it has one.
    prompt: list[tuple[int, int | None]]
    sampling: Sampling
    passage_tokens: int
    #: Whether all of a passage comes before its first frame, rather than a token with each frame.
    text_first: bool
    #: A cloned voice's embedding, which stands in for a code.
    speaker: list[float] = field(default_factory=list)
    #: The text of an example, which every passage continues.
    example_tokens: list[int] = field(default_factory=list)
    #: The speech of that example.
    example_frames: list[list[int]] = field(default_factory=list)
    #: Whether the first passage is that example for the others, since the prompt alone does not fix the voice.
    continues_first: bool = False
    #: The first passage, if the text is whole. A prefill pool gets no other text.
    first_passage: list[int] = field(default_factory=list)
    #: What is said in place of a block of code. With None, the code is read.
    code_notice: str | None = None


class ReaderModel(FrameModel, Protocol):
    #: What goes with each token of a text that comes before its speech.
    pad_frame: list[int]
    least_frames: int
    frame_samples: int
    #: How many earlier frames the vocoder needs to make a frame's sound exactly.
    vocoder_reach: int

    def passages(self, params: ReaderParams) -> Passages: ...

    def prompt_inputs(self, params: ReaderParams) -> torch.Tensor: ...


@dataclass(kw_only=True)
class _Passage(Speech):
    """The passage that is being read."""

    #: The whole text so far, cut into passages.
    text: Passages
    #: How many frames each earlier passage had.
    earlier: list[int] = field(default_factory=list)
    #: The frames of the first passage, once it is over.
    first_frames: list[list[int]] = field(default_factory=list)
    #: Whether an earlier passage was cut short.
    was_cut: bool = False


_ReaderTask = Task[ReaderParams, _Passage]


def frames_delta(items: Sequence[Any]) -> CodesDelta:
    return codes_delta([item for item in items if not isinstance(item, str)])


class ReaderStage(FrameStage[ReaderParams, _Passage, ReaderModel]):
    params_type = ReaderParams

    def _open(self, task: _ReaderTask) -> None:
        params = task.params
        journaled = task.job.replay(READING).items
        task.state = _Passage(
            params.sampling,
            len(params.prompt),
            frames=[],
            least_frames=self.model.least_frames,
            text=self.model.passages(params),
        )
        if self._prefill_only:
            self._place_text(task, params.first_passage, is_whole=bool(params.first_passage))
            # The prefill pool stops before the last given frame, so with this one it computes the prompt alone.
            task.state.given = task.state.given or [self.model.pad_frame]
        for item in journaled:
            if isinstance(item, str):
                self._start_next_passage(task, item)
            else:
                task.state.frames.append(item)
        # After a crash, the vocoder gets only what it needs to go on, so the pause does not grow with the reading.
        heard = task.job.delivered.get(AUDIO, 0) // self.model.frame_samples
        task.skip(CODES, max(heard - self.model.vocoder_reach, 0))
        self.emit(task, READING, journaled)
        self.emit(task, CODES, frames_delta(journaled).frames[task.sent[CODES] :])

    def _read_text(self, task: _ReaderTask) -> None:
        state = task.state
        incoming = task.inputs[SPEECH_TEXT]
        if state.has_all_text:
            return
        text = state.text
        number = len(state.earlier)
        while not text.is_whole(number) and incoming.start < incoming.length:
            text.add("".join(item[1] for item in incoming.take(16)))
        if incoming.complete and incoming.start == incoming.length:
            text.end()
        if number < len(text.tokens):
            self._place_text(task, text.tokens[number], text.is_whole(number))

    def _place_text(self, task: _ReaderTask, tokens: list[int], is_whole: bool) -> None:
        """Place what is known of the passage beside the frames that are given."""
        params = task.params
        state = task.state
        model = self.model
        if params.text_first and not is_whole:
            return
        example_tokens = params.example_tokens
        example_frames = params.example_frames
        if params.continues_first and state.earlier:
            example_tokens = state.text.tokens[0]
            example_frames = state.first_frames
        state.tokens = [*example_tokens, *tokens]
        if is_whole:
            state.tokens.append(model.end_token)
        state.has_all_text = is_whole
        if not state.given:
            padding = [model.pad_frame] * len(state.tokens) if params.text_first else []
            state.given = [*padding, model.opening_frame, *example_frames]

        room = self.context - state.first_due
        if room <= 0 and not self._prefill_only:
            message = f"A passage and its voice take {state.first_due} tokens in the talker, which has {self.context}."
            raise ContextOverflow(message, "say")
        state.limit = min(room, self._frames_left(task))
        if is_whole and not params.sampling.ignore_eos:
            state.limit = min(state.limit, _SPARE_FRAMES + _FRAMES_PER_TOKEN * len(state.tokens))

    def _frames_left(self, task: _ReaderTask) -> int:
        """How many frames the request's `max_tokens` leaves for this passage and the later ones."""
        return (task.params.sampling.max_tokens or sys.maxsize) - sum(task.state.earlier)

    def _settled_finish(self, task: _ReaderTask) -> str | None:
        state = task.state
        if len(state.frames) >= state.limit or not self._frames_left(task):
            return "length"
        has_read_all = state.text.has_ended and len(state.earlier) >= len(state.text.tokens)
        if has_read_all:
            return "length" if state.was_cut else "stop"
        return None

    def _admit(self, task: _ReaderTask) -> Seq:
        state = task.state
        params = task.params
        kv = task.inputs.get(self.pool_id.kv_stream)
        state.prompt_inputs = self.model.prompt_inputs(params)
        # The prefill pool has computed only the first passage.
        seq = Seq(task.key, 0, prefilled=kv.take()[0] if kv and not state.earlier else None)
        seq.identity = self._identity(params, state)
        return seq

    def _identity(self, params: ReaderParams, state: _Passage) -> list[int]:
        """For the prefix cache: a digest of the input at each position that is known before sampling begins."""
        voice = array("f", params.speaker).tobytes()
        identity = [_digest(repr(position).encode() + voice) for position in params.prompt]
        padding = repeat(self.model.pad_token) if state.has_all_text else ()
        for token, frame in zip(chain(state.tokens, padding), state.given, strict=False):
            identity.append(_digest(array("q", [token, *frame]).tobytes()))
        return identity

    def _send_frame(self, task: _ReaderTask, frame: list[int]) -> None:
        self.emit(task, READING, [frame])
        self.emit(task, CODES, [frame])

    def _end(self, task: _ReaderTask, finish: str) -> None:
        """End the passage that is under way, or if none is, the reading."""
        if task.state.given and self._frames_left(task):
            self.emit(task, READING, [finish])
            self.runner.scheduler.remove(task.key)
            self._start_next_passage(task, finish)
        else:
            self.emit(task, READING, [], finish)
            self.emit(task, CODES, [], finish)
            self.finish(task)

    def _start_next_passage(self, task: _ReaderTask, finish: str) -> None:
        last = task.state
        sampling = task.params.sampling
        earlier = [*last.earlier, len(last.frames)]
        # Positions count from zero in each passage, so each needs a seed of its own.
        seed = draw_id(sampling.seed, -len(earlier))
        task.state = _Passage(
            replace(sampling, seed=seed),
            last.prompt_length,
            frames=[],
            least_frames=last.least_frames,
            text=last.text,
            earlier=earlier,
            first_frames=last.first_frames or last.frames,
            was_cut=last.was_cut or finish == "length",
        )


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
