"""The buzzer makes a buzz for each byte of its text. The loudness is the byte, so a test can read the text back."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from ray_omni import AudioDelta
from ray_omni.parts.stage_spec import StageSpec
from ray_omni.parts.voice import Voice
from ray_omni.pipeline.protocol.graph import Plan, StreamSpec, Work
from ray_omni.pipeline.settings import Pool
from ray_omni.pipeline.worker.stage import Stage
from ray_omni.stages.streams import AUDIO, SPEECH_TEXT

SAMPLE_RATE = 8000
_BUZZ_SAMPLES = 80
#: Each voice's half period, in samples.
_VOICES = {"low": 20, "high": 5}


@dataclass
class BuzzerParams:
    half_period: int


class Buzzer(Voice):
    """It has no vocoder: its talker sends sound straight to the caller."""

    def stages(self):
        settings = self.config.stage_settings("talker", Pool)
        return [StageSpec("talker", settings, lambda replica: BuzzerStage(replica.pool))]

    def describe(self, info):
        return replace(info, abilities=info.abilities | {"speech"}, voices=tuple(_VOICES), sample_rate=SAMPLE_RATE)

    def plan_speaking(self, request, is_whole, then):
        sound = StreamSpec(AUDIO, "talker", to_event=lambda samples: AudioDelta(samples.clone().numpy(), SAMPLE_RATE))
        return then(Plan({"talker": Work(BuzzerParams(_VOICES[request.voice]))}, [sound]))

    def check_files(self):
        """It has no weights."""

    def download(self):
        """It has no weights."""


class BuzzerStage(Stage):
    """Its sound follows from the text alone, so it needs no code for crashes."""

    params_type = BuzzerParams

    def _open(self, task):
        task.state = (-1) ** (torch.arange(_BUZZ_SAMPLES) // task.params.half_period)

    def _ready(self, task):
        text = task.inputs[SPEECH_TEXT]
        return text.start < text.length or text.complete

    def _advance(self, tasks):
        for task in tasks:
            self.guard(task, self._buzz)
        return tasks

    def _buzz(self, task):
        items = task.inputs[SPEECH_TEXT].take(1)
        if items:
            loudness = torch.tensor(list(items[0][1].encode())) / 256
            self.emit(task, AUDIO, torch.outer(loudness, task.state).flatten())
        else:
            self.emit(task, AUDIO, [], "stop")
            self.finish(task)


def read_back(audio):
    """The text that this sound was made from."""
    assert audio.sample_rate == SAMPLE_RATE and len(audio.samples) % _BUZZ_SAMPLES == 0
    loudness = np.abs(audio.samples[::_BUZZ_SAMPLES])
    return np.round(256 * loudness).astype(np.uint8).tobytes().decode()
