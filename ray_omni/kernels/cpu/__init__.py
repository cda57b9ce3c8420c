"""The operations for any CPU, compiled by Numba. Activations and sums are float32, whatever the weights are.

A row's result has the same bits in any batch, in any chunk of a prompt, and on any number of threads.
"""

import torch

from ray_omni.kernels.cpu import (
    attention,
    convolution,
    experts,
    instance_norm,
    linear,
    panels,
    program,
    rows,
    sampling,
    snake,
    winograd,
)
from ray_omni.kernels.operands import Batch, Convolution, Draws, Experts, Linear, Mlp, Norm, Snake
from ray_omni.kernels.reference import Capture, Kernels


class CpuKernels(Kernels):
    name = "numba"

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), torch.float32)

    def pack(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        gain: torch.Tensor | None = None,
        gated: bool = False,
        quantization: str | None = None,
    ) -> Linear:
        return panels.pack(weight, bias, gain, gated, quantization)

    def pack_convolution(
        self, weight: torch.Tensor, bias: torch.Tensor | None, dilation: int = 1, *, takes_long_signals: bool = False
    ) -> Convolution:
        if takes_long_signals and winograd.suits(weight):
            return winograd.pack(weight, bias, dilation)
        return convolution.pack(weight, bias, dilation)

    def keys_and_values(self, cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        *outer, positions, dim = cache.shape
        return cache.view(*outer, dim, positions).select(-4, 1).movedim(-1, -3), super().keys_and_values(cache)[1]

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return program.empty(*shape, dtype=dtype)

    def recorder(self) -> Capture:
        return program.record

    def copy(self, x: torch.Tensor) -> torch.Tensor:
        return rows.copy(x)

    def embed(self, table: torch.Tensor, ids: torch.Tensor) -> torch.Tensor:
        return rows.embed(table, ids)

    def linear(
        self, x: torch.Tensor, layer: Linear, add_to: torch.Tensor | None = None, *, silu: bool = False
    ) -> torch.Tensor:
        return linear.linear(x, layer, add_to, silu)

    def convolution(self, x: torch.Tensor, conv: Convolution, add_to: torch.Tensor | None = None) -> torch.Tensor:
        if isinstance(conv, winograd.Transformed):
            return winograd.convolve(x, conv, add_to)
        return convolution.convolve(x, conv, add_to)

    def rms_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return rows.rms_norm(x, norm)

    def layer_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return rows.layer_norm(x, norm)

    def instance_norm(self, x: torch.Tensor, norm: Norm, padding: int = 0, snake: Snake | None = None) -> torch.Tensor:
        return instance_norm.instance_norm(x, norm, padding, snake)

    def gelu(self, x: torch.Tensor) -> torch.Tensor:
        return rows.gelu(x)

    def rotate_and_store(
        self,
        qkv: torch.Tensor,
        rotation: torch.Tensor | None,
        norm: Norm | None,
        cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> torch.Tensor:
        return attention.rotate_and_store(qkv, rotation, norm, cache, slot_mapping)

    def paged_attention(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        batch: Batch,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return attention.paged_attention(query, cache, batch, scale, window, softcap, sinks)

    def gated_mlp(self, x: torch.Tensor, norm: Norm, mlp: Mlp) -> torch.Tensor:
        # A layer that was packed as gated applies the gate itself.
        return self.linear(self.linear(self.rms_norm(x, norm), mlp.gate_up), mlp.down, x)

    def experts(self, x: torch.Tensor, layer: Experts, add_to: torch.Tensor) -> torch.Tensor:
        return experts.mix(x, layer, add_to)

    def sample(
        self, logits: torch.Tensor, draws: Draws, history: torch.Tensor | None, out: torch.Tensor, stream: int = 0
    ) -> torch.Tensor:
        return sampling.sample(logits, draws, history, out, stream)

    def snake(self, x: torch.Tensor, layer: Snake, before: torch.Tensor | None = None) -> torch.Tensor:
        return snake.snake(x, layer, before, None)

    def smooth_snake(self, x: torch.Tensor, layer: Snake, filters: torch.Tensor) -> torch.Tensor:
        return snake.snake(x, layer, None, filters)
