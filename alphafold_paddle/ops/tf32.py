"""Products in TF32. Paddle's switch is global and geometry needs true fp32, so it is on only around each product."""

import paddle
from paddle import Tensor

from alphafold_paddle.ops.autograd import differentiable


def allow_tf32(allowed: bool) -> None:
    paddle.base.core.set_cublas_switch(allowed)


def _product(a: Tensor, b: Tensor, transpose_a: bool = False, transpose_b: bool = False) -> Tensor:
    allow_tf32(True)
    try:
        return paddle.matmul(a, b, transpose_a, transpose_b)
    finally:
        allow_tf32(False)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """[..., M, K] times a matrix, or times [..., K, N]."""

    def backward(grad: Tensor) -> list[Tensor]:
        rows = [x.reshape([-1, x.shape[-1]]) if b.ndim == 2 else x for x in (a, grad)]
        return [_product(grad, b, transpose_b=True), _product(rows[0], rows[1], transpose_a=True)]

    return differentiable(lambda: _product(a, b), backward, a, b)
