"""Builds the talker and the vocoder. They need no tokenizer, so they can be measured alone."""

from functools import partial
from typing import Any

from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeCode2Wav

from ray_omni.engines.settings import EngineSettings, GraphSettings
from ray_omni.engines.torch.graphs import Graphs
from ray_omni.loading.checkpoint import Checkpoint
from ray_omni.models.qwen3_omni.talker import Qwen3Talker
from ray_omni.models.shared.qwen3_codec.code2wav import Code2Wav, Code2WavParts, frame_samples
from ray_omni.models.shared.qwen_omni.speech import SAMPLE_RATE, thinker_embeddings
from ray_omni.parts.replica import Replica
from ray_omni.stages.talker import TalkerStage
from ray_omni.stages.vocoder import VocoderStage


def build_talker(
    checkpoint: Checkpoint, config: Any, replica: Replica[EngineSettings], first_audio: bool = False
) -> TalkerStage:
    graphs = replica.graphs()
    frame_seconds = frame_samples(config.code2wav_config) / SAMPLE_RATE
    embeddings = thinker_embeddings(checkpoint, config, replica)
    talker = Qwen3Talker(checkpoint, config, embeddings, frame_seconds, replica, graphs)
    vocoder = None
    if first_audio and replica.pool.role != "prefill":
        # It runs on another thread than the talker, so its graphs have memory of their own.
        vocoder = _code2wav(checkpoint, config, replica, replica.graphs())
    return TalkerStage(replica.pool, talker, replica.settings, graphs, vocoder)


def build_vocoder(checkpoint: Checkpoint, config: Any, replica: Replica[GraphSettings]) -> VocoderStage:
    graphs = replica.graphs()
    return VocoderStage(replica.pool, _code2wav(checkpoint, config, replica, graphs), graphs)


def _code2wav(checkpoint: Checkpoint, config: Any, replica: Replica, graphs: Graphs) -> Code2Wav:
    model = replica.load(checkpoint, partial(Qwen3OmniMoeCode2Wav, config.code2wav_config), "code2wav.")
    # This model takes the mean of a frame's embeddings. With the table divided beforehand, their sum will do.
    table = model.code_embedding.weight.div_(model.config.num_quantizers)
    after = [*model.upsample, *model.decoder]
    parts = Code2WavParts(model.config, table, [], model.pre_transformer, after, trims_start=True)
    return Code2Wav(parts, SAMPLE_RATE, graphs)
