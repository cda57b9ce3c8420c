"""Mixes channels to mono without letting them cancel."""

import numpy as np

#: The correlation with the loudest channel below which another is that one, wired the wrong way round.
_OPPOSED = -0.5


class Downmix:
    """Takes the mean of blocks (samples, channels). Joined recordings may change their number of channels."""

    def __init__(self) -> None:
        #: By the number of channels: the sum of the products of each pair of channels.
        self._products: dict[int, np.ndarray] = {}
        self._signs: dict[int, np.ndarray] = {}

    @np.errstate(all="ignore")  # The caller refuses samples that are not numbers.
    def __call__(self, block: np.ndarray) -> np.ndarray:
        channels = block.shape[1]
        if channels > 1:
            self._products[channels] = self._products.get(channels, 0) + (block.T @ block).astype(np.float64)
        return (block * self._signs.get(channels, 1)).mean(axis=1)

    @np.errstate(all="ignore")
    def invert_opposed_channels(self) -> bool:
        """Invert, in later blocks, each channel that has so far opposed the loudest. Returns whether there is any."""
        for channels, products in self._products.items():
            energy = products.diagonal()
            opposed = products[energy.argmax()] < _OPPOSED * np.sqrt(energy * energy.max())
            if opposed.any():
                self._signs[channels] = np.where(opposed, -1, 1).astype(np.float32)
        return bool(self._signs)
