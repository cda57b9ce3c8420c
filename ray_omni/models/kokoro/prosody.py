"""The first half of Kokoro. From phonemes and a style, it predicts the durations, the pitch and the energy."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from ray_omni.kernels.operands import Norm
from ray_omni.models.kokoro.blocks import LEAKY_SLOPE, NORM_EPS, AdaptiveNorms, StyledBlock, convolve
from ray_omni.models.kokoro.weights import OnnxWeights

#: The file's config has no sizes, and these are the ones that its tensors do not show.
_ALBERT_LAYERS = 12
_ALBERT_HEADS = 12
_ALBERT_EPS = 1e-12


class Prosody(NamedTuple):
    #: How many frames each phoneme id takes.
    durations: list[int]
    #: For each frame, the encoding of its phoneme.
    phonemes: torch.Tensor
    #: Each of these is (frames, 2), since it has twice the frames' rate. The pitch is in hertz.
    pitch: torch.Tensor
    energy: torch.Tensor


class _Albert:
    """A transformer that was pretrained on phonemes. It runs one layer many times."""

    def __init__(self, weights: OnnxWeights) -> None:
        self._kernels = weights.kernels

        def norm(name: str) -> Norm:
            return Norm(weights.tensor(f"{name}.weight"), _ALBERT_EPS, weights.tensor(f"{name}.bias"))

        embeddings = "encoder.bert.embeddings"
        self._words = weights.tensor(f"{embeddings}.word_embeddings.weight")
        first_type = weights.tensor(f"{embeddings}.token_type_embeddings.weight")[0]
        self._positions = weights.tensor(f"{embeddings}.position_embeddings.weight") + first_type
        self._embedding_norm = norm(f"{embeddings}.LayerNorm")
        widening = "encoder/bert/encoder/embedding_hidden_mapping_in"
        self._widening = weights.linear((f"/{widening}", widening.replace("/", ".")))

        layer_path = "encoder/bert/encoder/albert_layer_groups.0/albert_layers.0"
        layer_name = layer_path.replace("/", ".")

        def in_layer(path: str) -> tuple[str, str]:
            return f"/{layer_path}/{path}", f"{layer_name}.{path.replace('/', '.')}"

        self._qkv = weights.linear(*(in_layer(f"attention/{part}") for part in ("query", "key", "value")))
        self._attention_output = weights.linear(in_layer("attention/dense"))
        self._attention_norm = norm(f"{layer_name}.attention.LayerNorm")
        self._up = weights.linear(in_layer("ffn"))
        self._down = weights.linear(in_layer("ffn_output"))
        self._output_norm = norm(f"{layer_name}.full_layer_layer_norm")

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        kernels = self._kernels
        x = kernels.layer_norm(self._words[ids] + self._positions[: len(ids)], self._embedding_norm)
        x = kernels.linear(x, self._widening)
        for _ in range(_ALBERT_LAYERS):
            query, key, value = kernels.linear(x, self._qkv).view(len(x), 3, _ALBERT_HEADS, -1).permute(1, 2, 0, 3)
            mixed = F.scaled_dot_product_attention(query, key, value).transpose(0, 1).flatten(1).contiguous()
            x = kernels.layer_norm(kernels.linear(mixed, self._attention_output, x), self._attention_norm)
            hidden = F.gelu(kernels.linear(x, self._up), approximate="tanh")
            x = kernels.layer_norm(kernels.linear(hidden, self._down, x), self._output_norm)
        return x


class _PhonemeEncoder:
    """Encodes what is said, with no regard to the voice."""

    def __init__(self, weights: OnnxWeights) -> None:
        self._kernels = weights.kernels
        self._embeddings = weights.tensor("encoder.text_encoder.embedding.weight")
        self._layers = []
        for layer in range(3):
            name = f"encoder.text_encoder.cnn.{layer}.1"
            norm = Norm(weights.tensor(f"{name}.gamma"), NORM_EPS, weights.tensor(f"{name}.beta"))
            self._layers.append((weights.convolution(f"/encoder/text_encoder/cnn.{layer}/cnn.{layer}.0"), norm))
        self._lstm = weights.lstm("/encoder/text_encoder/lstm")

    def __call__(self, ids: torch.Tensor) -> torch.Tensor:
        x = self._embeddings[ids]
        for conv, norm in self._layers:
            x = F.leaky_relu_(self._kernels.layer_norm(convolve(self._kernels, x, conv), norm), LEAKY_SLOPE)
        return self._lstm(x)[0]


class _Contour:
    """Predicts one value for each half of a frame."""

    def __init__(self, weights: OnnxWeights, name: str) -> None:
        self._kernels = weights.kernels
        self._blocks = [StyledBlock(weights, f"/encoder/{name}.{n}", f"encoder.predictor.{name}.{n}") for n in range(3)]
        self._norms = AdaptiveNorms(weights, [name for block in self._blocks for name in block.norm_names])
        self._output = weights.convolution(f"/encoder/{name}_proj")

    def __call__(self, x: torch.Tensor, style: torch.Tensor) -> torch.Tensor:
        norms = self._norms(style)
        for block in self._blocks:
            x = block(x, norms)
        return convolve(self._kernels, x, self._output).view(-1, 2)


class ProsodyPredictor:
    def __init__(self, weights: OnnxWeights) -> None:
        self._kernels = weights.kernels
        self._albert = _Albert(weights)
        self._narrowing = weights.linear(("/encoder/bert_encoder", "encoder.bert_encoder"))
        #: Each LSTM is followed by a layer norm whose gain and shift come from the style.
        self._styled_lstms = [
            (
                weights.lstm(f"/encoder/predictor/text_encoder/lstms.{layer}"),
                weights.named_linear(f"encoder.predictor.text_encoder.lstms.{layer + 1}.fc"),
            )
            for layer in (0, 2, 4)
        ]
        self._duration_lstm = weights.lstm("/encoder/predictor/lstm")
        output = "encoder/predictor/duration_proj/linear_layer"
        self._duration_output = weights.linear((f"/{output}", output.replace("/", ".")))
        self._frame_lstm = weights.lstm("/encoder/shared")
        self._pitch = _Contour(weights, "F0")
        self._energy = _Contour(weights, "N")
        self._phoneme_encoder = _PhonemeEncoder(weights)
        #: The width of a phoneme's encoding, and that of each half of a voice's style.
        self.phoneme_width = self._narrowing.outputs
        self.style_width = self._styled_lstms[0][1].inputs

    def __call__(self, phoneme_ids: list[int], style: torch.Tensor) -> Prosody:
        """`style` is the half of a voice's style that is for prosody, as (1, width)."""
        kernels = self._kernels
        ids = torch.tensor(phoneme_ids, device=kernels.device)
        styles = style.expand(len(ids), -1)
        x = torch.cat([kernels.linear(self._albert(ids), self._narrowing), styles], 1)
        for lstm, from_style in self._styled_lstms:
            gain, shift = kernels.linear(style, from_style).chunk(2, 1)
            normalised = F.layer_norm(lstm(x)[0], gain.shape[1:], eps=NORM_EPS)
            x = torch.cat([(1 + gain) * normalised + shift, styles], 1)

        # Each output is the chance that the phoneme lasts for one more frame.
        chances = kernels.linear(self._duration_lstm(x)[0].contiguous(), self._duration_output).sigmoid()
        durations = chances.sum(1).round().clamp(min=1).long()
        frames = self._frame_lstm(x.repeat_interleave(durations, 0))[0]
        phonemes = self._phoneme_encoder(ids).repeat_interleave(durations, 0)
        return Prosody(durations.tolist(), phonemes, self._pitch(frames, style), self._energy(frames, style))
