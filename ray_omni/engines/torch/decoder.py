"""Runs the layers of a Llama-shaped transformers model on a flat batch of tokens, through the kernels."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from ray_omni.engines.torch.batch import Rotary
from ray_omni.engines.torch.heap import before_copying
from ray_omni.engines.torch.linear import projection
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import BLOCK_SIZE, Batch, Experts, Linear, Mlp, Norm
from ray_omni.loading.unread import joined


class Decoder(Protocol):
    kernels: Kernels
    width: int
    #: Layers, KV heads and the size of a head.
    kv_shape: tuple[int, int, int]
    #: Whether it computes with kernels alone, so that a CPU can record its steps.
    kernels_only: bool
    #: With LongRoPE, every position of a sequence that has more tokens than this takes the long rotation.
    long_rope_threshold: int | None

    def encode_positions(self, positions: np.ndarray, is_long: np.ndarray | bool = False) -> np.ndarray:
        """From (3, tokens) to a float32 row for each token. `is_long` says which tokens take the long rotation."""

    def __call__(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        cache: Sequence[torch.Tensor],
        batch: Batch,
        capture_layer: int | None = None,
        deepstack: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The last hidden states of `x` (tokens, width) at encoded `positions`, and those at `capture_layer`.

        It overwrites `x`. `cache` has each layer's blocks. `deepstack` is added to the outputs of the first layers.
        """


def cache_shape(decoder: Decoder, blocks: int) -> tuple[int, ...]:
    layers, heads, dim = decoder.kv_shape
    return layers, blocks, 2, heads, BLOCK_SIZE, dim


def layer_matrices(module: nn.Module) -> Iterator[torch.Tensor]:
    """The matrices that a `FusedDecoder` will pack, for each decoder within this module."""
    for decoder in module.modules():
        if hasattr(decoder, "rotary_emb") and isinstance(layers := getattr(decoder, "layers", None), nn.Module):
            yield from (weight for weight in layers.parameters() if weight.ndim > 1)


def _norm(kernels: Kernels, *modules: Any) -> Norm:
    gains = torch.stack([module.weight.detach().float() for module in modules])
    return Norm(gains.squeeze(0).to(kernels.device), modules[0].variance_epsilon)


def _experts(kernels: Kernels, block: Any, quantization: str | None) -> Experts:
    device = kernels.device
    routed, _, inner = block.experts.down_proj.shape
    # Cut to the size of the others, a shared expert is just a few more that every token takes.
    shared = getattr(block, "shared_expert", None)
    always_taken = math.ceil(shared.down_proj.in_features / inner) if shared else 0
    before_copying(block.experts.gate_up_proj, device)
    gate_up = joined([block.experts.gate_up_proj], device, spare_rows=always_taken)
    down = joined([block.experts.down_proj], device, spare_rows=always_taken)
    routers = [block.gate]
    if shared:
        _cut_into_experts(shared, gate_up[routed:], down[routed:])
        routers.append(block.shared_expert_gate)
    mlp = Mlp(
        kernels.pack(gate_up, gated=True, quantization=quantization),
        kernels.pack(down, quantization=quantization),
    )
    router = kernels.pack(joined([own.weight for own in routers], device))
    return Experts(router, mlp, routed, always_taken, block.gate.top_k, block.gate.norm_topk_prob)


def _cut_into_experts(mlp: Any, gate_up: torch.Tensor, down: torch.Tensor) -> None:
    """Fill these stacks of experts with the pieces of one wider MLP. The last piece is padded with zeros."""
    gate_weight, up_weight, down_weight = (
        joined([layer.weight], down.device) for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj)
    )
    count, _, inner = down.shape
    missing = count * inner - len(gate_weight)
    for stack, matrix in zip((*gate_up.chunk(2, 1), down.mT), (gate_weight, up_weight, down_weight.T), strict=True):
        stack.copy_(F.pad(matrix, (0, 0, 0, missing)).unflatten(0, (count, inner)))


def _layer_scale(layer: Any, name: str) -> torch.Tensor | None:
    return getattr(layer, name).scale if hasattr(layer, name) else None


class _DecoderLayer:
    def __init__(self, kernels: Kernels, layer: Any, quantization: str | None) -> None:
        attention = layer.self_attn
        mlp = layer.mlp
        self._kernels = kernels
        self._scale = attention.scaling
        self._window = getattr(attention, "sliding_window", None)
        self.dim = attention.head_dim
        self.kv_heads = attention.k_proj.out_features // self.dim
        self._input_norm = _norm(kernels, layer.input_layernorm)
        self._mlp_norm = _norm(kernels, layer.post_attention_layernorm)
        has_head_norm = hasattr(getattr(attention, "q_norm", None), "weight")
        self._head_norm = _norm(kernels, attention.q_norm, attention.k_norm) if has_head_norm else None

        def packed(*linears: Any, **options: Any) -> Any:
            return projection(kernels, *linears, quantization=quantization, **options)

        self._qkv = packed(attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = packed(attention.o_proj, gain=_layer_scale(layer, "self_attn_layer_scale"))
        self._mlp: Experts | Mlp
        if hasattr(mlp, "experts"):
            self._mlp = _experts(kernels, mlp, quantization)
        else:
            down = packed(mlp.down_proj, gain=_layer_scale(layer, "mlp_layer_scale"))
            self._mlp = Mlp(packed(mlp.gate_proj, mlp.up_proj, gated=True), down)

    def __call__(self, x: torch.Tensor, rotation: torch.Tensor, cache: torch.Tensor, batch: Batch) -> None:
        """Add the layer's attention and its MLP to the residual stream `x`, in place."""
        kernels = self._kernels
        slots = batch.slot_mapping
        query = kernels.project_qkv(x, self._input_norm, self._qkv, rotation, self._head_norm, cache, slots)
        kernels.attend_and_project(query, cache, batch, self._scale, self._window, self._out, x)
        if isinstance(self._mlp, Experts):
            kernels.experts(kernels.rms_norm(x, self._mlp_norm), self._mlp, x)
        else:
            kernels.gated_mlp(x, self._mlp_norm, self._mlp)


class FusedDecoder:
    """Takes `model.layers` apart as it goes, so that no weight is held twice."""

    kernels_only = True
    long_rope_threshold: int | None = None

    def __init__(self, kernels: Kernels, model: Any, *, mrope: bool = False, quantization: str | None = None) -> None:
        self.kernels = kernels
        self._layers = [_DecoderLayer(kernels, model.layers.pop(0), quantization) for _ in range(len(model.layers))]
        self._norm = _norm(kernels, model.norm)
        self._rotary = Rotary(model.rotary_emb, mrope)
        self.width = len(self._norm.gain)
        self.kv_shape = (len(self._layers), self._layers[0].kv_heads, self._layers[0].dim)

    def encode_positions(self, positions: np.ndarray, is_long: np.ndarray | bool = False) -> np.ndarray:
        return self._rotary(positions)

    def __call__(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        cache: Sequence[torch.Tensor],
        batch: Batch,
        capture_layer: int | None = None,
        deepstack: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, torch.Tensor]:
        captured = self.kernels.copy(x) if capture_layer == 0 else None
        for index, layer in enumerate(self._layers):
            layer(x, positions, cache[index], batch)
            if index + 1 == capture_layer and capture_layer < len(self._layers):
                captured = self.kernels.copy(x)
            if index < len(deepstack):
                x += deepstack[index]
        x = self.kernels.rms_norm(x, self._norm)
        return x, x if captured is None else captured

    def run_layers(self, x: torch.Tensor, positions: torch.Tensor, cache: Sequence[torch.Tensor], batch: Batch) -> None:
        """Pass `x` through the layers in place, and leave the last norm to `logits`."""
        for layer, layer_cache in zip(self._layers, cache, strict=True):
            layer(x, positions, layer_cache, batch)

    def logits(self, x: torch.Tensor, head: Linear) -> torch.Tensor:
        return self.kernels.norm_and_project(x, self._norm, head)
