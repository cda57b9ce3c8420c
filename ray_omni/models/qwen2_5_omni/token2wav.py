"""Qwen2.5-Omni's vocoder, streamed in windows.

The DiT looks a few blocks back and ahead, so a chunk is solved with some context and is close to, not equal to, a
one-piece decode. The chunks and the noise depend only on position, so a request sounds the same on every run.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt

from ray_omni.engines.settings import GraphSettings
from ray_omni.engines.torch.graphs import Graphs, pad_rows
from ray_omni.engines.torch.transfer import move
from ray_omni.kernels.reference import Step
from ray_omni.models.qwen2_5_omni.bigvgan import CONTEXT_FRAMES, BigVgan
from ray_omni.models.qwen2_5_omni.dit import Dit
from ray_omni.models.qwen2_5_omni.tf32 import in_tf32
from ray_omni.parts.sizing import layer_bytes, upsampling_bytes
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.pipeline.settings import ReadBy
from ray_omni.stages.noise import noise_by_position
from ray_omni.stages.vocoder import Segment, Vocoder

#: Blocks in the first chunks. The last size repeats. Each chunk pays for its context, so they grow fast.
_CHUNK_BLOCKS = (1, 2, 4, 8)
_BATCH_BLOCKS = 32


class Token2WavSettings(GraphSettings):
    #: The blocks of context that the DiT sees before each chunk.
    blocks_back: Annotated[PositiveInt, ReadBy()] = 2
    #: The same after it. Each block delays the first sound.
    blocks_ahead: Annotated[PositiveInt, ReadBy()] = 1
    #: Whether the DiT multiplies in TF32 on a GPU.
    tf32: Annotated[bool, ReadBy()] = True


def working_bytes(config: Any, settings: Token2WavSettings) -> int:
    """A bound on a step's memory. The most context comes with a batch of the shortest chunks."""
    dit = config.dit_config
    bigvgan = config.bigvgan_config
    # Guidance doubles the DiT's batch.
    solved = 2 * _BATCH_BLOCKS * (1 + settings.blocks_back + settings.blocks_ahead) * dit.block_size
    solving = layer_bytes(solved, dit.hidden_size, dit.ff_mult * dit.hidden_size, torch.float32)
    frames = _BATCH_BLOCKS * (dit.block_size + 2 * CONTEXT_FRAMES)
    return solving + upsampling_bytes(frames, bigvgan.upsample_initial_channel, bigvgan.upsample_rates, torch.float32)


class Token2Wav(Vocoder):
    def __init__(
        self,
        model: Any,
        speakers: dict[str, dict[str, Any]],
        settings: Token2WavSettings,
        sample_rate: int,
        graphs: Graphs,
    ) -> None:
        dit = Dit(graphs.kernels, model.code2wav_dit_model)
        self.dit = dit
        self._bigvgan = BigVgan(graphs.kernels, model.code2wav_bigvgan_model)
        self._voices = {name: dit.voice(voice["cond"], voice["ref_mel"]) for name, voice in speakers.items()}
        #: How many codes a block has. The context before and after a chunk is in codes too.
        self._block = dit.block_size // dit.repeats
        self._back = settings.blocks_back * self._block
        self._ahead = settings.blocks_ahead * self._block
        #: How many samples a mel frame becomes.
        self._hop = math.prod(model.config.bigvgan_config.upsample_rates)
        self._graphs = graphs
        self.sample_rate = sample_rate
        self.frame_samples = dit.repeats * self._hop
        self.lookback = self._back
        self.batch_frames = _BATCH_BLOCKS * self._block
        solve: Step = dit.solve
        if settings.tf32 and graphs.kernels.has_tf32:
            solve = in_tf32(solve, self._first_window(), graphs.kernels)
        self._solve = graphs.compile("DiT", solve, self._shapes(graphs.row_buckets), self.example)
        graphs.kernels.warm_up(lambda: self._bigvgan(self.example(2, self._block)[1]))

    def next_segment(self, codes: Stream, start: int, hurry: bool) -> tuple[int, Hashable] | None:
        end = start + self._chunk(start)
        if codes.length < end + self._ahead and not codes.complete:
            return None
        window_end = min(end + self._ahead, codes.length)
        end = min(end, codes.length)
        return end, (min(start, self._back), end - start, window_end - end)

    def decode(self, segments: Sequence[Segment]) -> list[tuple[torch.Tensor, Any]]:
        # All the segments of a batch have the same size and the same context.
        size = segments[0].end - segments[0].start
        back = min(segments[0].start, self._back)
        if all(segment.is_delivered(self.frame_samples) for segment in segments):
            return [(torch.zeros(size * self.frame_samples), None)] * len(segments)
        mel = self._mel(segments, back)

        # BigVGAN needs less context than the DiT, so it gets only a part of the window.
        first = back * self.dit.repeats
        end = (back + size) * self.dit.repeats
        before = min(first, CONTEXT_FRAMES)
        samples = self._bigvgan(mel[:, first - before : end + CONTEXT_FRAMES])
        first_sample = before * self._hop
        return [(row, None) for row in samples[:, first_sample : first_sample + size * self.frame_samples].cpu()]

    def _mel(self, segments: Sequence[Segment], back: int) -> torch.Tensor:
        """Solve each segment's window, which has `back` codes of context before the segment."""
        dit = self.dit
        windows = [segment.codes.read(segment.start - back, segment.end + self._ahead) for segment in segments]
        codes = torch.tensor(windows)[..., 0]
        real_frames = codes.shape[1] * dit.repeats

        # A window is padded to whole blocks, and for a graph to the size that it would have if the speech went on.
        length = back + self._chunk(segments[0].start) + self._ahead if self._graphs.pads else codes.shape[1]
        length = math.ceil(length / self._block) * self._block
        codes = F.pad(codes, (0, length - codes.shape[1]))

        noises = []
        for segment in segments:
            first_frame = (segment.start - back) * dit.repeats
            noises.append(noise_by_position(segment.job.params.seed, first_frame, length * dit.repeats, dit.mel_bins))
        voices = torch.stack([self._voices[segment.job.params.voice] for segment in segments])
        inputs = [codes, torch.stack(noises), voices, torch.full((len(segments),), real_frames)]
        inputs = [move(tensor, dit.device) if tensor.is_cpu else tensor for tensor in inputs]
        rows = self._graphs.rows(len(segments))
        (mel,) = self._solve(*(pad_rows(tensor, rows) for tensor in inputs))
        return mel[: len(segments), :real_frames]

    def _shapes(self, row_buckets: Sequence[int]) -> list[tuple[int, int]]:
        """The rows and the codes of each batch that needs a graph."""
        starts = [sum(_CHUNK_BLOCKS[:count]) * self._block for count in range(len(_CHUNK_BLOCKS))]
        starts.append(starts[-1] + self._back)  # From here on, every chunk has its whole context.
        windows = {(self._chunk(start), min(start, self._back) + self._chunk(start) + self._ahead) for start in starts}
        return [(rows, codes) for rows in row_buckets for size, codes in windows if rows * size <= self.batch_frames]

    def rehearse(self) -> int:
        size = _CHUNK_BLOCKS[-1] * self._block
        rows = min(_BATCH_BLOCKS // _CHUNK_BLOCKS[-1], self._graphs.row_buckets[0])
        (mel,) = self._solve(*self.example(rows, self._back + size + self._ahead))
        self._bigvgan(mel[:, : size * self.dit.repeats + 2 * CONTEXT_FRAMES]).cpu()
        return rows * size

    def example(self, rows: int, codes: int) -> tuple[torch.Tensor, ...]:
        dit = self.dit
        frames = codes * self.dit.repeats
        return (
            torch.randint(1024, (rows, codes), device=dit.device),
            torch.randn(rows, frames, dit.mel_bins, device=dit.device),
            torch.randn(rows, *next(iter(self._voices.values())).shape, device=dit.device),
            torch.randint(1, frames + 1, (rows,), device=dit.device),
        )

    def _first_window(self) -> tuple[torch.Tensor, ...]:
        """Inputs of the DiT with random codes, in a real voice."""
        codes, noise, _, lengths = self.example(1, self._block + self._ahead)
        voice = next(iter(self._voices.values()))
        return codes, noise, voice[None], lengths.fill_(noise.shape[1])

    def _chunk(self, start: int) -> int:
        """How many codes the chunk that begins at `start` has, unless the speech ends first."""
        done = start // self._block
        for blocks in _CHUNK_BLOCKS:
            if done < blocks:
                break
            done -= blocks
        return blocks * self._block
