"""The fused ops: each pairs a forward kernel with its backward kernels. `ops.plain` says what they compute."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import paddle
from paddle import Tensor

from alphafold_paddle.ops.cpu import kernels
from alphafold_paddle.ops.plain import Ops

Backward = Callable[..., Sequence[Tensor | None]]


class _Fused(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, forward: Callable[[], Tensor], backward: Backward, *inputs: Tensor | None) -> Tensor:
        ctx.gradients, ctx.wanted = backward, [None if x is None else not x.stop_gradient for x in inputs]
        return forward()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        # The closure holds the activations that the op saved; let go of them as the pass moves on.
        gradients, ctx.gradients = ctx.gradients, None
        pairs = zip(gradients(grad), ctx.wanted, strict=True)
        return tuple(gradient if wanted else None for gradient, wanted in pairs if wanted is not None)


def _apply(forward: Callable[[], Tensor], backward: Backward, *inputs: Tensor | None) -> Tensor:
    """Run `forward`; `backward(grad)` gives a gradient for each of `inputs`, some of which may be absent."""
    return _Fused.apply(forward, backward, *inputs) if paddle.is_grad_enabled() else forward()


def _check(holds: bool, op: str, *tensors: Tensor | None) -> None:
    """The kernels trust their sizes, so a mismatch must stop here."""
    if not holds:
        raise ValueError(f"{op}: the shapes {[x.shape for x in tensors if x is not None]} do not fit")


def _fits(x: Tensor | None, shape: Sequence[int]) -> bool:
    return x is None or list(x.shape) == list(shape)


@dataclass(frozen=True)
class CpuOps(Ops):
    name: ClassVar[str] = "fused"

    def linear(self, x: Tensor, weights: Tensor, bias: Tensor | None = None, rectify: bool = False) -> Tensor:
        _check(x.shape[-1] == weights.shape[0] and _fits(bias, weights.shape[1:]), "linear", x, weights, bias)
        return self._gemm(x, weights, bias, rectify, batch=1)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        _check(_fits(a, [b.shape[0], a.shape[1], b.shape[1]]), "matmul", a, b)
        return self._gemm(a, b, None, False, batch=a.shape[0])

    def _gemm(self, a: Tensor, b: Tensor, bias: Tensor | None, rectify: bool, batch: int) -> Tensor:
        m, (k, n), bf16 = math.prod(a.shape[:-1]) // batch, b.shape[-2:], self.precision.bf16_products

        def forward() -> Tensor:
            shape, dtype = [*a.shape[:-1], n], self.precision.activations
            return kernels.gemm(a, b, (batch, m, k, n), shape, dtype, bf16, rectify_a=rectify, bias=bias)

        def backward(grad: Tensor) -> list[Tensor | None]:
            d_a = None
            if not a.stop_gradient:
                b_t, where = kernels.swap(b, b.ndim - 2), a if rectify else None
                d_a = kernels.gemm(grad, b_t, (batch, m, n, k), a.shape, a.dtype, bf16, where_positive=where)
            sizes = (batch, k, m, n)
            d_b = kernels.gemm(a, grad, sizes, b.shape, b.dtype, bf16, transpose_a=True, rectify_a=rectify)
            return [d_a, d_b, None if bias is None else kernels.column_sums(grad)]

        return _apply(forward, backward, a, b, bias)

    def layer_norm(self, x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        _check(_fits(scale, x.shape[-1:]) and _fits(offset, x.shape[-1:]), "layer_norm", x, scale, offset)
        return _apply(
            lambda: kernels.layer_norm(x, scale, offset, self.precision.activations),
            lambda grad: kernels.layer_norm_backward(x, scale, grad),
            *(x, scale, offset),
        )

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        (b, n_q, h, c), n_k, c_v = q.shape, v.shape[1], v.shape[3]
        rest, bf16 = [mask, bias, gate], self.precision.bf16_products
        shapes = [[b, n_k, h, c], [b, n_k, h, c_v], [b, n_k], [h, n_q, n_k], [b, n_q, h, c_v]]
        _check(all(map(_fits, [k, v, *rest], shapes)), "attention", q, k, v, *rest)
        return _apply(
            lambda: kernels.attention(q, k, v, rest, self.precision.activations, bf16),
            lambda grad: kernels.attention_backward(q, k, v, rest, grad, bf16),
            *(q, k, v, bias, gate),
        )

    def gate(self, x: Tensor, logits: Tensor | None = None, factor: Tensor | None = None) -> Tensor:
        _check(_fits(logits, x.shape) and _fits(factor, x.shape[:-1]), "gate", x, logits, factor)
        return _apply(
            lambda: kernels.gate(x, logits, factor, self.precision.activations),
            lambda grad: kernels.gate_backward(x, logits, factor, grad),
            *(x, logits),
        )

    def add(self, x: Tensor, update: Tensor, keep: Tensor | None = None) -> Tensor:
        a, b, c = x.shape
        spreads = any(_fits(keep, [rows, columns, c]) for rows in (a, 1) for columns in (b, 1))
        _check(_fits(update, x.shape) and spreads, "add", x, update, keep)
        x_dtype, update_dtype = x.dtype, update.dtype  # so that the backward pass holds on to neither

        def backward(grad: Tensor) -> list[Tensor]:
            # Always a tensor of its own: Paddle may add into a gradient in place.
            return [grad.astype(x_dtype), kernels.residual(None, grad, keep, update_dtype)]

        return _apply(lambda: kernels.residual(x, update, keep, self.precision.activations), backward, x, update)

    def swap(self, x: Tensor, axis: int = 0) -> Tensor:
        return _apply(lambda: kernels.swap(x, axis), lambda grad: [kernels.swap(grad, axis)], x)
