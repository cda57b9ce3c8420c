"""Gaussian noise that depends only on a seed and a position, so that a replay or a window gets the same."""

import numpy as np
import torch

#: The matrix is drawn in pages of this many rows, each from a generator of its own.
_PAGE_ROWS = 32


def noise_by_position(seed: int | None, start: int, rows: int, width: int, *stream: int) -> torch.Tensor:
    """Rows `start` onwards of an endless float32 matrix. `stream` tells apart the matrices of one seed."""
    pages = range(start // _PAGE_ROWS, (start + rows - 1) // _PAGE_ROWS + 1)
    drawn = []
    for page in pages:
        generator = np.random.default_rng([(seed or 0) % 2**64, *stream, page])
        drawn.append(generator.standard_normal((_PAGE_ROWS, width), dtype=np.float32))
    first = start % _PAGE_ROWS
    return torch.from_numpy(np.concatenate(drawn)[first : first + rows])
