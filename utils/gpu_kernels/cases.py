"""The kernels at the model's sizes, forward and backward, as functions of a device and its buffers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from alphafold_paddle.ops.gpu import adam, attention, attention_backward, gate, layer_norm, residual, triangle
from alphafold_paddle.ops.gpu.device import Buffer, Device

EPSILON = 1e-5
ADAM_STEP = (0.7, 0.1, 0.001, 0.01, 1.1, 1e-6, 0.001)
ALWAYS_FP32 = {"mask", "keep", "scale", "offset", "linear_bias", "weights", "gradient", "first", "second", "average"}

Results = Sequence[Buffer | None]


@dataclass(frozen=True)
class Case:
    kind: str
    shapes: dict[str, tuple[int, ...]]  # of the inputs, in order; `grad` is the gradient of the result
    run: Callable[..., Results]  # (device, dtype, *inputs) to the result and the gradients

    @property
    def name(self) -> str:
        return f"{self.kind} {list(next(iter(self.shapes.values())))}"

    def dtypes(self, dtype: str) -> list[str]:
        return ["float32" if name in ALWAYS_FP32 else dtype for name in self.shapes]


def _attention(device: Device, dtype: str, *buffers: Buffer) -> Results:
    saved = attention.forward(device, inputs := attention.Inputs(*buffers[:-1]), dtype, dtype)
    return [saved.out, *attention_backward.backward(device, inputs, saved, dtype, buffers[-1])]


def _layer_norm(device: Device, dtype: str, x: Buffer, scale: Buffer, offset: Buffer, grad: Buffer) -> Results:
    out = layer_norm.forward(device, x, scale, offset, EPSILON, dtype)
    return [out, *layer_norm.backward(device, x, scale, EPSILON, grad)]


def _by_channel(device: Device, dtype: str, x: Buffer, logits: Buffer, mask: Buffer, grad: Buffer) -> Results:
    return [gate.forward(device, x, logits, mask, True, dtype), *gate.backward(device, x, logits, mask, True, grad)]


def _triangle(device: Device, dtype: str, left: Buffer, right: Buffer, grad: Buffer) -> Results:
    return [triangle.forward(device, left, right, dtype, dtype), *triangle.backward(device, left, right, dtype, grad)]


def _residual(
    device: Device, dtype: str, x: Buffer, update: Buffer, bias: Buffer, keep: Buffer, grad: Buffer
) -> Results:
    out = residual.forward(device, x, update, bias, keep, dtype)
    return [out, grad, *residual.backward(device, grad, keep, dtype, with_bias=True)]


def _adam(device: Device, dtype: str, weights: Buffer, gradient: Buffer, *state: Buffer) -> Results:
    adam.update(device, weights, [gradient, *state, rounded := device.empty(weights.shape, dtype)], ADAM_STEP)
    return [weights, *state, rounded]


def _squares(device: Device, dtype: str, gradient: Buffer) -> Results:
    return [adam.partial_squares(device, gradient)]


def attention_case(batch: int, heads: int, length: int, width: int) -> Case:
    each = (batch, length, heads, width)
    shapes = {"q": each, "k": each, "v": each, "mask": (batch, length), "bias": (heads, length, length)}
    return Case("attention", shapes | {"gate": each, "grad": each}, _attention)


def cases(n_res: int = 256, n_seq: int = 128, parameters: int = 93_237_248) -> list[Case]:
    pair, turned, channels = (n_res, n_res, 128), (n_res, 128, n_res), (128,)
    dropout = {"linear_bias": channels, "keep": (1, n_res, 128)}
    return [
        attention_case(n_res, 4, n_res, 32),
        attention_case(n_seq, 8, n_res, 32),
        attention_case(n_seq, 8, n_res, 8),
        attention_case(n_seq // 2, 2, n_res - 3, 64),
        Case("layer_norm", {"x": pair, "scale": channels, "offset": channels, "grad": pair}, _layer_norm),
        Case("by_channel", {"x": pair, "logits": pair, "mask": pair[:2], "grad": turned}, _by_channel),
        Case("triangle", {"left": turned, "right": turned, "grad": turned}, _triangle),
        Case("residual", {"x": pair, "update": pair, **dropout, "grad": pair}, _residual),
        Case("adam", dict.fromkeys(("weights", "gradient", "first", "second", "average"), (parameters,)), _adam),
        Case("squares", {"gradient": (parameters,)}, _squares),
    ]
