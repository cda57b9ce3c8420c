"""Parakeet as a listener."""

from typing import Annotated, Literal

from ray_omni.common.errors import ConfigError
from ray_omni.engines.footprint import Footprint
from ray_omni.engines.settings import GraphSettings
from ray_omni.models.parakeet.recogniser import ParakeetRecogniser
from ray_omni.parts.listener import Listener
from ray_omni.parts.replica import Replica
from ray_omni.parts.sizing import layer_bytes, parameters
from ray_omni.pipeline.settings import ReadBy

#: How many mel features there are in a second of sound.
_FEATURE_RATE = 100


class ParakeetSettings(GraphSettings):
    #: How the weights are rounded, on a CPU.
    quantization: Annotated[Literal["int8"] | None, ReadBy()] = "int8"


class Parakeet(Listener):
    settings_type = ParakeetSettings
    takes_prompt = False

    def check_files(self) -> None:
        config = self.checkpoint.json("config.json")
        encoder = config.get("encoder_config", {})
        if (encoder.get("hidden_act", "silu"), config.get("hidden_act", "relu")) != ("silu", "relu"):
            raise ConfigError(f"{self.config.key}: {self.checkpoint.name} has other activations than Parakeet's")
        super().check_files()

    def build_recogniser(self, replica: Replica[ParakeetSettings]) -> ParakeetRecogniser:
        quantization = replica.settings.quantization if replica.device.type == "cpu" else None
        return ParakeetRecogniser(self.checkpoint, replica.graphs(), quantization)

    def footprint(self, replica: Replica[ParakeetSettings]) -> Footprint:
        # The import is late because it takes seconds, and every replica of a cascade imports this file.
        from transformers import ParakeetForTDT, ParakeetTDTConfig

        config = self.checkpoint.pretrained(ParakeetTDTConfig)
        encoder = config.encoder_config
        value_bytes = replica.dtype.itemsize
        weights = parameters(lambda: ParakeetForTDT(config)) * value_bytes

        features = round((ParakeetRecogniser.window_s + 2 * ParakeetRecogniser.surroundings_s) * _FEATURE_RATE)
        frames = features // encoder.subsampling_factor + 1
        # The first convolution is the largest, and takes one window at a time. So does attention, in float32 at worst.
        first_output = features * encoder.num_mel_bins // 4 * encoder.subsampling_conv_channels
        scores = encoder.num_attention_heads * frames * 4 * frames
        batch_frames = ParakeetRecogniser.rows * frames
        blocks = layer_bytes(batch_frames, encoder.hidden_size, encoder.intermediate_size, replica.dtype)
        return Footprint(weights, 3 * first_output * value_bytes + 4 * scores + blocks, suits_cpu=True)
