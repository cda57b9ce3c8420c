"""Runs a transformers model of any other shape through its own modules, with the engine's attention."""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Batch

#: Takes a layer's number, its queries, keys and values as (tokens, heads, dim), the scale and the window.
_Attend = Callable[[int, Sequence[torch.Tensor], float, int | None], torch.Tensor]
# Not every model passes keyword arguments down to its attention function.
_attend: ContextVar[_Attend] = ContextVar("attend")


def _paged_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    qkv = [part[0].transpose(0, 1) for part in (query, key, value)]
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    mixed = _attend.get()(module.layer_idx, qkv, scale, options.get("sliding_window"))
    return mixed.to(query.dtype).view(1, *qkv[0].shape), None


AttentionInterface.register("ray_omni", _paged_attention)


class AnyDecoder:
    kernels_only = False

    def __init__(self, kernels: Kernels, model: Any) -> None:
        model.set_attn_implementation("ray_omni")
        self.kernels, self._model = kernels, model
        self.width = model.get_input_embeddings().embedding_dim
        shapes: dict[int, tuple[int, int]] = {}

        def measure(layer: int, qkv: Sequence[torch.Tensor], scale: float, window: int | None) -> torch.Tensor:
            shapes[layer] = (qkv[1].shape[1], qkv[1].shape[2])
            return qkv[0].contiguous()

        zeros = torch.zeros(3, self.width, device=kernels.device)
        self._run(zeros, zeros[:, 0], measure)
        if len(set(shapes.values())) != 1:
            raise NotImplementedError("its layers do not all use one kind of attention")
        self.kv_shape = (max(shapes) + 1, *shapes[max(shapes)])

    def encode_positions(self, positions: np.ndarray) -> np.ndarray:
        return positions[0]

    def __call__(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        cache: Sequence[torch.Tensor],
        batch: Batch,
        capture_layer: int | None = None,
        deepstack: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, torch.Tensor]:
        def attend(layer: int, qkv: Sequence[torch.Tensor], scale: float, window: int | None) -> torch.Tensor:
            joined = torch.cat(list(qkv), 1).to(self.kernels.dtype).contiguous()
            query = self.kernels.rotate_and_store(joined, None, None, cache[layer], batch.slot_mapping)
            return self.kernels.paged_attention(query, cache[layer], batch, scale, window)

        hidden = self._run(x, positions, attend)
        return hidden, hidden

    def _run(self, x: torch.Tensor, positions: torch.Tensor, attend: _Attend) -> torch.Tensor:
        token = _attend.set(attend)
        try:
            inputs = x[None].to(self._model.dtype)
            output = self._model(inputs_embeds=inputs, position_ids=positions[None].long(), use_cache=False)
        finally:
            _attend.reset(token)
        return output.last_hidden_state[0].to(self.kernels.dtype)
