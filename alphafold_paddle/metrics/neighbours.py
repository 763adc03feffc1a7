"""The close pairs among many atoms, without a matrix of all their distances."""

from collections.abc import Iterator

import numpy as np

from alphafold_paddle.arrays import Array

_CELLS = 2**21


def close_pairs(points: Array, radius: float) -> Iterator[tuple[Array, Array, Array]]:
    """Batches of (i, j, distance) for points [N, 3], with i < j and the distance below `radius`."""
    points = points.astype(float) - (points.mean(0) if len(points) else 0)
    squares, step = (points**2).sum(1), max(_CELLS // max(len(points), 1), 1)
    for start in range(0, len(points), step):
        rows = slice(start, start + step)
        squared = squares[rows, None] + squares[start:] - 2 * points[rows] @ points[start:].T
        i, j = np.nonzero(np.triu(squared < radius**2, 1))
        yield start + i, start + j, np.sqrt(squared[i, j].clip(min=0))
