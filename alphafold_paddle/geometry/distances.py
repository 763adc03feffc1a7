"""Distances between all pairs of points, plain and after aligning on frames."""

import paddle
from paddle import Tensor

from alphafold_paddle.geometry.frames import Frames
from alphafold_paddle.geometry.tables import linspace, one_hot


def squared_distances(a: Tensor, b: Tensor) -> Tensor:
    """a [A, 3] and b [B, 3] to [A, B]."""
    # (a, 1) . (1, -b) is exactly a - b, and far faster than broadcasting on a CPU. Expanding the square
    # instead would cancel badly for the close pairs, which matter most.
    a, b = a.t(), b.t()
    rows, columns = paddle.stack([a, paddle.ones_like(a)], -1), paddle.stack([paddle.ones_like(b), -b], 1)
    return paddle.matmul(rows, columns).square().sum(0)


def distogram_one_hot(rows: Tensor, columns: Tensor, min_bin: float, max_bin: float, num_bins: int) -> Tensor:
    """[A, B, num_bins]: bin k is edge k < distance < edge k + 1. Below the first edge no bin is set."""
    edges = paddle.concat([linspace(min_bin, max_bin, num_bins).square(), paddle.full([1], 1e8)])
    squared = squared_distances(rows, columns)
    exceeded, reached = paddle.bucketize(squared, edges), paddle.bucketize(squared, edges, right=True)
    return one_hot(exceeded * (exceeded == reached).astype("int64") - 1, num_bins)  # nor is one on an edge


def squared_aligned_errors(frames: Frames, points: Tensor, true_frames: Frames, true_points: Tensor) -> Tensor:
    """[..., F, P]: how far each point [..., P, 3] is from the true one, both seen from each frame [..., F].

    The true frames [F] and points [P, 3] should lie near the origin, where fp32 is precise.
    """

    def to_local(frames: Frames) -> Tensor:
        """[..., F, 3, 4], to act on (x, y, z, 1)."""
        shift = -paddle.matmul(frames.translation.unsqueeze(-2), frames.rotation)
        return paddle.matrix_transpose(paddle.concat([frames.rotation, shift], -2))

    predicted = to_local(frames)
    maps = paddle.concat([predicted, -to_local(true_frames).expand_as(predicted)], -1)
    ones = paddle.ones([*points.shape[:-1], 1])
    both = paddle.concat([points, ones, true_points.expand_as(points), ones], -1)
    errors = paddle.matmul(maps.flatten(-3, -2), both, transpose_y=True)
    return errors.square().reshape([*maps.shape[:-1], -1]).sum(-2)
