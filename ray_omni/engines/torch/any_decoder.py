"""Runs a transformers model of any other shape through its own modules, with the engine's attention."""

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import AttentionInterface

from ray_omni.engines.torch.attention_probe import AttentionCall, probe_attention
from ray_omni.engines.torch.long_rope import long_rope_threshold, rotate_by_sequence
from ray_omni.kernels import Kernels
from ray_omni.kernels.operands import Batch


@dataclass(frozen=True)
class _RunningStep:
    """What the modules need of the step that is running. Not every model passes keyword arguments down to them."""

    kernels: Kernels
    batch: Batch
    #: The attention calls that are still to come, each with its own layer of the KV cache.
    calls: Iterator[tuple[AttentionCall, torch.Tensor]]
    #: For each token, whether its sequence takes LongRoPE's long rotation.
    is_long: torch.Tensor


_step: ContextVar[_RunningStep] = ContextVar("step")


def _paged_attention(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """Attend over the KV cache. The mask and the options are not read here, since the probe has read them."""
    step = _step.get()
    kernels = step.kernels
    call, cache = next(step.calls)
    qkv = torch.cat([query, key, value], 1)[0].transpose(0, 1).to(kernels.dtype).contiguous()
    queries = kernels.rotate_and_store(qkv, None, None, cache, step.batch.slot_mapping)
    mixed = kernels.paged_attention(queries, cache, step.batch, call.scale, call.window, call.softcap, call.sinks)
    return mixed.to(query.dtype).view(1, *queries.shape), None


AttentionInterface.register("ray_omni", _paged_attention)


class AnyDecoder:
    kernels_only = False

    def __init__(self, kernels: Kernels, model: Any, embedding: torch.Tensor, context: int) -> None:
        """Raises `NotImplementedError` for a model that the engine cannot compute. `embedding` is any token's."""
        self.kernels = kernels
        self.width = len(embedding)
        self._model = model
        self._calls = probe_attention(model, embedding, context)
        shapes = {(call.kv_heads, call.head_dim) for call in self._calls}
        if len(shapes) > 1:
            raise NotImplementedError("its layers do not all have keys of one shape")
        self.kv_shape = (len(self._calls), *shapes.pop())

        model.set_attn_implementation("ray_omni")
        self.long_rope_threshold = long_rope_threshold(model.config)
        if self.long_rope_threshold:
            rotate_by_sequence(model, self.long_rope_threshold, lambda: _step.get().is_long)

    def encode_positions(self, positions: np.ndarray, is_long: np.ndarray | bool = False) -> np.ndarray:
        return np.stack(np.broadcast_arrays(positions[0], is_long), 1)

    def __call__(
        self,
        x: torch.Tensor,
        positions: torch.Tensor,
        cache: Sequence[torch.Tensor],
        batch: Batch,
        capture_layer: int | None = None,
        deepstack: Sequence[torch.Tensor] = (),
    ) -> tuple[torch.Tensor, torch.Tensor]:
        position_ids, is_long = positions.unbind(1)
        calls = zip(self._calls, cache, strict=True)
        reset = _step.set(_RunningStep(self.kernels, batch, calls, is_long.bool()))
        try:
            inputs = x[None].to(self._model.dtype)
            output = self._model(inputs_embeds=inputs, position_ids=position_ids[None].long(), use_cache=False)
        finally:
            _step.reset(reset)
        hidden = output.last_hidden_state[0].to(self.kernels.dtype)
        return hidden, hidden
