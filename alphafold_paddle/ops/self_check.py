"""Comparing a back end with the plain ops, values and gradients."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from alphafold_paddle.arrays import Array
from alphafold_paddle.ops.cpu.build import KernelError
from alphafold_paddle.ops.plain import Ops

_CONSTANTS = {"mask", "factor", "keep"}
_PARAMETERS = {"weights", "bias", "scale", "offset"}


def tolerance(ops: Ops) -> float:
    """The relative L2 error allowed. In bf16 the two back ends round at different places."""
    return 2e-2 if ops.precision.bf16_products else 2e-5


def run_op(ops: Ops, name: str, arguments: dict[str, Any]) -> dict[str, Array]:
    """An op's result and the gradient of each differentiable argument, for arguments given as arrays."""
    tensors = {}
    for key, value in arguments.items():
        if isinstance(value, np.ndarray):
            dtype = paddle.float32 if key in _CONSTANTS | _PARAMETERS else ops.precision.activations
            tensors[key] = paddle.to_tensor(value, "float32").astype(dtype)
            tensors[key].stop_gradient = key in _CONSTANTS
    with paddle.enable_grad():
        result = getattr(ops, name)(**(arguments | tensors))
        cotangent = np.random.default_rng(0).standard_normal(result.shape)
        result.backward(paddle.to_tensor(cotangent, "float32").astype(result.dtype))
    found: dict[str, Any] = {f"d {key}": tensor.grad for key, tensor in tensors.items() if not tensor.stop_gradient}
    return {key: np.array(x.astype("float32")) for key, x in (found | {"result": result}).items()}


def errors_against_plain(ops: Ops, name: str, arguments: dict[str, Any]) -> dict[str, float]:
    actual, expected = run_op(ops, name, arguments), run_op(Ops(ops.precision), name, arguments)
    return {
        key: float(np.linalg.norm(actual[key] - value) / max(float(np.linalg.norm(value)), 1e-6))
        for key, value in expected.items()
    }


def _cases() -> Iterator[tuple[str, dict[str, Any]]]:
    """Sizes that fit no vector width, and a row with every key masked."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> Array:
        return rng.standard_normal(shape)

    mask = (rng.random((3, 19)) < 0.7) * np.array([[1], [0], [1]])
    x, y = normal(3, 19, 21), normal(3, 19, 21)
    yield "linear", {"x": x, "weights": normal(21, 37), "bias": normal(37), "rectify": True}
    yield "matmul", {"a": x, "b": normal(3, 21, 7)}
    yield "layer_norm", {"x": x, "scale": normal(21), "offset": normal(21)}
    heads = {key: normal(3, 19, 2, 11) for key in ("q", "k", "v", "gate")}
    yield "attention", {**heads, "mask": mask, "bias": normal(2, 19, 19)}
    yield "gate", {"x": x, "logits": y, "factor": mask}
    yield "add", {"x": x, "update": y, "keep": normal(1, 19, 21)}
    yield "swap", {"x": x, "axis": 1}


def check_against_plain(ops: Ops) -> None:
    for name, arguments in _cases():
        for quantity, error in errors_against_plain(ops, name, arguments).items():
            if not error <= tolerance(ops):
                raise KernelError(f"the fused {name} failed its self-check: {quantity} is off by {error:.1e}")
