"""Cuts a long recording where nobody speaks."""

import torch

_SEARCH_S, _PAUSE_S = 8, 0.2


def split_at_pauses(samples: torch.Tensor, rate: int, window_s: float) -> list[torch.Tensor]:
    """Windows of at most `window_s`, each ending at the quietest moment near its limit."""
    windows, end, pause = [], round(window_s * rate), round(_PAUSE_S * rate)
    start, step = end - min(_SEARCH_S * rate, end // 2), pause // 4
    while len(samples) > end:
        loudness = samples[start:end].square().unfold(0, pause, step).sum(1)
        cut = start + int(loudness.argmin()) * step + pause // 2
        windows.append(samples[:cut])
        samples = samples[cut:]
    return [*windows, samples]
