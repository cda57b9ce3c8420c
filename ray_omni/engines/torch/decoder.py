"""Runs the layers of a Llama-shaped transformers model on a flat batch of tokens, through the kernels."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F

from ray_omni.engines.torch.batch import Rotary
from ray_omni.engines.torch.heap import before_copying
from ray_omni.engines.torch.linear import projection
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import BLOCK_SIZE, Batch, Experts, Mlp, Norm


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


def _norm(*modules: Any) -> Norm:
    gains = torch.stack([module.weight.detach().float() for module in modules])
    return Norm(gains.squeeze(0), modules[0].variance_epsilon)


def _experts(kernels: Kernels, block: Any, quantization: str | None) -> Experts:
    router = block.gate.weight
    gate_up = block.experts.gate_up_proj
    down = block.experts.down_proj
    routed, _, inner = down.shape
    before_copying(gate_up)
    if shared := getattr(block, "shared_expert", None):
        # Cut to the size of the others, a shared expert is just a few more that every token takes.
        missing = -shared.down_proj.in_features % inner
        matrices = (shared.gate_proj.weight, shared.up_proj.weight, shared.down_proj.weight.T)
        gates, ups, downs = (F.pad(matrix, (0, 0, 0, missing)).unflatten(0, (-1, inner)) for matrix in matrices)
        gate_up = torch.cat([gate_up, torch.cat([gates, ups], 1)])
        down = torch.cat([down, downs.mT])
        router = torch.cat([router, block.shared_expert_gate.weight])
    mlp = Mlp(
        kernels.pack(gate_up.detach(), gated=True, quantization=quantization),
        kernels.pack(down.detach(), quantization=quantization),
    )
    always_taken = len(down) - routed
    gate = block.gate
    return Experts(kernels.pack(router.detach()), mlp, routed, always_taken, gate.top_k, gate.norm_topk_prob)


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
        self._input_norm = _norm(layer.input_layernorm)
        self._mlp_norm = _norm(layer.post_attention_layernorm)
        has_head_norm = hasattr(getattr(attention, "q_norm", None), "weight")
        self._head_norm = _norm(attention.q_norm, attention.k_norm) if has_head_norm else None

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
        normed = kernels.rms_norm(x, self._input_norm)
        qkv = kernels.linear(normed, self._qkv).view(x.shape[0], -1, self.dim)
        query = kernels.rotate_and_store(qkv, rotation, self._head_norm, cache, batch.slot_mapping)
        attended = kernels.paged_attention(query, cache, batch, self._scale, self._window)
        kernels.linear(attended, self._out, x)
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
        self._norm = _norm(model.norm)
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
