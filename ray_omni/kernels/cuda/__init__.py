"""The operations for CUDA, in Triton. Large products and convolutions are left to torch.

No program reads what another writes in the same launch, and none makes the host wait, so all can be in a graph.
"""

import torch

from ray_omni.kernels.checked import CheckedKernels
from ray_omni.kernels.cuda import attention, experts, fused_attention, products, sampling, snake
from ray_omni.kernels.cuda.mlp import norm_gate_up, silu_and_mul
from ray_omni.kernels.cuda.norm import rms_norm
from ray_omni.kernels.cuda.products import MOST_FUSED_ROWS
from ray_omni.kernels.operands import Batch, Draws, Experts, Linear, Mlp, Norm, Snake


class CudaKernels(CheckedKernels):
    name = "triton"
    operations = (
        *("rms_norm", "rotate_and_store", "paged_attention", "norm_and_project", "project_qkv"),
        *("attend_and_project", "gated_mlp", "experts", "sample", "snake", "smooth_snake"),
    )

    def rms_norm(self, x: torch.Tensor, norm: Norm) -> torch.Tensor:
        return rms_norm(x, norm)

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

    def norm_and_project(self, x: torch.Tensor, norm: Norm, layer: Linear) -> torch.Tensor:
        if x.shape[0] <= MOST_FUSED_ROWS and layer.bias is None:
            return products.norm_and_project(x, norm, layer)
        return super().norm_and_project(x, norm, layer)

    def project_qkv(
        self,
        x: torch.Tensor,
        norm: Norm,
        layer: Linear,
        rotation: torch.Tensor,
        head_norm: Norm | None,
        cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> torch.Tensor:
        project = fused_attention.project_qkv if x.shape[0] <= MOST_FUSED_ROWS else super().project_qkv
        return project(x, norm, layer, rotation, head_norm, cache, slot_mapping)

    def attend_and_project(
        self,
        query: torch.Tensor,
        cache: torch.Tensor,
        batch: Batch,
        scale: float,
        window: int | None,
        layer: Linear,
        add_to: torch.Tensor,
    ) -> torch.Tensor:
        can_fuse = fused_attention.can_attend_and_project(query, cache, batch, layer)
        attend = fused_attention.attend_and_project if can_fuse else super().attend_and_project
        return attend(query, cache, batch, scale, window, layer, add_to)

    def gated_mlp(self, x: torch.Tensor, norm: Norm, mlp: Mlp) -> torch.Tensor:
        if x.shape[0] <= MOST_FUSED_ROWS and mlp.gate_up.bias is None:
            return self.linear(norm_gate_up(x, norm, mlp.gate_up), mlp.down, x)
        return self.linear(silu_and_mul(self.linear(self.rms_norm(x, norm), mlp.gate_up)), mlp.down, x)

    def experts(self, x: torch.Tensor, layer: Experts, add_to: torch.Tensor) -> torch.Tensor:
        # The router stays torch's. With other rounding it would pick other experts than the check at start expects.
        return experts.mix(x, self.linear(x, layer.router), layer, add_to)

    def sample(
        self, logits: torch.Tensor, draws: Draws, history: torch.Tensor | None, out: torch.Tensor, stream: int = 0
    ) -> torch.Tensor:
        return sampling.sample(logits, draws, history, out, stream)

    def snake(self, x: torch.Tensor, layer: Snake, before: torch.Tensor | None = None) -> torch.Tensor:
        return snake.snake(x, layer, before)

    def smooth_snake(self, x: torch.Tensor, layer: Snake, filters: torch.Tensor) -> torch.Tensor:
        return snake.smooth_snake(x, layer, filters)
