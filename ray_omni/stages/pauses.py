"""Cuts a long recording where nobody speaks."""

import torch

#: A cut is sought within this many seconds before a window's limit.
_SEARCH_S = 8
#: The cut goes in the middle of the quietest stretch of this length.
_PAUSE_S = 0.2


def split_at_pauses(samples: torch.Tensor, rate: int, window_s: float, pause_s: float = _PAUSE_S) -> list[torch.Tensor]:
    """Windows of at most `window_s`, each ending at the quietest moment near its limit.

    With a longer `pause_s`, a cut goes in the quietest stretch of that length, which is likelier to end a sentence.
    """
    limit = round(window_s * rate)
    search_start = limit - min(_SEARCH_S * rate, limit // 2)
    windows = []
    while len(samples) > limit:
        stretch = range(search_start, limit)
        for seconds in (pause_s, _PAUSE_S):
            stretch = _quietest(samples, stretch, round(seconds * rate), step=round(_PAUSE_S * rate) // 4)
        cut = stretch.start + len(stretch) // 2
        windows.append(samples[:cut])
        samples = samples[cut:]
    return [*windows, samples]


def _quietest(samples: torch.Tensor, within: range, length: int, step: int) -> range:
    loudness = samples[within.start : within.stop].square().unfold(0, length, step).sum(1)
    start = within.start + int(loudness.argmin()) * step
    return range(start, start + length)
