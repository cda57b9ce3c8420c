"""The listener stage: Whisper turns each clip into text."""

import hashlib
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.pauses import split_at_pauses
from ray_omni.models.replica import Replica
from ray_omni.pipeline.errors import BadRequest, quoted
from ray_omni.pipeline.faults import isolate
from ray_omni.pipeline.protocol.request import Audio
from ray_omni.pipeline.worker.stage import Stage, Task

#: A stream with the text of each clip.
TRANSCRIPTS = "transcripts"
SAMPLE_RATE = 16_000
#: Whisper hears 30 s at a time, and drops words near the end of a full window.
WINDOW_S = 25
_BATCH_WINDOWS = 8
#: A conversation sends its earlier clips again with every turn.
_REMEMBERED_WINDOWS = 1024
#: More than anyone says, so that a window on which Whisper loops ends soon.
_TOKENS_PER_SECOND = 12


@dataclass(eq=False)
class ListenerParams:
    #: At `SAMPLE_RATE`.
    clips: list[torch.Tensor]
    language: str | None


@dataclass
class _Listening:
    language: str | None
    #: The windows still to hear, each with the number of its clip.
    windows: list[tuple[int, torch.Tensor]]
    heard: list[list[str]] = field(default_factory=list)


_ListenerTask = Task[ListenerParams, _Listening]


class WhisperListener(Stage[ListenerParams, _Listening]):
    params_type = ListenerParams

    def __init__(self, checkpoint: Checkpoint, replica: Replica) -> None:
        super().__init__(replica.pool)
        self._processor = checkpoint.pretrained(WhisperProcessor)
        model = checkpoint.pretrained_model(WhisperForConditionalGeneration, dtype=replica.dtype)
        self._model = model.to(replica.device).eval()
        self._languages = {token.strip("<|>") for token in getattr(self._model.generation_config, "lang_to_id", ())}
        self._remembered: OrderedDict[bytes, str] = OrderedDict()

    def _open(self, task: _ListenerTask) -> None:
        clips = [clip.clone() for clip in task.params.clips]
        windows = [
            (number, window)
            for number, clip in enumerate(clips)
            for window in split_at_pauses(clip, SAMPLE_RATE, WINDOW_S)
        ]
        audible = [(n, w) for n, w in windows if len(w) and not Audio(w.numpy(), SAMPLE_RATE).is_wordless]
        task.state = _Listening(self._language(task.params.language), audible, [[] for _ in clips])

    def _ready(self, task: _ListenerTask) -> bool:
        return True

    def _advance(self, tasks: list[_ListenerTask]) -> list[_ListenerTask]:
        for task in tasks:
            while task.state.windows and (text := self._remembered.get(_digest(task.state))) is not None:
                self._record(task.state, text)
        # One window for each request, and the longest unserved first, so that a long recording holds up nobody.
        waiting = sorted((task for task in tasks if task.state.windows), key=lambda task: task.due)
        batch = [task for task in waiting if task.state.language == waiting[0].state.language][:_BATCH_WINDOWS]
        isolate(batch, self._hear, self.fail)
        for task in tasks:
            if task.key in self.tasks and not task.state.windows:
                self.emit(task, TRANSCRIPTS, [" ".join(filter(None, clip)) for clip in task.state.heard], "stop")
                self.finish(task)
        return batch

    def _hear(self, tasks: Sequence[_ListenerTask]) -> None:
        windows = [task.state.windows[0][1].numpy() for task in tasks]
        features = self._processor(windows, sampling_rate=SAMPLE_RATE, return_tensors="pt", return_attention_mask=True)
        options = {"language": tasks[0].state.language, "task": "transcribe"} if self._languages else {}
        # Given the features, generate() would encode them twice: for the language, and then for the text.
        encoded = self._model.get_encoder()(features.input_features.to(self._model.device, self._model.dtype))
        tokens = self._model.generate(
            encoder_outputs=encoded,
            attention_mask=features.attention_mask.to(self._model.device),
            force_unique_generate_call=True,
            max_new_tokens=16 + _TOKENS_PER_SECOND * max(map(len, windows)) // SAMPLE_RATE,
            **options,
        )
        for task, text in zip(tasks, self._processor.batch_decode(tokens, skip_special_tokens=True), strict=True):
            self._record(task.state, text.strip())
            task.add_playback(0)
            self.counters["windows"] += 1

    def _record(self, state: _Listening, text: str) -> None:
        digest = _digest(state)
        self._remembered[digest] = text
        self._remembered.move_to_end(digest)
        if len(self._remembered) > _REMEMBERED_WINDOWS:
            self._remembered.popitem(last=False)
        state.heard[state.windows.pop(0)[0]].append(text)

    def _language(self, wanted: str | None) -> str | None:
        if not wanted:
            return None
        name = wanted.lower().replace("_", "-").partition("-")[0]
        code = TO_LANGUAGE_CODE.get(name, name)
        if code not in (self._languages or {"en"}):
            raise BadRequest(f"The listener does not know the language {quoted(wanted)}.", "language")
        return code


def _digest(state: _Listening) -> bytes:
    return hashlib.blake2b(state.windows[0][1].numpy().data, key=(state.language or "").encode()).digest()
