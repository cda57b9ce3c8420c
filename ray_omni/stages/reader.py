"""The talker stage of a model that reads plain text. A long text is read in passages, each a sequence of its own."""

from __future__ import annotations

import hashlib
import sys
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import torch

from ray_omni.engines.torch.sampler import draw_id
from ray_omni.engines.torch.scheduler import Seq
from ray_omni.pipeline.errors import ContextOverflow
from ray_omni.pipeline.protocol.events import CodesDelta
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.worker.stage import Task
from ray_omni.stages.frames import FrameModel, FrameStage, Speech
from ray_omni.stages.streams import AUDIO, CODES, SPEECH_TEXT, codes_delta
from ray_omni.text.passages import Passages

#: The journal of a reading: each frame, and after a passage's last one the reason that it ended.
READING = "reading"
#: A talker can fail to stop. A passage gets this many frames, and so many more for each token.
_SPARE_FRAMES, _FRAMES_PER_TOKEN = 192, 12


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
    #: A text and its speech, which every passage continues.
    example_tokens: list[int] = field(default_factory=list)
    example_frames: list[list[int]] = field(default_factory=list)
    #: Whether the first passage is that example for the others, since the prompt alone does not fix the voice.
    continues_first: bool = False
    #: The first passage, if the text is whole. A prefill pool gets no other text.
    first_passage: list[int] = field(default_factory=list)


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
    text: Passages
    #: The frames in each earlier passage, and the first one's.
    earlier: list[int]
    first_frames: list[list[int]]
    #: Whether an earlier passage was cut short.
    was_cut: bool


_ReaderTask = Task[ReaderParams, _Passage]


def frames_delta(items: Sequence[Any]) -> CodesDelta:
    return codes_delta([item for item in items if not isinstance(item, str)])


class ReaderStage(FrameStage[ReaderParams, _Passage, ReaderModel]):
    params_type = ReaderParams

    def _open(self, task: _ReaderTask) -> None:
        params, journaled = task.params, task.job.replay(READING).items
        task.state = _Passage(
            params.sampling,
            len(params.prompt),
            [],
            least_frames=self.model.least_frames,
            text=self.model.passages(params),
            earlier=[],
            first_frames=[],
            was_cut=False,
        )
        if self._prefill_only:
            self._lay_out(task, params.first_passage, is_whole=bool(params.first_passage))
            task.state.given = task.state.given or [self.model.pad_frame]
        for item in journaled:
            if isinstance(item, str):
                self._turn_page(task, item)
            else:
                task.state.frames.append(item)
        # After a crash, the vocoder gets only what it needs to go on, so the pause does not grow with the reading.
        heard = task.job.delivered.get(AUDIO, 0) // self.model.frame_samples
        task.skip(CODES, max(heard - self.model.vocoder_reach, 0))
        self.emit(task, READING, journaled)
        self.emit(task, CODES, frames_delta(journaled).frames[task.sent[CODES] :])

    def _read_text(self, task: _ReaderTask) -> None:
        state, incoming = task.state, task.inputs[SPEECH_TEXT]
        if state.has_all_text:
            return
        text, number = state.text, len(state.earlier)
        while not text.is_whole(number) and incoming.start < incoming.length:
            text.add("".join(item[1] for item in incoming.take(16)))
        if incoming.complete and incoming.start == incoming.length:
            text.end()
        if number < len(text.tokens):
            self._lay_out(task, text.tokens[number], text.is_whole(number))

    def _lay_out(self, task: _ReaderTask, tokens: list[int], is_whole: bool) -> None:
        """Place what is known of the passage beside the frames that are given."""
        params, state, model = task.params, task.state, self.model
        if params.text_first and not is_whole:
            return
        example_tokens, example_frames = params.example_tokens, params.example_frames
        if params.continues_first and state.earlier:
            example_tokens, example_frames = state.text.tokens[0], state.first_frames
        state.tokens, state.has_all_text = [*example_tokens, *tokens, *[model.end_token] * is_whole], is_whole
        if not state.given:
            padding = [model.pad_frame] * (len(state.tokens) if params.text_first else 0)
            state.given = [*padding, model.opening_frame, *example_frames]
        if (room := self.context - state.first_due) <= 0 and not self._prefill_only:
            message = f"A passage and its voice take {state.first_due} tokens in the talker, which has {self.context}."
            raise ContextOverflow(message, "say")
        state.limit = min(room, self._frames_left(task))
        if is_whole and not params.sampling.ignore_eos:
            state.limit = min(state.limit, _SPARE_FRAMES + _FRAMES_PER_TOKEN * len(state.tokens))

    def _frames_left(self, task: _ReaderTask) -> int:
        return (task.params.sampling.max_tokens or sys.maxsize) - sum(task.state.earlier)

    def _settled_finish(self, task: _ReaderTask) -> str | None:
        state = task.state
        if len(state.frames) >= state.limit or not self._frames_left(task):
            return "length"
        if state.text.has_ended and len(state.earlier) >= len(state.text.tokens):
            return "length" if state.was_cut else "stop"
        return None

    def _admit(self, task: _ReaderTask) -> Seq:
        state, params, kv = task.state, task.params, task.inputs.get(self.pool_id.kv_stream)
        state.prompt_inputs = self.model.prompt_inputs(params)
        # The prefill pool has computed only the first passage.
        seq = Seq(task.key, 0, prefilled=kv.take()[0] if kv and not state.earlier else None)
        voice = array("f", params.speaker).tobytes()
        seq.identity = [_digest(repr(position).encode() + voice) for position in params.prompt]
        tokens = state.tokens + [self.model.pad_token] * (len(state.given) if state.has_all_text else 0)
        pairs = zip(tokens, state.given, strict=False)
        seq.identity += [_digest(array("q", [token, *frame]).tobytes()) for token, frame in pairs]
        return seq

    def _send_frame(self, task: _ReaderTask, frame: list[int]) -> None:
        self.emit(task, READING, [frame])
        self.emit(task, CODES, [frame])

    def _end(self, task: _ReaderTask, finish: str) -> None:
        """End the passage that is under way, or if none is, the reading."""
        if task.state.given and self._frames_left(task):
            self.emit(task, READING, [finish])
            self.runner.scheduler.remove(task.key)
            self._turn_page(task, finish)
        else:
            self.emit(task, READING, [], finish)
            self.emit(task, CODES, [], finish)
            self.finish(task)

    def _turn_page(self, task: _ReaderTask, finish: str) -> None:
        last, sampling = task.state, task.params.sampling
        earlier = [*last.earlier, len(last.frames)]
        task.state = _Passage(
            replace(sampling, seed=draw_id(sampling.seed, -len(earlier))),
            last.prompt_length,
            [],
            least_frames=last.least_frames,
            text=last.text,
            earlier=earlier,
            first_frames=last.first_frames or last.frames,
            was_cut=last.was_cut or finish == "length",
        )


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest(), "little")
