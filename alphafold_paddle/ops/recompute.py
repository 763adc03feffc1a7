"""Trading time for memory: keep only a function's inputs, and run it again in the backward pass."""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

Function = Callable[..., tuple[Tensor, ...]]


def view_of(x: Tensor) -> Tensor:
    """A new tensor on the same memory, for use inside a PyLayer.

    Paddle takes an input that is handed through, even detached, for one that was changed in place; and a layer
    that keeps its own result is never freed. `Tensor.reshape` would return x itself.
    """
    return paddle._C_ops.reshape(x, x.shape)


class _Recompute(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.function, ctx.frozen = function, [x.stop_gradient for x in inputs]
        ctx.save_for_backward(*inputs)
        return tuple(map(view_of, function(*inputs)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        inputs = [x.detach() for x in ctx.saved_tensor()]
        for x, frozen in zip(inputs, ctx.frozen, strict=True):
            x.stop_gradient = frozen
        with paddle.enable_grad():
            paddle.autograd.backward(list(ctx.function(*inputs)), list(grads))
        return tuple(None if x.stop_gradient else paddle.zeros_like(x) if x.grad is None else x.grad for x in inputs)


def recompute(function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
    """`function(*inputs)`. It must repeat itself exactly, and close over no activation that needs a gradient."""
    # With no input that needs a gradient, Paddle would never come back for the function's parameters.
    if not paddle.is_grad_enabled() or all(x.stop_gradient for x in inputs):
        return function(*inputs)
    return tuple(_Recompute.apply(function, *inputs))
