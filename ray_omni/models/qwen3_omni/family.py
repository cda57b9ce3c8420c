from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from transformers.models.qwen3_omni_moe import modeling_qwen3_omni_moe as modeling

from ray_omni.engines.torch.graphs import Graphs
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.family import Replica
from ray_omni.models.qwen.family import SAMPLE_RATE, QwenFamily, word_table
from ray_omni.models.qwen.prompts import MediaRules
from ray_omni.models.qwen3_omni.code2wav import Code2Wav
from ray_omni.models.qwen3_omni.reference import Qwen3Reference
from ray_omni.models.qwen3_omni.talker import OPENING_LENGTH, Qwen3Talker, user_positions
from ray_omni.pipeline.protocol.messages import Prompt
from ray_omni.pipeline.protocol.request import Sampling
from ray_omni.pipeline.worker.stage import Stage
from ray_omni.stages.talker import TalkerStage
from ray_omni.stages.vocoder import VocoderStage

if TYPE_CHECKING:
    from ray_omni.pipeline.settings import Settings


class Qwen3Omni(QwenFamily):
    thinker_classes = (
        modeling.Qwen3OmniMoeThinkerTextModel,
        modeling.Qwen3OmniMoeAudioEncoder,
        modeling.Qwen3OmniMoeVisionEncoder,
    )
    reference_class = Qwen3Reference
    unused_keys = ("listener", "talker.voices", "vocoder.blocks_back", "vocoder.blocks_ahead")
    # The published thinker's weights are 63 GB, its talker's 7 GB.
    gpu_shares: ClassVar = {"thinker": 0.8, "talker": 0.15, "vocoder": 0.05}

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        self.frame_seconds = _frame_seconds(self.config)
        self.capture_layer = self.config.talker_config.accept_hidden_layer if "talker" in self.stages else None
        self.defaults["talker"] = Sampling(temperature=0.9, top_k=50, repetition_penalty=1.05, max_tokens=4096)

    def media_rules(self) -> MediaRules:
        window = 2 * self.config.thinker_config.audio_config.n_window

        def audio_tokens(frames: int) -> int:
            # Three convolutions halve each window, rounding up.
            return frames // window * math.ceil(window / 8) + math.ceil(frames % window / 8)

        return MediaRules(audio_tokens, audio_padding=None, turn_length=None, whole_positions=False)

    def voices(self) -> Sequence[str]:
        return sorted(map(str.capitalize, self.config.talker_config.speaker_id), key=lambda name: name != "Ethan")

    def plan_handoff(self, prompt: Prompt) -> None:
        kept = user_positions(prompt.token_ids, self.config)
        prompt.captured_positions = sorted(
            {index for item in prompt.media for index in item.indices}.intersection(kept)
        )
        prompt.talker_length = len(kept) + OPENING_LENGTH

    def speech_stage(self, replica: Replica) -> Stage:
        return build_speech_stage(self.checkpoint, self.config, replica, self.settings.stages.talker.first_audio)


def build_speech_stage(checkpoint: Checkpoint, config: Any, replica: Replica, first_audio: bool) -> Stage:
    """Needs no tokenizer or processor, so the stages can be measured on their own."""

    def code2wav(graphs: Graphs) -> Code2Wav:
        build = partial(modeling.Qwen3OmniMoeCode2Wav, config.code2wav_config)
        return Code2Wav(replica.load(checkpoint, build, "code2wav."), SAMPLE_RATE, graphs)

    graphs = replica.graphs()
    if replica.name == "vocoder":
        return VocoderStage(code2wav(graphs), graphs)
    talker = Qwen3Talker(
        checkpoint, config, word_table(checkpoint, config, replica), _frame_seconds(config), replica, graphs
    )
    short_cut = code2wav(Graphs(replica.kernels)) if first_audio and replica.name == "talker" else None
    return TalkerStage(replica.name, talker, replica.pool, graphs, short_cut)


def _frame_seconds(config: Any) -> float:
    sound = config.code2wav_config
    return math.prod([*sound.upsample_rates, *sound.upsampling_ratios]) / SAMPLE_RATE
