"""Choosing a back end. A fused one must first agree with the plain ops on this very machine."""

import functools

import paddle

from alphafold_paddle.errors import UserError
from alphafold_paddle.ops.cpu.backend import CpuOps
from alphafold_paddle.ops.cpu.build import KernelError
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.ops.self_check import check_against_plain

KERNELS = ("auto", "plain", "fused")


def select_ops(kernels: str = "auto", precision: Precision = Precision.FP32) -> tuple[Ops, str | None]:
    """The ops for the current device and, if `auto` had to take the plain ones, the reason."""
    if kernels not in KERNELS:
        raise UserError(f"kernels is {kernels!r}, but must be one of {', '.join(KERNELS)}")
    on_cpu = paddle.get_device() == "cpu"
    if precision.bf16_products and not on_cpu and paddle.device.cuda.get_device_capability()[0] < 8:
        raise UserError("this GPU has no bf16, which needs compute capability 8.0: use --precision fp32")
    if kernels == "plain":
        return Ops(precision), None
    obstacle = _cpu_obstacle(precision) if on_cpu else "there are no fused GPU kernels yet"
    if obstacle is None:
        return CpuOps(precision), None
    if kernels == "fused":
        raise UserError(f"the fused kernels were asked for, but {obstacle}")
    return Ops(precision), obstacle


@functools.cache
def _cpu_obstacle(precision: Precision) -> str | None:
    try:
        for policy in {precision, Precision.FP32}:  # the heads are fp32 under every policy
            check_against_plain(CpuOps(policy))
    except KernelError as error:
        return str(error)
    return None
