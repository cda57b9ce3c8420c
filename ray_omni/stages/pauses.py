"""Cuts a long recording where nobody speaks."""

import torch

#: A cut is sought within this many seconds before a window's limit.
_SEARCH_S = 8
#: The cut goes in the middle of the quietest stretch of this length.
_PAUSE_S = 0.2


def split_at_pauses(samples: torch.Tensor, rate: int, window_s: float) -> list[torch.Tensor]:
    """Windows of at most `window_s`, each ending at the quietest moment near its limit."""
    limit = round(window_s * rate)
    search_start = limit - min(_SEARCH_S * rate, limit // 2)
    pause = round(_PAUSE_S * rate)
    step = pause // 4
    windows = []
    while len(samples) > limit:
        loudness = samples[search_start:limit].square().unfold(0, pause, step).sum(1)
        cut = search_start + int(loudness.argmin()) * step + pause // 2
        windows.append(samples[:cut])
        samples = samples[cut:]
    return [*windows, samples]
