"""Comparing a back end with the plain ops, values and gradients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from alphafold_paddle.arrays import Array
from alphafold_paddle.errors import KernelError
from alphafold_paddle.ops.plain import AdamStep, Ops

_CONSTANTS = {"mask", "factor", "keep"}
_PARAMETERS = {"weights", "bias", "biases", "scale", "offset"}
_ON_FLAT_BUFFERS = {"l2_norm", "adam_update"}


def tolerance(ops: Ops) -> float:
    """The relative L2 error allowed. With fewer bits, the two back ends round at different places."""
    return {"fp32": 2e-5, "tf32": 4e-3, "fp16": 4e-3, "bf16": 2e-2}[ops.precision.value[:4]]


def run_op(ops: Ops, name: str, arguments: dict[str, Any]) -> dict[str, Array]:
    """An op's results and the gradient of each differentiable argument, for arguments given as arrays."""
    tensors: dict[str, Any] = {}
    in_place = name in _ON_FLAT_BUFFERS

    def convert(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [convert(key, item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        dtype = paddle.float32 if in_place or key in _CONSTANTS | _PARAMETERS else ops.precision.activations
        tensor = tensors[f"{key} ({len(tensors)})"] = paddle.to_tensor(value, "float32").astype(dtype)
        tensor.stop_gradient = in_place or key in _CONSTANTS
        return tensor

    with paddle.enable_grad():
        results = getattr(ops, name)(**{key: convert(key, value) for key, value in arguments.items()})
        results = () if results is None else (results,) if isinstance(results, paddle.Tensor) else results
        if not in_place:
            rng = np.random.default_rng(0)
            cotangents = [paddle.to_tensor(rng.standard_normal(x.shape), "float32").astype(x.dtype) for x in results]
            paddle.autograd.backward([x.clone() for x in results], cotangents)
    found = tensors if in_place else {f"d {key}": x.grad for key, x in tensors.items() if not x.stop_gradient}
    found |= {f"result {index}": result for index, result in enumerate(results)}
    return {key: np.array(x.astype("float32")) for key, x in found.items()}


def errors_against_plain(ops: Ops, name: str, arguments: dict[str, Any]) -> dict[str, float]:
    actual, expected = run_op(ops, name, arguments), run_op(Ops(ops.precision), name, arguments)
    return {
        key: float(np.linalg.norm(actual[key] - value) / max(float(np.linalg.norm(value)), 1e-6))
        for key, value in expected.items()
    }


def _cases(on_gpu: bool) -> Iterator[tuple[str, dict[str, Any]]]:
    """Sizes that fit no vector width, and a row with every key masked."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape)

    mask = (rng.random((3, 19)) < 0.7) * np.array([[1], [0], [1]])
    x, y = normal(3, 19, 21), normal(3, 19, 21)
    yield "linear", {"x": x, "weights": normal(21, 37), "bias": normal(37), "rectify": True}
    yield "matmul", {"a": x, "b": normal(3, 21, 7)}
    yield "layer_norm", {"x": x, "scale": normal(21), "offset": normal(21)}
    layers = {"weights": [normal(21, 2, 11), normal(21, 70)], "biases": [None, normal(70)]}
    yield "project", {"x": x, "scale": normal(21), "offset": normal(21), **layers}
    yield "by_channel", {"x": x, "logits": y, "factor": mask}
    yield "triangle_product", {"left": x, "right": normal(5, 19, 21)}
    for c in (5, 32):
        layer = {"weights": normal(c, c, 7), "bias": normal(7), "factor": normal(3, 9)}
        yield "outer_product", {"left": normal(3, c, 11), "right": normal(9, c, 11), **layer}
    heads = {key: normal(3, 19, 2, 11) for key in ("q", "k", "v", "gate")}
    yield "attention", {**heads, "mask": mask, "bias": normal(2, 19, 19)}
    if on_gpu:  # Triton compiles other code for sizes that 16 divides, as a real run's are
        heads = {key: normal(2, 128, 2, 32) for key in ("q", "k", "v", "gate")}
        yield "attention", {**heads, "mask": 1.0 * (rng.random((2, 128)) < 0.7), "bias": normal(2, 128, 128)}
        yield "triangle_product", {"left": normal(144, 2, 64), "right": normal(144, 2, 64)}
    yield "gate", {"x": x, "logits": y, "factor": mask}
    yield "add", {"x": x, "update": y, "keep": normal(1, 19, 21)}
    yield "fork", {"x": x}
    yield "swap", {"x": x, "axis": 1}
    yield "l2_norm", {"x": normal(1100)}
    buffers = {key: normal(70) for key in ("weights", "gradient", "first", "average")}
    yield "adam_update", {**buffers, "second": normal(70) ** 2, "step": AdamStep(0.7, 0.1, 0.2, 0.3, 1.1, 0.01, 0.4)}


def check_against_plain(ops: Ops) -> None:
    for name, arguments in _cases(ops.name == "Triton"):
        for quantity, error in errors_against_plain(ops, name, arguments).items():
            if not error <= tolerance(ops):
                raise KernelError(f"the fused {name} failed its self-check: {quantity} is off by {error:.1e}")
