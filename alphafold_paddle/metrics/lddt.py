"""The local distance difference test on C-alpha atoms."""

import numpy as np

from alphafold_paddle.arrays import Array

INCLUSION_RADIUS = 15.0
THRESHOLDS = (0.5, 1.0, 2.0, 4.0)


def lddt_ca(predicted: Array, true: Array, mask: Array) -> float:
    """The share of the true structure's short distances that a prediction keeps, from 0 to 1.

    predicted, true: [N_res, 3]. mask: [N_res], the resolved residues.
    """

    def distances(points: Array) -> Array:
        points = points[mask > 0].astype(np.float64)
        return np.linalg.norm(points[:, None] - points, axis=-1)

    reference = distances(true)
    scored = (reference < INCLUSION_RADIUS) & ~np.eye(len(reference), dtype=bool)
    if not scored.any():
        raise ValueError(f"no two resolved C-alpha atoms lie within {INCLUSION_RADIUS:g} A")
    error = np.abs(distances(predicted) - reference)[scored]
    return float(np.mean([error < threshold for threshold in THRESHOLDS]))
