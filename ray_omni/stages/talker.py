"""The talker stage of a model with a thinker, which reads the thinker's prompt and then speaks its tokens."""

import hashlib
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from ray_omni.common.errors import HandoffError
from ray_omni.engines.prompt import Prompt
from ray_omni.engines.settings import EngineSettings
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.engines.torch.scheduler import Seq
from ray_omni.engines.torch.transfer import move
from ray_omni.pipeline.protocol.graph import PoolId
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.worker.stage import Task
from ray_omni.stages.first_audio import FirstAudio
from ray_omni.stages.frames import FrameModel, FrameStage, Speech
from ray_omni.stages.streams import ANSWER_HIDDEN_STATES, CODES, PROMPT_HIDDEN_STATES, SPEECH_TEXT
from ray_omni.stages.vocoder import Vocoder


@dataclass(eq=False)
class TalkerParams:
    #: The thinker's prompt, without its media.
    prompt: Prompt
    #: The positions in the talker's own prompt. The last takes the first token of the text, so the rest need none.
    prompt_length: int
    sampling: Sampling
    voice: str


class TalkerModel(FrameModel, Protocol):
    #: Codes that the repetition penalty applies to from the start.
    prompt_codes: list[int]

    def prompt_layout(self, prompt: Prompt) -> tuple[list[int], torch.Tensor | None]:
        """The thinker's positions that open the talker's prompt, and the rotary positions that they get here."""

    def prompt_inputs(self, params: TalkerParams, hidden_states: torch.Tensor | None) -> torch.Tensor:
        """The inputs before that of the text's first token."""


_TalkerTask = Task[TalkerParams, Speech]


class TalkerStage(FrameStage[TalkerParams, Speech, TalkerModel]):
    params_type = TalkerParams

    def __init__(
        self,
        pool: PoolId,
        model: TalkerModel,
        settings: EngineSettings,
        graphs: Graphs,
        first_audio: Vocoder | None = None,
    ) -> None:
        super().__init__(pool, model, settings, graphs)
        self.first_audio = FirstAudio(first_audio, self) if first_audio else None

    def close(self) -> None:
        super().close()
        if self.first_audio:
            self.first_audio.close()

    def _open(self, task: _TalkerTask) -> None:
        sampling = task.params.sampling
        length = task.params.prompt_length
        model = self.model
        frames = list(task.job.replay(CODES).items)
        room = self.context - length
        limit = min(sampling.max_tokens or room, room)
        # The prompt's last position takes the opening frame and the first token, as any position of speech would.
        task.state = Speech(sampling, length - 1, frames, limit, [model.opening_frame], prompt_codes=model.prompt_codes)
        self.emit(task, CODES, list(frames))

    def _consumed(self, task: _TalkerTask, stream: str) -> int:
        return min(len(task.state.frames), task.inputs[SPEECH_TEXT].length)

    def _advance(self, tasks: list[_TalkerTask]) -> list[_TalkerTask]:
        batch = super()._advance(tasks)
        if self.first_audio:
            self.first_audio.submit()
        return batch

    def _read_text(self, task: _TalkerTask) -> None:
        """A token can be used once its hidden state has come too, if the model reads those."""
        state = task.state
        if state.has_all_text:
            return
        streams = [task.inputs[name] for name in (SPEECH_TEXT, ANSWER_HIDDEN_STATES) if name in task.inputs]
        lengths = [stream.length for stream in streams]
        if any(stream.complete and stream.length < max(lengths) for stream in streams):
            raise HandoffError(f"The talker got {lengths[-1]} hidden states for {lengths[0]} answer tokens.")
        state.tokens += [item[0] for item in streams[0].read(len(state.tokens), min(lengths))]
        if all(stream.complete for stream in streams):
            state.tokens.append(self.model.end_token)
            state.has_all_text = True

    def _settled_finish(self, task: _TalkerTask) -> str | None:
        text = task.inputs[SPEECH_TEXT]
        if text.complete and not text.length:
            return "stop"
        if finished_before_crash := task.job.replay(CODES).finish:
            return finished_before_crash
        return "length" if len(task.state.frames) >= task.state.limit else None

    def _admit(self, task: _TalkerTask) -> Seq:
        prompt = task.params.prompt
        kept, positions = self.model.prompt_layout(prompt)
        if kv := task.inputs.get(self.pool_id.kv_stream):
            return Seq(task.key, 0, positions, prefilled=kv.take()[0])

        states: Any = task.inputs[PROMPT_HIDDEN_STATES].read() if PROMPT_HIDDEN_STATES in task.inputs else []
        wanted = len(prompt.captured_positions)
        if len(states) != wanted:
            raise HandoffError(f"The talker got {len(states)} hidden states for {wanted} prompt positions.")
        kernels = self.model.decoder.kernels
        on_device = move(states.to(kernels.dtype), kernels.device) if wanted else None
        task.state.prompt_inputs = self.model.prompt_inputs(task.params, on_device)

        seq = Seq(task.key, 0, positions)
        seq.identity = _identity(prompt, kept, states)
        return seq

    def _send_frame(self, task: _TalkerTask, frame: list[int]) -> None:
        self.emit(task, CODES, [frame])
        if self.first_audio and len(task.state.frames) == 1:
            self.first_audio.take(task, frame)

    def _end(self, task: _TalkerTask, finish: str) -> None:
        self.emit(task, CODES, [], finish)
        self.finish(task)


def _identity(prompt: Prompt, kept: list[int], states: torch.Tensor) -> list[int]:
    """For the prefix cache: each position's token, or a digest of its hidden state if the talker reads that."""
    identity = {position: prompt.token_ids[position] for position in kept}
    if prompt.captured_positions:
        rows = states.view(torch.uint8).numpy()
        for position, row in zip(prompt.captured_positions, rows, strict=True):
            digest = hashlib.sha256(row.data).digest()[:7]
            identity[position] = -1 - int.from_bytes(digest, "little")  # No token id is negative.
    return list(identity.values())
