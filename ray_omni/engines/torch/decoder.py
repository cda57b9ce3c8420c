"""Runs the layers of a Llama-shaped transformers model on a flat batch of tokens, with fused projections."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
import torch.nn.functional as F

from ray_omni.engines.torch.attention import Attend
from ray_omni.engines.torch.linear import projection

Rotation = tuple[torch.Tensor, torch.Tensor]


class Decoder(Protocol):
    width: int
    #: Layers, KV heads and the size of a head.
    kv_shape: tuple[int, int, int]
    device: torch.device
    dtype: torch.dtype

    def __call__(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        attend: Attend,
        tap: int | None = None,
        boosts: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The final normed state of `x` (tokens, width) at `positions` (3, tokens), and the state at `tap`.

        `boosts` are added to the outputs of the first layers.
        """


def _rms_norm(gain: torch.Tensor, eps: float) -> Callable[[torch.Tensor], torch.Tensor]:
    size, gain = gain.shape[-1], gain.detach()
    if gain.is_cpu and gain.dtype == torch.float32:
        # torch has no fused kernel for the CPU, and its own takes twice as many operations.
        floor, scaled = torch.tensor(math.sqrt(size * eps)), gain * math.sqrt(size)
        return lambda x: (x / torch.linalg.vector_norm(x, dim=-1, keepdim=True).hypot_(floor)).mul_(scaled)
    if gain.ndim == 1:
        return lambda x: F.rms_norm(x, (size,), gain, eps)
    return lambda x: F.rms_norm(x, (size,), None, eps).mul_(gain)


def _norm(module: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    return _rms_norm(module.weight, module.variance_epsilon)


class _Mlp:
    def __init__(self, module: Any, quantization: str | None) -> None:
        self._gate_up = projection(module.gate_proj, module.up_proj, quantization=quantization)
        self._down = projection(module.down_proj, quantization=quantization)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        gate, up = self._gate_up(x).chunk(2, -1)
        return self._down(F.silu(gate).mul_(up))


class _Experts:
    """A mixture of experts as two grouped products, whose shapes do not depend on the routing."""

    def __init__(self, module: Any) -> None:
        self._router, self._top_k = module.gate.weight.detach(), module.gate.top_k
        self._renormalise = module.gate.norm_topk_prob
        self._gate_up, self._down = module.experts.gate_up_proj.detach().mT, module.experts.down_proj.detach().mT
        self._numbers = torch.arange(len(self._router), device=self._router.device)
        self._shared = None
        if hasattr(module, "shared_expert"):
            self._shared = _Mlp(module.shared_expert, None), projection(module.shared_expert_gate)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        weights, experts = F.linear(x, self._router).softmax(-1, dtype=torch.float32).topk(self._top_k)
        if self._renormalise:
            weights = weights / weights.sum(-1, keepdim=True)
        experts, order = experts.flatten().sort()
        ends = torch.searchsorted(experts, self._numbers, right=True, out_int32=True)
        gate, up = F.grouped_mm(x.index_select(0, order // self._top_k), self._gate_up, offs=ends).chunk(2, -1)
        by_expert = F.grouped_mm(F.silu(gate).mul_(up), self._down, offs=ends)
        by_token = torch.empty_like(by_expert).index_copy_(0, order, by_expert).unflatten(0, (-1, self._top_k))
        mixed = (by_token * weights.to(x.dtype)[..., None]).sum(1)
        if self._shared:
            expert, share = self._shared
            mixed.addcmul_(share(x).sigmoid(), expert(x))
        return mixed


class _Layer:
    def __init__(self, index: int, layer: Any, quantization: str | None) -> None:
        attention = layer.self_attn
        self._index, self._scale = index, attention.scaling
        self._window = getattr(attention, "sliding_window", None)
        self.dim = attention.head_dim
        self._heads = attention.q_proj.out_features // self.dim
        self.kv_heads = attention.k_proj.out_features // self.dim
        self._qkv = projection(attention.q_proj, attention.k_proj, attention.v_proj, quantization=quantization)
        self._out = projection(attention.o_proj, quantization=quantization)
        self._norm_in, self._norm_mid = _norm(layer.input_layernorm), _norm(layer.post_attention_layernorm)
        self._mlp = _Experts(layer.mlp) if hasattr(layer.mlp, "experts") else _Mlp(layer.mlp, quantization)
        self._head_norm = None
        if hasattr(getattr(attention, "q_norm", None), "weight"):
            query, key = attention.q_norm, attention.k_norm
            gains = [query.weight.expand(self._heads, -1), key.weight.expand(self.kv_heads, -1)]
            self._head_norm = _rms_norm(torch.cat(gains), query.variance_epsilon)

    def __call__(self, x: torch.Tensor, rotation: Rotation, attend: Attend) -> torch.Tensor:
        qkv = self._qkv(self._norm_in(x)).view(x.shape[0], -1, self.dim)
        qk = qkv[:, : self._heads + self.kv_heads]
        normed = self._head_norm(qk) if self._head_norm else qk
        cos, signed_sin = rotation
        torch.addcmul(normed.roll(self.dim // 2, -1).mul_(signed_sin), normed, cos, out=qk)
        mixed = attend(self._index, qkv[:, : self._heads], qkv[:, self._heads :], self._scale, self._window)
        x = self._out(mixed).add_(x)
        return self._mlp(self._norm_mid(x)).add_(x)


class FusedDecoder:
    """Takes `model.layers` apart as it goes, so that no weight is held twice."""

    def __init__(self, model: Any, *, multi_axis: bool = False, quantization: str | None = None) -> None:
        self._layers = [_Layer(index, model.layers.pop(0), quantization) for index in range(len(model.layers))]
        self._norm, self._sample = _norm(model.norm), model.norm.weight.detach()
        self._rotary = model.rotary_emb
        self._multi_axis = multi_axis
        self.width = len(self._sample)
        self.kv_shape = (len(self._layers), self._layers[0].kv_heads, self._layers[0].dim)
        self.device, self.dtype = self._sample.device, self._sample.dtype

    def rotation(self, positions: torch.Tensor) -> Rotation:
        cos, sin = self._rotary(self._sample, positions[:, None] if self._multi_axis else positions[:1])
        low, high = sin[0, :, None].chunk(2, -1)
        return cos[0, :, None], torch.cat([-low, high], -1)

    def run(
        self,
        x: torch.Tensor,
        rotation: Rotation,
        attend: Attend,
        tap: int | None = None,
        boosts: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, torch.Tensor]:
        tapped = x if tap == 0 else None
        for index, layer in enumerate(self._layers):
            x = layer(x, rotation, attend)
            if index + 1 == tap and tap < len(self._layers):
                tapped = x
            if index < len(boosts):
                x = x + boosts[index]
        x = self._norm(x)
        return x, x if tapped is None else tapped

    def __call__(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        attend: Attend,
        tap: int | None = None,
        boosts: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, torch.Tensor]:
        return self.run(x, self.rotation(positions), attend, tap, boosts)
