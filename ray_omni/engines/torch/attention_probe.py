"""Finds out what a transformers model asks of attention, by running it on a few tokens and reading each call.

A comparison of outputs cannot do this. A short prompt never reaches the end of a sliding window, and in bfloat16 the
rounding hides a soft cap.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface

_IMPLEMENTATION = "ray_omni_probe"
#: Arguments of transformers' attention function that we apply, or that do not change its result at inference.
#: The mask says what `sliding_window` does, and some models give the window only through the mask.
_KNOWN_OPTIONS = {"scaling", "softcap", "s_aux", "sliding_window", "is_causal", "dropout", "position_ids"}
_TOKENS = 3


@dataclass(frozen=True, eq=False)
class AttentionCall:
    """One call of the attention function in a forward pass. Most models make one in each layer."""

    kv_heads: int
    head_dim: int
    scale: float
    #: How many positions a query sees, its own included. None means all that come before it.
    window: int | None
    softcap: float | None
    #: For each head, the float32 score of an extra key whose value is zero.
    sinks: torch.Tensor | None


class _Probe:
    def __init__(self, context: int) -> None:
        self.calls: list[AttentionCall] = []
        self._context = context
        #: Each mask that the model has asked for, with its window.
        self._masks: list[tuple[torch.Tensor, int | None]] = []

    def make_mask(self, mask_function: Callable[..., Any], device: torch.device, **options: Any) -> torch.Tensor:
        mask = torch.ones(1, 1, _TOKENS, _TOKENS, dtype=torch.bool, device=device).tril()
        window = _read_window(mask_function, options.get("local_size"), self._context, device)
        self._masks.append((mask, window))
        return mask

    def attend(
        self,
        module: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Any,
        **options: Any,
    ) -> tuple[torch.Tensor, None]:
        for name, given in options.items():
            if name not in _KNOWN_OPTIONS and given is not None and given is not False:
                raise NotImplementedError(f"its attention takes {name}")
        if key.shape != value.shape or key.shape[2] != _TOKENS:
            raise NotImplementedError("its keys and values are not one pair of the same size for each token")
        sinks = options.get("s_aux")
        call = AttentionCall(
            kv_heads=key.shape[1],
            head_dim=key.shape[3],
            scale=options.get("scaling") or query.shape[3] ** -0.5,
            window=self._window_of(attention_mask),
            softcap=options.get("softcap"),
            sinks=None if sinks is None else sinks.detach().float().contiguous(),
        )
        self.calls.append(call)
        # Each token's result comes from that token alone, so any mixing of tokens is the model's own.
        own = (key + value).mean(1, keepdim=True)
        return (query + own).transpose(1, 2).contiguous(), None

    def _window_of(self, mask: Any) -> int | None:
        for made, window in self._masks:
            if mask is made:
                return window
        raise NotImplementedError("it builds an attention mask of its own")


_probe: ContextVar[_Probe] = ContextVar("probe")
AttentionInterface.register(_IMPLEMENTATION, lambda *args, **options: _probe.get().attend(*args, **options))
AttentionMaskInterface.register(_IMPLEMENTATION, lambda **options: _probe.get().make_mask(**options))


def probe_attention(model: Any, embedding: torch.Tensor, context: int) -> list[AttentionCall]:
    """The calls of one forward pass, in order. It raises `NotImplementedError` for what the engine cannot compute.

    `embedding` is any one token's.
    """
    # NaN spreads to whatever reads it, in any precision. If the last token's state gets it from the tokens before, the
    # model mixes tokens outside attention, and the KV cache does not hold all of its state.
    inputs = embedding.new_full((1, _TOKENS, len(embedding)), torch.nan)
    inputs[0, -1] = embedding
    positions = torch.arange(_TOKENS, device=inputs.device)[None]
    probe = _Probe(context)
    model.set_attn_implementation(_IMPLEMENTATION)
    reset = _probe.set(probe)
    try:
        output = model(inputs_embeds=inputs, position_ids=positions, use_cache=False)
    finally:
        _probe.reset(reset)
    if not probe.calls:
        raise NotImplementedError("it does not use transformers' attention interface")
    if not hasattr(output, "last_hidden_state"):
        raise NotImplementedError("its layers cannot be run apart from its head")
    if output.last_hidden_state[0, -1].isnan().any():
        raise NotImplementedError("it has recurrent or convolutional layers")
    return probe.calls


def _read_window(mask_function: Callable[..., Any], size: int | None, context: int, device: torch.device) -> int | None:
    """The window that a mask stands for, judged by whole rows of it from all over the context."""
    edges = [size - 1, size, size + 1, 2 * size] if size else []
    rows = [row for row in (0, 1, *edges, context // 2, context - 1) if row < context]
    queries = torch.tensor(rows, device=device)[:, None]
    keys = torch.arange(context, device=device)[None]
    first = torch.zeros(1, 1, dtype=torch.long, device=device)
    visible = mask_function(first, first, queries, keys)

    causal = keys <= queries
    if (visible == causal).all():
        return None
    if size and (visible == (causal & (queries - keys < size))).all():
        return size
    raise NotImplementedError("its attention is neither causal nor a sliding window, but chunked or two-way")
