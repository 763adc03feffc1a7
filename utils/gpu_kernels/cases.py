"""The kernels at the model's sizes, forward and backward, as functions of a device and its buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from alphafold_paddle.ops.arguments import LAYER_NORM_EPSILON, Dropout
from alphafold_paddle.ops.gpu import (
    adam,
    attention,
    attention_backward,
    gate,
    layer_norm,
    outer_product,
    parameters,
    residual,
    triangle,
)
from alphafold_paddle.ops.gpu.device import Buffer, Device

ADAM_STEP = (0.7, 0.1, 0.001, 0.01, 1.1, 1e-6, 0.001)
DROPOUT = Dropout(None, site=7, rate=0.25, shared_axis=0)
_ALWAYS_FP32 = ("mask", "scale", "offset", "linear_bias", "weights", "gradient", "first", "second", "average")
_TYPES = dict.fromkeys(_ALWAYS_FP32, "float32") | {"key": "int64"}

Results = Sequence[Buffer | None]


@dataclass(frozen=True)
class Case:
    kind: str
    shapes: Mapping[str, tuple[int, ...]]  # of the inputs, in order; `grad` is the gradient of the result
    run: Callable[..., Results]  # (device, dtype, *inputs) to the result and the gradients

    @property
    def name(self) -> str:
        return f"{self.kind} {list(next(iter(self.shapes.values())))}"

    def dtypes(self, dtype: str) -> list[str]:
        return [_TYPES.get(name, dtype) for name in self.shapes]


def _attention(device: Device, dtype: str, *buffers: Buffer) -> Results:
    saved = attention.forward(device, inputs := attention.Inputs(*buffers[:-1]), dtype, dtype)
    return [saved.out, *attention_backward.backward(device, inputs, saved, dtype, buffers[-1])]


def _totals(device: Device, parts: Buffer | None, count: int) -> list[Buffer]:
    """Of the partial sums [P, count c] for `count` rows of parameters."""
    assert parts
    rows = [device.empty([parts.shape[1] // count], "float32") for _ in range(count)]
    destinations = [parameters.Destination(row, index * row.size, False) for index, row in enumerate(rows)]
    parameters.distribute(device, parts.reshaped(parts.shape[0], 1, parts.shape[1]), destinations)
    return rows


def _layer_norm(device: Device, dtype: str, x: Buffer, scale: Buffer, offset: Buffer, grad: Buffer) -> Results:
    out = layer_norm.forward(device, x, scale, offset, LAYER_NORM_EPSILON, dtype)
    d_x, parts = layer_norm.backward(device, x, scale, LAYER_NORM_EPSILON, grad)
    return [out, d_x, *_totals(device, parts, 2)]


def _by_channel(device: Device, dtype: str, x: Buffer, logits: Buffer, mask: Buffer, grad: Buffer) -> Results:
    out = gate.forward(device, inputs := gate.Inputs(x, None, logits, None, mask), dtype, turned=True)
    gate.backward(device, inputs, grad, d_x := device.like(x), d_logits := device.like(logits), turned=True)
    return [out, d_x, d_logits]


def _bilinear(kernels: ModuleType, device: Device, dtype: str, left: Buffer, right: Buffer, grad: Buffer) -> Results:
    return [kernels.forward(device, left, right, dtype, dtype), *kernels.backward(device, left, right, dtype, grad)]


def _residual(
    device: Device, dtype: str, x: Buffer, update: Buffer, bias: Buffer, key: Buffer, grad: Buffer
) -> Results:
    out = residual.forward(device, x, update, bias, keep := DROPOUT._replace(key=key), dtype)
    d_update, parts = residual.backward(device, grad, keep, dtype, with_bias=True)
    return [out, grad, d_update, *_totals(device, parts, 1)]


def _join(device: Device, dtype: str, first: Buffer, second: Buffer) -> Results:
    out = device.empty([first.shape[0], first.shape[1] + second.shape[1]], dtype)
    parameters.join(device, [first, second], out)
    return [out]


def _adam(device: Device, dtype: str, weights: Buffer, gradient: Buffer, *state: Buffer) -> Results:
    adam.update(device, weights, [gradient, *state, rounded := device.empty(weights.shape, dtype)], ADAM_STEP)
    return [weights, *state, rounded]


def _squares(device: Device, dtype: str, gradient: Buffer) -> Results:
    return [adam.partial_squares(device, gradient)]


def attention_case(batch: int, heads: int, length: int, width: int) -> Case:
    each = (batch, length, heads, width)
    shapes = {"q": each, "k": each, "v": each, "mask": (batch, length), "bias": (heads, length, length)}
    return Case("attention", shapes | {"gate": each, "grad": each}, _attention)


def cases(n_res: int = 256, n_seq: int = 128, weights: int = 93_237_248) -> list[Case]:
    pair, turned, channels, outer = (n_res, n_res, 128), (n_res, 128, n_res), (128,), (n_res, 32, n_seq)
    outer_shapes = {"left": outer, "right": outer, "grad": (n_res, n_res, 32 * 32)}
    return [
        attention_case(n_res, 4, n_res, 32),
        attention_case(n_seq, 8, n_res, 32),
        attention_case(n_seq, 8, n_res, 8),
        attention_case(n_seq // 2, 2, n_res - 3, 64),
        Case("layer_norm", {"x": pair, "scale": channels, "offset": channels, "grad": pair}, _layer_norm),
        Case("by_channel", {"x": pair, "logits": pair, "mask": pair[:2], "grad": turned}, _by_channel),
        Case("triangle", {"left": turned, "right": turned, "grad": turned}, partial(_bilinear, triangle)),
        Case("outer_product", outer_shapes, partial(_bilinear, outer_product)),
        Case("residual", {"x": pair, "update": pair, "linear_bias": channels, "key": (2,), "grad": pair}, _residual),
        Case("join", {"first": (256, 256), "second": (256, 32)}, _join),
        Case("adam", dict.fromkeys(("weights", "gradient", "first", "second", "average"), (weights,)), _adam),
        Case("squares", {"gradient": (weights,)}, _squares),
    ]
