"""Builds the talker and the vocoder. They need no tokenizer or settings class, so they can be measured alone."""

from functools import partial
from typing import Any

from transformers.models.qwen3_omni_moe.modeling_qwen3_omni_moe import Qwen3OmniMoeCode2Wav

from ray_omni.engines.torch.graphs import Graphs
from ray_omni.models.checkpoint import Checkpoint
from ray_omni.models.qwen.speech import SAMPLE_RATE, thinker_embeddings
from ray_omni.models.qwen3_omni.code2wav import Code2Wav, Code2WavParts, frame_samples
from ray_omni.models.qwen3_omni.talker import Qwen3Talker
from ray_omni.models.replica import Replica
from ray_omni.stages.talker import TalkerStage
from ray_omni.stages.vocoder import VocoderStage


def build_talker(checkpoint: Checkpoint, config: Any, replica: Replica, first_audio: bool = False) -> TalkerStage:
    graphs, seconds = replica.graphs(), frame_samples(config.code2wav_config) / SAMPLE_RATE
    talker = Qwen3Talker(checkpoint, config, thinker_embeddings(checkpoint, config, replica), seconds, replica, graphs)
    wanted = first_audio and replica.pool.role != "prefill"
    vocoder = _code2wav(checkpoint, config, replica, Graphs(replica.kernels)) if wanted else None
    return TalkerStage(replica.pool, talker, replica.settings, graphs, vocoder)


def build_vocoder(checkpoint: Checkpoint, config: Any, replica: Replica) -> VocoderStage:
    graphs = replica.graphs()
    return VocoderStage(replica.pool, _code2wav(checkpoint, config, replica, graphs), graphs)


def _code2wav(checkpoint: Checkpoint, config: Any, replica: Replica, graphs: Graphs) -> Code2Wav:
    model = replica.load(checkpoint, partial(Qwen3OmniMoeCode2Wav, config.code2wav_config), "code2wav.")
    # This model takes the mean of a frame's rows.
    table, after = model.code_embedding.weight.div_(model.config.num_quantizers), [*model.upsample, *model.decoder]
    parts = Code2WavParts(model.config, table, [], model.pre_transformer, after, trims_start=True)
    return Code2Wav(parts, SAMPLE_RATE, graphs)
