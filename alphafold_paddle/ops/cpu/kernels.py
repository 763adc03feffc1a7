"""The C++ kernels as functions of tensors. Each allocates its results; none knows of autograd."""

import ctypes
import math

import paddle
from paddle import Tensor

from alphafold_paddle.ops.cpu.build import load_library
from alphafold_paddle.ops.plain import LAYER_NORM_EPSILON
from alphafold_paddle.runtime import num_threads

_IS_BF16 = {paddle.float32: False, paddle.bfloat16: True}


class _Buffer(ctypes.Structure):
    """The twin of `Buffer` in `csrc/buffer.h`."""

    _fields_ = (("data", ctypes.c_void_p), ("is_bf16", ctypes.c_int64))


def _call(kernel: str, tensors: list[Tensor | None], *sizes: int | float) -> None:
    """Every kernel takes its tensors, then its sizes and switches, then the number of threads."""
    dense = [None if x is None else x.contiguous() for x in tensors]  # alive until the call returns
    buffers = [_Buffer() if x is None else _Buffer(x.data_ptr(), _IS_BF16[x.dtype]) for x in dense]
    numbers = [ctypes.c_float(n) if isinstance(n, float) else ctypes.c_int64(n) for n in sizes]
    getattr(load_library(), kernel)(*buffers, *numbers, ctypes.c_int64(num_threads()))


def _empty(shape: list[int], dtype: paddle.dtype) -> Tensor:
    return paddle._C_ops.empty(shape, dtype, paddle.CPUPlace())


def _like(x: Tensor) -> Tensor:
    return _empty(x.shape, x.dtype)


def _rows_and_width(x: Tensor) -> tuple[int, int]:
    return math.prod(x.shape[:-1]), x.shape[-1]


def gemm(
    a: Tensor,
    b: Tensor,
    sizes: tuple[int, int, int, int],
    shape: list[int],
    dtype: paddle.dtype,
    bf16: bool,
    *,
    transpose_a: bool = False,
    rectify_a: bool = False,
    bias: Tensor | None = None,
    where_positive: Tensor | None = None,
) -> Tensor:
    """A batch of products with `sizes` (batch, M, K, N), as a tensor of `shape`; see `csrc/gemm.cc`."""
    out = _empty(shape, dtype)
    _call("gemm", [a, b, bias, where_positive, out], *sizes, transpose_a, rectify_a, bf16)
    return out


def column_sums(x: Tensor) -> Tensor:
    out = _empty(x.shape[-1:], paddle.float32)
    _call("column_sums", [x, out], *_rows_and_width(x))
    return out


def swap(x: Tensor, axis: int) -> Tensor:
    before, (first, second, *after) = x.shape[:axis], x.shape[axis:]
    out = _empty([*before, second, first, *after], x.dtype)
    _call("swap_axes", [x, out], math.prod(before), first, second, math.prod(after))
    return out


def layer_norm(x: Tensor, scale: Tensor, offset: Tensor, dtype: paddle.dtype) -> Tensor:
    out = _empty(x.shape, dtype)
    _call("layer_norm_forward", [x, scale, offset, out], *_rows_and_width(x), LAYER_NORM_EPSILON)
    return out


def layer_norm_backward(x: Tensor, scale: Tensor, grad: Tensor) -> list[Tensor]:
    """The gradients of x, scale and offset."""
    grads = [_like(x), _like(scale), _like(scale)]
    _call("layer_norm_backward", [x, scale, grad, *grads], *_rows_and_width(x), LAYER_NORM_EPSILON)
    return grads


def _attention_sizes(q: Tensor, v: Tensor) -> list[int]:
    return [*q.shape, v.shape[1], v.shape[3]]


def attention(q: Tensor, k: Tensor, v: Tensor, rest: list[Tensor | None], dtype: paddle.dtype, bf16: bool) -> Tensor:
    """`rest` is the mask, the bias and the gate."""
    out = _empty([*q.shape[:3], v.shape[3]], dtype)
    _call("attention_forward", [q, k, v, *rest, out], *_attention_sizes(q, v), bf16)
    return out


def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, rest: list[Tensor | None], grad: Tensor, bf16: bool
) -> list[Tensor | None]:
    """The gradients of q, k, v, bias and gate."""
    grads = [None if x is None else _like(x) for x in (q, k, v, *rest[1:])]
    _call("attention_backward", [q, k, v, *rest, grad, *grads], *_attention_sizes(q, v), bf16)
    return grads


def gate(x: Tensor, logits: Tensor | None, factor: Tensor | None, dtype: paddle.dtype) -> Tensor:
    out = _empty(x.shape, dtype)
    _call("gate_forward", [x, logits, factor, out], *_rows_and_width(x))
    return out


def gate_backward(x: Tensor, logits: Tensor | None, factor: Tensor | None, grad: Tensor) -> list[Tensor | None]:
    """The gradients of x and logits."""
    grads = [_like(x), None if logits is None else _like(logits)]
    _call("gate_backward", [x, logits, factor, grad, *grads], *_rows_and_width(x))
    return grads


def residual(x: Tensor | None, update: Tensor, keep: Tensor | None, dtype: paddle.dtype) -> Tensor:
    """x + update * keep; an absent `x` is 0, and an absent `keep` is 1."""
    out = _empty(update.shape, dtype)
    _call("residual", [x, update, keep, out], *update.shape, *(update if keep is None else keep).shape[:2])
    return out
