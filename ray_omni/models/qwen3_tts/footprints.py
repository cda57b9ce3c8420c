"""The GPU memory of each stage."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from ray_omni.engines.footprint import Footprint
from ray_omni.loading.checkpoint import Checkpoint, without_weights
from ray_omni.media.voice_clips import LONGEST_S
from ray_omni.models.qwen3_tts import codec, encoder, talker
from ray_omni.models.qwen3_tts.config import CLIP_SAMPLE_RATE, model_config
from ray_omni.models.shared.qwen3_codec.footprints import code2wav_footprint, predictor_bytes
from ray_omni.parts.replica import Replica
from ray_omni.parts.sizing import decoder_footprint, parameters


def of_talker(checkpoint: Checkpoint, replica: Replica) -> Footprint:
    config = model_config(checkpoint)
    weights = parameters(partial(talker.talker_modules, config)) * replica.dtype.itemsize
    sizes = SimpleNamespace(**config["talker_config"])
    own = decoder_footprint(sizes, replica, weights)
    return replace(
        own, stepping=own.stepping + predictor_bytes(SimpleNamespace(**sizes.code_predictor_config), replica)
    )


def of_vocoder(checkpoint: Checkpoint, replica: Replica) -> Footprint:
    return code2wav_footprint(codec.decoder_config(checkpoint), partial(codec.decoder_modules, checkpoint), replica)


def of_encoder(checkpoint: Checkpoint, replica: Replica) -> Footprint:
    mimi = without_weights(partial(encoder.mimi_modules, checkpoint))
    count = parameters(partial(encoder.speaker_modules, checkpoint))
    count += sum(tensor.numel() for tensor in (*mimi.parameters(), *mimi.quantizer.buffers()))
    # The first convolutions have the most values: all their channels for each sample.
    channels = next(mimi.encoder.parameters()).shape[0]
    size = torch.float32.itemsize
    return Footprint(count * size, 5 * LONGEST_S * CLIP_SAMPLE_RATE * channels * size, suits_cpu=True)
