"""The kernels and the collectives, each by itself."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import paddle

from alphafold_paddle.arrays import Array
from alphafold_paddle.checking.findings import Finding
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.ops.select import policies
from alphafold_paddle.ops.self_check import cases, relative_errors, run_op, tolerance, ways_of_running
from ppfleetx_ext.transport import Group

_ELEMENTS = 2**16  # that a rank sends to each other rank


@contextmanager
def on_cpu(precision: Precision) -> Iterator[Ops]:
    """Within the block, tensors are made on the CPU. Gives the plain ops that stand for a precision there."""
    device = paddle.get_device()
    paddle.set_device("cpu")
    try:
        yield Ops(Precision.FP32 if precision is Precision.TF32 else precision)
    finally:
        paddle.set_device(device)


def check_kernels(ops: Ops) -> Iterator[Finding]:
    """One finding for each op in each precision that a model uses: its values and gradients against the CPU's."""
    by_op: dict[str, list[dict[str, Any]]] = {}
    for name, arguments in cases(on_gpu=ops.name == "Triton"):
        by_op.setdefault(name, []).append(arguments)
    for policy, (name, own) in itertools.product(policies(ops), by_op.items()):
        title = f"{name}, {policy.precision.value}"
        try:
            yield Finding.of(title, dict(_errors(policy, name, own)), tolerance(policy))
        except Exception as error:  # whatever it is, the other ops are still worth a look
            yield Finding.raised(title, error)


def _errors(ops: Ops, name: str, own: list[dict[str, Any]]) -> Iterator[tuple[str, float]]:
    runs = itertools.product(own, ways_of_running(ops, name))
    for index, (arguments, as_in_training) in enumerate(runs):
        with on_cpu(ops.precision) as plain:
            expected = run_op(plain, name, arguments, as_in_training)
        for key, error in relative_errors(run_op(ops, name, arguments, as_in_training), expected).items():
            yield f"{key} in case {index}", error


def check_collectives(name: str, group: Group, precision: Precision) -> Finding:
    """On whole numbers that 16 bits hold, so that every result is exact. As in training, sums are in fp32."""
    size, rank = group.size, group.rank

    def sent_by(source: int, rows: int | slice = slice(None)) -> Array:
        """[size, elements]: row r is meant for rank r."""
        targets = np.arange(size)[rows, None]
        return ((np.arange(_ELEMENTS // size) * (source + 1) + 7 * targets + 3 * source) % 251).astype(np.float32)

    def summed(rows: int | slice = slice(None)) -> Array:
        return np.sum([sent_by(source, rows) for source in range(size)], 0)

    def mine(dtype: paddle.dtype = paddle.float32) -> paddle.Tensor:
        return paddle.to_tensor(sent_by(rank)).astype(dtype)

    half, to_me = precision.activations, np.stack([sent_by(source, rank) for source in range(size)])
    pairs = {
        "all-reduce": (group.all_reduce_(mine()), summed()),
        "broadcast": (group.broadcast_(mine(half), size - 1), sent_by(size - 1)),
        "all-gather": (group.all_gather(mine(half)[:1]), np.stack([sent_by(source, 0) for source in range(size)])),
        "reduce-scatter": (group.start_reduce_scatter(mine())(), summed(rank)),
        "all-to-all": (group.start_all_to_all(mine(half))(), to_me),
    }
    found = {kind: x.astype("float32").numpy() for kind, (x, _) in pairs.items()}
    return Finding.of(name, relative_errors(found, {kind: expected for kind, (_, expected) in pairs.items()}), 0)
