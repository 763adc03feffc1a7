"""Small pieces that the losses share."""

import paddle
from paddle import Tensor


def masked_mean(values: Tensor, mask: Tensor, epsilon: float) -> Tensor:
    """The mean of the values where the mask is 1; 0 if there is none."""
    return (values * mask).sum() / (mask.expand_as(values).sum() + epsilon)


def cross_entropy(logits: Tensor, classes: Tensor) -> Tensor:
    """logits [..., classes] and integers [...] to [...]."""
    # Not Paddle's own, which on a CPU stops at 64. Padding may hold any integer.
    index = classes.clip(0, logits.shape[-1] - 1).unsqueeze(-1)
    picked = paddle.take_along_axis(logits, index, -1, broadcast=False).squeeze(-1)
    return paddle.logsumexp(logits, -1) - picked


def bin_of(squared_distances: Tensor, edges: Tensor) -> Tensor:
    """The number of `edges` that each distance strictly exceeds."""
    return paddle.bucketize(squared_distances, edges.square())


def pair_mask(mask: Tensor) -> Tensor:
    return mask.unsqueeze(1) * mask
