"""Runs a transformers model of any other shape through its own modules, with the engine's attention."""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from transformers import AttentionInterface

from ray_omni.engines.torch.attention import Attend

# Not every model passes keyword arguments down to its attention function.
_attend: ContextVar[Attend] = ContextVar("attend")


def _paged_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    kv = torch.cat([key[0], value[0]]).transpose(0, 1)
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    by_token = query[0].transpose(0, 1).contiguous()
    mixed = _attend.get()(module.layer_idx, by_token, kv, scale, options.get("sliding_window"))
    return mixed.view(1, *by_token.shape), None


AttentionInterface.register("ray_omni", _paged_attention)


class AnyDecoder:
    def __init__(self, model: Any) -> None:
        model.set_attn_implementation("ray_omni")
        self._model = model
        self.width = model.get_input_embeddings().embedding_dim
        self.device, self.dtype = model.device, model.dtype
        shapes: dict[int, tuple[int, int]] = {}

        def measure(
            layer: int, query: torch.Tensor, kv: torch.Tensor, scale: float, window: int | None = None
        ) -> torch.Tensor:
            shapes[layer] = (kv.shape[1] // 2, kv.shape[2])
            return query.flatten(1)

        zeros = torch.zeros(3, self.width, device=self.device, dtype=self.dtype)
        self(zeros, zeros[:, :3], measure)
        if len(set(shapes.values())) != 1:
            raise NotImplementedError("its layers do not all use one kind of attention")
        self.kv_shape = (max(shapes) + 1, *shapes[max(shapes)])

    def __call__(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        attend: Attend,
        tap: int | None = None,
        boosts: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, torch.Tensor]:
        token = _attend.set(attend)
        try:
            output = self._model(inputs_embeds=x[None], position_ids=positions[:1].long(), use_cache=False)
        finally:
            _attend.reset(token)
        return output.last_hidden_state[0], output.last_hidden_state[0]
