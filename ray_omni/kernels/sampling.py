"""The specification of sampling, in plain torch and with no read by the host.

Each token's score gets Gumbel noise from a hash of the draw's id and the token, and the best score wins. That is an
exact draw from the softmax, needs no generator state, and is the same in any batch and after any replay.
"""

import torch

from ray_omni.kernels.operands import BANNED, HASH_MULTIPLIER, OUTPUT, STREAM_STRIDE, Draws

_LOW_32 = 0xFFFFFFFF


def _mix(x: torch.Tensor) -> torch.Tensor:
    x = ((x >> 16) ^ x) * HASH_MULTIPLIER & _LOW_32
    x = ((x >> 16) ^ x) * HASH_MULTIPLIER & _LOW_32
    return (x >> 16) ^ x


def gumbel(draw_ids: torch.Tensor, tokens: torch.Tensor, stream: int = 0) -> torch.Tensor:
    """Noise (rows, tokens) for draws (rows,)."""
    ids = draw_ids[:, None] + stream * STREAM_STRIDE
    bits = _mix(_mix((tokens ^ ids) & _LOW_32) ^ (ids >> 24))
    uniform = ((bits >> 9).float() + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))


def penalise(logits: torch.Tensor, draws: Draws, history: torch.Tensor | None) -> torch.Tensor:
    """Float32 scores. A logit that is not a number rules its token out, so that the draw is always a token."""
    scores = logits.float().masked_fill(logits.isnan(), -torch.inf)
    if history is None:
        return scores
    repetition, presence, frequency = draws.reals[:, 2:, None].unbind(1)
    rows = draws.integers[:, 2]
    seen = history[rows.clamp_min(0)] * (rows >= 0)[:, None]
    scores = torch.where(seen == 0, scores, torch.where(scores < 0, scores * repetition, scores / repetition))
    scores = torch.where(seen < OUTPUT, scores, scores - (presence + frequency * (seen // OUTPUT)))
    return scores.masked_fill(seen & BANNED != 0, -torch.inf)


def draw(scores: torch.Tensor, draws: Draws, stream: int) -> torch.Tensor:
    """Top-k and then top-p each set a least score, so equal scores stand or fall together."""
    temperature, top_p = draws.reals[:, :2, None].unbind(1)
    top_k = draws.integers[:, :1]
    ids = draws.integers[:, 1]
    scores = scores / temperature
    ranked = scores.sort(descending=True).values
    least = ranked.gather(1, top_k - 1)
    weights = (ranked - ranked[:, :1]).exp() * (ranked >= least)
    inside = (weights.cumsum(-1) - weights < top_p * weights.sum(-1, keepdim=True)) | (top_p >= 1)
    least = least.maximum(ranked.gather(1, inside.sum(-1, keepdim=True).clamp_min(1) - 1))
    noise = gumbel(ids, torch.arange(scores.shape[-1], device=scores.device), stream) * (top_k > 1)
    return (scores + noise).masked_fill(scores < least, -torch.inf).argmax(-1)


def count(tokens: torch.Tensor, draws: Draws, history: torch.Tensor) -> None:
    rows = draws.integers[:, 2]
    history.index_put_((rows.clamp_min(0), tokens), (rows >= 0).int() * OUTPUT, accumulate=True)
