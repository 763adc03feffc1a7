"""The Triton kernels as Paddle ops. Products with weights stay Paddle's, and so cuBLAS's."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, overload

import paddle
import paddle.nn.functional as F
import triton
from paddle import Tensor

from alphafold_paddle.ops import shapes
from alphafold_paddle.ops.autograd import differentiable, view_of
from alphafold_paddle.ops.gpu import adam, attention, attention_backward, gate, layer_norm, residual, triangle
from alphafold_paddle.ops.gpu.device import Buffer, Device
from alphafold_paddle.ops.plain import LAYER_NORM_EPSILON, AdamStep, Ops, computable
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.ops.rounded import RoundedCopy

_NAMES = {paddle.float32: "float32", paddle.bfloat16: "bfloat16", paddle.float16: "float16"}


class _Paddle(Device):
    def empty(self, shape: Sequence[int], dtype: str) -> Buffer:
        return _buffer(paddle.empty(list(shape), getattr(paddle, dtype)))


_DEVICE = _Paddle()


@functools.cache
def use_paddles_stream() -> None:
    """Left alone, Triton would launch on the default stream, or PyTorch's, and so race with Paddle's kernels."""
    driver, card = triton.runtime.driver.active, int(paddle.get_device().partition(":")[2])
    core: Any = paddle.base.core  # its stubs are the CPU build's
    driver.set_current_device(card)
    driver.get_current_device = lambda: card
    driver.get_current_stream = lambda _=None: core._get_current_stream(card).cuda_stream


@overload
def _buffer(x: Tensor) -> Buffer: ...
@overload
def _buffer(x: Tensor | None) -> Buffer | None: ...
def _buffer(x: Tensor | None) -> Buffer | None:
    if x is None:
        return None
    dense = x if x.is_contiguous() else x.detach().contiguous()
    return Buffer(dense.data_ptr(), tuple(dense.shape), _NAMES[dense.dtype], dense)


def _tensors(buffers: Iterable[Buffer | None]) -> list[Tensor | None]:
    return [None if x is None else x.owner for x in buffers]


@dataclass(frozen=True, eq=False)
class GpuOps(Ops):
    name: ClassVar[str] = "Triton"
    rounded: RoundedCopy | None = None
    withheld: Tensor | None = None  # a bias that `linear` leaves for `residual` to add

    @property
    def _dtype(self) -> str:
        return _NAMES[self.precision.activations]

    @property
    def _arithmetic(self) -> str:
        return "tf32" if self.precision is Precision.TF32 else _NAMES[self.precision.operands]

    def for_weights(self, weights: Tensor) -> Ops:
        is_half = self.precision.half_products
        return replace(self, rounded=RoundedCopy(weights, self.precision.operands)) if is_half else self

    def weights_changed(self) -> None:
        if self.rounded:
            self.rounded.refresh()

    def linear(self, x: Tensor, weights: Tensor, bias: Tensor | None = None, rectify: bool = False) -> Tensor:
        shapes.linear(x, weights, bias)
        if self.rounded and self.precision.half_products:
            weights = self.rounded.standing_for(weights)
        y = self._product(F.relu(computable(x)) if rectify else x, weights)
        return self._result(y) if bias is None or bias is self.withheld else self._add(None, y, bias, None)

    def layer_norm(self, x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
        shapes.layer_norm(x, scale, offset)
        operands = _DEVICE, _buffer(x), _buffer(scale)
        return differentiable(
            lambda: layer_norm.forward(*operands, _buffer(offset), LAYER_NORM_EPSILON, self._dtype).owner,
            lambda grad: _tensors(layer_norm.backward(*operands, LAYER_NORM_EPSILON, _buffer(grad))),
            *(x, scale, offset),
        )

    def attention(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, bias: Tensor | None = None, gate: Tensor | None = None
    ) -> Tensor:
        shapes.attention(q, k, v, mask, bias, gate)
        inputs = attention.Inputs(_buffer(q), _buffer(k), _buffer(v), _buffer(mask), _buffer(bias), _buffer(gate))
        saved = attention.forward(_DEVICE, inputs, self._arithmetic, self._dtype)
        return differentiable(
            lambda: view_of(saved.out.owner),
            lambda grad: _tensors(attention_backward.backward(_DEVICE, inputs, saved, self._arithmetic, _buffer(grad))),
            *(q, k, v, bias, gate),
        )

    def by_channel(self, x: Tensor, logits: Tensor | None, factor: Tensor) -> Tensor:
        shapes.by_channel(x, logits, factor)
        return self._gate(x, logits, factor, turned=True)

    def gate(self, x: Tensor, logits: Tensor | None = None, factor: Tensor | None = None) -> Tensor:
        shapes.gate(x, logits, factor)
        if logits is not None and x.shape != logits.shape:
            x = computable(x).expand(logits.shape)
        return self._gate(x, logits, factor, turned=False)

    def _gate(self, x: Tensor, logits: Tensor | None, factor: Tensor | None, turned: bool) -> Tensor:
        operands = _DEVICE, _buffer(x), _buffer(logits), _buffer(factor), turned
        return differentiable(
            lambda: gate.forward(*operands, self._dtype).owner,
            lambda grad: _tensors(gate.backward(*operands, _buffer(grad))),
            *(x, logits),
        )

    def triangle_product(self, left: Tensor, right: Tensor) -> Tensor:
        shapes.triangle_product(left, right)
        operands = _DEVICE, _buffer(left), _buffer(right), self._arithmetic
        product = differentiable(
            lambda: triangle.forward(*operands, _NAMES[self.precision.long_sums]).owner,
            lambda grad: _tensors(triangle.backward(*operands, _buffer(grad))),
            *(left, right),
        )
        return self.swap(product, 1)

    def add(self, x: Tensor, update: Tensor, keep: Tensor | None = None) -> Tensor:
        shapes.add(x, update, keep)
        return self._add(x, update, None, keep)

    def residual(
        self, x: Tensor, sublayer: Callable[[Tensor, Ops], Tensor], keep: Tensor | None, bias: Tensor | None
    ) -> Tensor:
        shapes.add(x, update := sublayer(x, replace(self, withheld=bias)), keep)
        return self._add(x, update, bias, keep)

    def _add(self, x: Tensor | None, update: Tensor, bias: Tensor | None, keep: Tensor | None) -> Tensor:
        x_dtype, update_dtype = None if x is None else x.dtype, update.dtype  # so that neither is held

        def backward(grad: Tensor) -> list[Tensor | None]:
            # Paddle sums gradients in place, so x and the update may not be given the same one.
            dtype = None if x_dtype is None and grad.dtype == update_dtype else _NAMES[update_dtype]
            d_update, d_bias = _tensors(
                residual.backward(_DEVICE, _buffer(grad), _buffer(keep), dtype, bias is not None)
            )
            return [None if x_dtype is None else grad.astype(x_dtype), grad if d_update is None else d_update, d_bias]

        operands = _buffer(x), _buffer(update), _buffer(bias), _buffer(keep)
        return differentiable(
            lambda: residual.forward(_DEVICE, *operands, self._dtype).owner, backward, x, update, bias
        )

    def l2_norm(self, x: Tensor) -> Tensor:
        return adam.partial_squares(_DEVICE, _buffer(x)).owner.astype("float64").sum().sqrt().astype("float32")

    def adam_update(
        self, weights: Tensor, gradient: Tensor, first: Tensor, second: Tensor, average: Tensor | None, step: AdamStep
    ) -> None:
        shapes.adam_update(weights, gradient, first, second, average)
        others = gradient, first, second, average, self.rounded.view(weights) if self.rounded else None
        adam.update(_DEVICE, _buffer(weights), [*map(_buffer, others)], step)
