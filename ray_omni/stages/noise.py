"""Gaussian noise that depends only on a seed and a position, so that a replay or a window gets the same."""

import numpy as np
import torch

_PAGE_ROWS = 32


def noise_by_position(seed: int | None, start: int, rows: int, width: int, *stream: int) -> torch.Tensor:
    """Rows `start` onwards of an endless float32 matrix. `stream` tells apart the matrices of one seed."""
    pages = range(start // _PAGE_ROWS, (start + rows - 1) // _PAGE_ROWS + 1)
    generators = (np.random.default_rng([(seed or 0) % 2**64, *stream, page]) for page in pages)
    drawn = np.concatenate([g.standard_normal((_PAGE_ROWS, width), dtype=np.float32) for g in generators])
    return torch.from_numpy(drawn[start % _PAGE_ROWS :][:rows])
