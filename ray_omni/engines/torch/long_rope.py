"""LongRoPE, which has one rotation for short sequences and another for every position of a long one.

A transformers rotary module chooses between them by the largest position that it is given. In a batch, that may be
another request's, and in a chunk of a prompt it is not the prompt's last.
"""

from collections.abc import Callable
from typing import Any

import torch


def long_rope_threshold(config: Any) -> int | None:
    """The most tokens that a sequence with the short rotation has, if the model uses LongRoPE."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    # Some models have a set of parameters for each type of layer.
    sets = [parameters, *(inner for inner in parameters.values() if isinstance(inner, dict))]
    thresholds = {own["original_max_position_embeddings"] for own in sets if own.get("rope_type") == "longrope"}
    if len(thresholds) > 1:
        raise NotImplementedError("its layers switch to the long rotation at different lengths")
    return thresholds.pop() if thresholds else None


def rotate_by_sequence(model: Any, threshold: int, is_long: Callable[[], torch.Tensor]) -> None:
    """Make the model's rotary modules give each token its own sequence's rotation. `is_long` has a flag per token."""
    for module in model.modules():
        if hasattr(module, "rope_type"):
            module.forward = _choosing(module.forward, threshold, is_long)


def _choosing(rotate: Callable[..., Any], threshold: int, is_long: Callable[[], torch.Tensor]) -> Callable[..., Any]:
    def forward(x: torch.Tensor, position_ids: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        # Only tokens of long sequences are clamped, and their short rotation is not used.
        short = rotate(x, position_ids.clamp(max=threshold - 1), *args, **kwargs)
        # One more position, past the threshold, makes the module choose the long rotation.
        extended = torch.cat([position_ids, position_ids.new_full((1, 1), threshold)], 1)
        long = [part[:, :-1] for part in rotate(x, extended, *args, **kwargs)]
        return tuple(torch.where(is_long()[:, None], *pair) for pair in zip(long, short, strict=True))

    return forward
