"""The second half of Kokoro, an iSTFTNet. It shapes a buzz at the predicted pitch into the spectrum of speech."""

import math

import torch
import torch.nn.functional as F

from ray_omni.kernels.operands import Norm, Snake
from ray_omni.models.kokoro.blocks import AdaptiveNorms, StyledBlock, convolve
from ray_omni.models.kokoro.frames import FRAME_SAMPLES, SAMPLE_RATE
from ray_omni.models.kokoro.weights import OnnxWeights, StoredConvolution

_PATH = "/decoder/decoder"
_NAME = "decoder.decoder"
_FFT_SIZE = 20
_HOP = 5
#: Below this pitch, in hertz, a moment is unvoiced.
_LOWEST_PITCH = 10
_HARMONIC_AMPLITUDE = 0.1
#: Each level of the generator takes the mean of this many blocks, whose convolutions differ in length.
_BLOCKS_PER_LEVEL = 3


def _strided(x: torch.Tensor, conv: StoredConvolution) -> torch.Tensor:
    """The kernels have no stride. These few convolutions have short windows, so each is one product of those."""
    windows = F.pad(x, (0, 0, conv.padding, conv.padding)).unfold(0, conv.weight.shape[2], conv.stride)
    return F.linear(windows.flatten(1), conv.weight.flatten(1), conv.bias)


class _SnakeBlock:
    """Three residual pairs of convolutions. Nearly all of Kokoro's time is spent here."""

    def __init__(self, weights: OnnxWeights, block: str) -> None:
        self._kernels = weights.kernels
        name = f"{_NAME}.generator.{block}"
        #: Each step is the name of a norm, an activation and a convolution. Two steps make a pair.
        self._steps = []
        for pair in range(3):
            for half in (1, 2):
                alpha = weights.tensor(f"{name}.alpha{half}.{pair}").flatten()
                conv = weights.convolution(f"{_PATH}/generator/{block}/convs{half}.{pair}", takes_long_signals=True)
                self._steps.append((f"{name}.adain{half}.{pair}", Snake(alpha, 1 / alpha), conv))
        self.norm_names = [norm_name for norm_name, _, _ in self._steps]

    def __call__(self, x: torch.Tensor, norms: dict[str, Norm]) -> torch.Tensor:
        x = x.clone()
        for first in range(0, len(self._steps), 2):
            self._step(first + 1, self._step(first, x, norms), norms, add_to=x[None])
        return x

    def _step(
        self, number: int, x: torch.Tensor, norms: dict[str, Norm], add_to: torch.Tensor | None = None
    ) -> torch.Tensor:
        norm_name, snake, conv = self._steps[number]
        activated = self._kernels.instance_norm(x, norms[norm_name], conv.reach // 2, snake)
        return self._kernels.convolution(activated[None], conv, add_to)[0]


class _HarmonicSource:
    """A sum of sines at the pitch and its overtones."""

    def __init__(self, weights: OnnxWeights) -> None:
        self._kernels = weights.kernels
        mixer = "decoder/decoder/generator/m_source/l_linear"
        self._mixer = weights.linear((f"/{mixer}", mixer.replace("/", ".")))
        self._window = torch.hann_window(_FFT_SIZE, device=weights.kernels.device)

    def spectrum(self, pitch: torch.Tensor) -> torch.Tensor:
        """From the pitch of each half frame to the magnitudes and then the phases of each hop."""
        samples_each = FRAME_SAMPLES // 2
        multiples = torch.arange(1, self._mixer.inputs + 1, device=pitch.device)
        turns_per_sample = (pitch[:, None] * multiples / SAMPLE_RATE) % 1
        phases = turns_per_sample.cumsum(0) * 2 * math.pi * samples_each
        phases = F.interpolate(phases.T[None], scale_factor=samples_each, mode="linear")[0].T
        amplitudes = _HARMONIC_AMPLITUDE * (pitch > _LOWEST_PITCH).repeat_interleave(samples_each)
        sines = (phases.sin() * amplitudes[:, None]).contiguous()
        buzz = self._kernels.linear(sines, self._mixer).tanh()[:, 0]
        bins = torch.stft(buzz, _FFT_SIZE, _HOP, window=self._window, return_complex=True)
        return torch.cat([bins.abs(), bins.angle()]).T


class _GeneratorLevel:
    """Raises the signal's rate, and adds the source at that rate."""

    def __init__(self, weights: OnnxWeights, level: int) -> None:
        self._upsample = weights.upsample(f"{_PATH}/generator/ups.{level}")
        self._source_input = weights.stored_convolution(f"{_PATH}/generator/noise_convs.{level}/Conv")
        self._source_block = _SnakeBlock(weights, f"noise_res.{level}")
        first = level * _BLOCKS_PER_LEVEL
        self._blocks = [_SnakeBlock(weights, f"resblocks.{first + number}") for number in range(_BLOCKS_PER_LEVEL)]
        self.norm_names = [name for block in (self._source_block, *self._blocks) for name in block.norm_names]

    def __call__(self, x: torch.Tensor, source: torch.Tensor, norms: dict[str, Norm]) -> torch.Tensor:
        shaped = self._source_block(_strided(source, self._source_input), norms)
        x = self._upsample(F.leaky_relu(x, 0.1)[None])[0]
        if len(shaped) > len(x):
            # A spectrum has a hop more than its sound, so the last level reflects one moment at its start.
            x = torch.cat([x[1:2], x])
        x = shaped.add_(x)
        total = self._blocks[0](x, norms)
        for block in self._blocks[1:]:
            total += block(x, norms)
        return total.div_(len(self._blocks))


class KokoroDecoder:
    def __init__(self, weights: OnnxWeights) -> None:
        self._kernels = weights.kernels
        self._pitch_input = weights.stored_convolution(f"{_PATH}/F0_conv/Conv")
        self._energy_input = weights.stored_convolution(f"{_PATH}/N_conv/Conv")
        self._phoneme_summary = weights.convolution(f"{_PATH}/asr_res/asr_res.0")
        self._first_block = StyledBlock(weights, f"{_PATH}/encode", f"{_NAME}.encode")
        self._blocks = [StyledBlock(weights, f"{_PATH}/decode.{n}", f"{_NAME}.decode.{n}") for n in range(4)]
        self._source = _HarmonicSource(weights)
        self._levels = [_GeneratorLevel(weights, level) for level in range(2)]
        styled: list[StyledBlock | _GeneratorLevel] = [self._first_block, *self._blocks, *self._levels]
        self._norms = AdaptiveNorms(weights, [name for part in styled for name in part.norm_names])
        self._to_spectrum = weights.convolution(f"{_PATH}/generator/conv_post")
        self._inverse_basis = weights.tensor(f"{_NAME}.generator.stft.istft.stft.inverse_basis") * (_FFT_SIZE / _HOP)
        self.phoneme_width = self._phoneme_summary.linear.inputs

    def __call__(
        self, phonemes: torch.Tensor, pitch: torch.Tensor, energy: torch.Tensor, style: torch.Tensor
    ) -> torch.Tensor:
        """The sound of a whole utterance. See `Prosody`. `style` is the half of a voice's style that is for timbre."""
        norms = self._norms(style)
        contours = [
            _strided(pitch.reshape(-1, 1), self._pitch_input),
            _strided(energy.reshape(-1, 1), self._energy_input),
        ]
        summary = convolve(self._kernels, phonemes, self._phoneme_summary)
        x = self._first_block(torch.cat([phonemes, *contours], 1), norms)
        for block in self._blocks:
            x = block(torch.cat([x, summary, *contours], 1), norms)

        source = self._source.spectrum(pitch.flatten())
        for level in self._levels:
            x = level(x, source, norms)

        log_magnitudes, angles = convolve(self._kernels, F.leaky_relu_(x), self._to_spectrum).T.chunk(2)
        bins = torch.polar(log_magnitudes.exp(), angles.sin())
        sound = F.conv_transpose1d(torch.cat([bins.real, bins.imag]), self._inverse_basis, stride=_HOP)[0]
        return sound[_FFT_SIZE // 2 : -_FFT_SIZE // 2]
