"""Qwen2.5-Omni's vocoder, streamed in windows.

The DiT looks a few blocks back and ahead, so a chunk is solved with some context and is close to, not equal to, a
one-piece decode. The chunks and the noise depend only on position, so a request sounds the same on every run.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt

from ray_omni.engines.settings import GraphSettings
from ray_omni.engines.torch.graphs import Graphs, pad_rows
from ray_omni.engines.torch.transfer import move
from ray_omni.models.qwen2_5_omni.bigvgan import CONTEXT_FRAMES, BigVgan
from ray_omni.models.qwen2_5_omni.dit import Dit
from ray_omni.models.sizing import layer_bytes, upsampling_bytes
from ray_omni.pipeline.protocol.stream import Stream
from ray_omni.stages.noise import noise_by_position
from ray_omni.stages.vocoder import Segment

#: Blocks in the first chunks. The last size repeats. Each chunk pays for its context, so they grow fast.
_CHUNK_BLOCKS = (1, 2, 4, 8)
_BATCH_BLOCKS = 32


class Token2WavSettings(GraphSettings):
    #: The blocks of context that the DiT sees around each chunk.
    blocks_back: PositiveInt = 2
    blocks_ahead: PositiveInt = 1


def working_bytes(config: Any, settings: Token2WavSettings) -> int:
    """A bound. The most context comes with a batch of the shortest chunks."""
    dit, bigvgan = config.dit_config, config.bigvgan_config
    # Guidance doubles the DiT's batch.
    solved = 2 * _BATCH_BLOCKS * (1 + settings.blocks_back + settings.blocks_ahead) * dit.block_size
    solving = layer_bytes(solved, dit.hidden_size, dit.ff_mult * dit.hidden_size, torch.float32)
    frames = _BATCH_BLOCKS * (dit.block_size + 2 * CONTEXT_FRAMES)
    return solving + upsampling_bytes(frames, bigvgan.upsample_initial_channel, bigvgan.upsample_rates, torch.float32)


class Token2Wav:
    def __init__(
        self,
        model: Any,
        speakers: dict[str, dict[str, Any]],
        settings: Token2WavSettings,
        sample_rate: int,
        graphs: Graphs,
    ) -> None:
        self.dit = dit = Dit(graphs.kernels, model.code2wav_dit_model)
        self._bigvgan = BigVgan(graphs.kernels, model.code2wav_bigvgan_model)
        self._voices = {name: dit.voice(voice["cond"], voice["ref_mel"]) for name, voice in speakers.items()}
        self._block = dit.block_size // dit.repeats
        self._back, self._ahead = settings.blocks_back * self._block, settings.blocks_ahead * self._block
        self._hop = math.prod(model.config.bigvgan_config.upsample_rates)
        self._graphs = graphs
        self.sample_rate, self.frame_samples, self.lookback = sample_rate, dit.repeats * self._hop, self._back
        self.batch_frames = _BATCH_BLOCKS * self._block
        starts = [sum(_CHUNK_BLOCKS[:n]) * self._block for n in range(len(_CHUNK_BLOCKS))]
        starts.append(self._back + starts[-1])
        windows = {(self._chunk(start), min(start, self._back) + self._chunk(start) + self._ahead) for start in starts}
        shapes = [
            (rows, codes) for rows in graphs.row_buckets for size, codes in windows if rows * size <= self.batch_frames
        ]
        self._solve = graphs.compile("DiT", dit.solve, shapes, self.example)
        graphs.kernels.warm_up(lambda: self._bigvgan(self.example(2, self._block)[1]))

    def next_segment(self, codes: Stream, start: int, hurry: bool) -> tuple[int, Hashable] | None:
        end = start + self._chunk(start)
        if codes.length < end + self._ahead and not codes.complete:
            return None
        end, last = min(end, codes.length), min(end + self._ahead, codes.length)
        return end, (min(start, self._back), end - start, last - end)

    def decode(self, segments: Sequence[Segment]) -> list[tuple[torch.Tensor, Any]]:
        dit, lead = self.dit, segments[0]
        back, size = min(lead.start, self._back), lead.end - lead.start
        if all(segment.is_delivered(self.frame_samples) for segment in segments):
            return [(torch.zeros(size * self.frame_samples), None)] * len(segments)
        codes = torch.tensor(
            [segment.codes.read(segment.start - back, segment.end + self._ahead) for segment in segments]
        )[..., 0]
        frames = codes.shape[1] * dit.repeats
        padded = back + self._chunk(lead.start) + self._ahead if self._graphs.pads else codes.shape[1]
        codes = F.pad(codes, (0, -(-padded // self._block) * self._block - codes.shape[1]))
        noise = [
            noise_by_position(
                segment.job.params.seed,
                (segment.start - back) * dit.repeats,
                codes.shape[1] * dit.repeats,
                dit.mel_bins,
            )
            for segment in segments
        ]
        voices = torch.stack([self._voices[segment.job.params.voice] for segment in segments])
        inputs = (codes, torch.stack(noise), voices, torch.full((len(segments),), frames))
        (mel,) = self._solve(
            *(
                pad_rows(move(part, dit.device) if part.is_cpu else part, self._graphs.rows(len(segments)))
                for part in inputs
            )
        )
        first, last = back * dit.repeats, (back + size) * dit.repeats
        before = min(first, CONTEXT_FRAMES)
        samples = self._bigvgan(mel[: len(segments), first - before : min(last + CONTEXT_FRAMES, frames)])
        return [(row, None) for row in samples[:, before * self._hop : (before + last - first) * self._hop].cpu()]

    def rehearse(self) -> int:
        size, rows = self._chunk(10**9), min(_BATCH_BLOCKS // _CHUNK_BLOCKS[-1], self._graphs.row_buckets[0])
        (mel,) = self._solve(*self.example(rows, self._back + size + self._ahead))
        self._bigvgan(mel[:, : size * self.dit.repeats + 2 * CONTEXT_FRAMES]).cpu()
        return rows * size

    def example(self, rows: int, codes: int) -> tuple[torch.Tensor, ...]:
        dit, frames = self.dit, codes * self.dit.repeats
        return (
            torch.randint(1024, (rows, codes), device=dit.device),
            torch.randn(rows, frames, dit.mel_bins, device=dit.device),
            torch.randn(rows, *next(iter(self._voices.values())).shape, device=dit.device),
            torch.randint(1, frames + 1, (rows,), device=dit.device),
        )

    def _chunk(self, start: int) -> int:
        """How many codes the chunk that begins at `start` has, unless the speech ends first."""
        done = start // self._block
        for blocks in _CHUNK_BLOCKS:
            if done < blocks:
                break
            done -= blocks
        return blocks * self._block
