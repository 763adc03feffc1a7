"""Making a pair of kernels one differentiable op."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import paddle
from paddle import Tensor

Backward = Callable[..., Sequence[Tensor | None]]
Results = TypeVar("Results", Tensor, tuple[Tensor, ...])


class _Fused(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, forward: Callable[[], Any], backward: Backward, *inputs: Tensor | None) -> Any:
        ctx.gradients, ctx.wanted = backward, [None if x is None else not x.stop_gradient for x in inputs]
        return forward()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # The closure holds the activations that the op saved; let go of them as the pass moves on.
        gradients, ctx.gradients = ctx.gradients, None
        pairs = zip(gradients(*grads), ctx.wanted, strict=True)
        return tuple(gradient if wanted else None for gradient, wanted in pairs if wanted is not None)


def differentiable(forward: Callable[[], Results], backward: Backward, *inputs: Tensor | None) -> Results:
    """Run `forward`; `backward(*grads)` gives a gradient for each of `inputs`, some of which may be absent."""
    return _Fused.apply(forward, backward, *inputs) if paddle.is_grad_enabled() else forward()
