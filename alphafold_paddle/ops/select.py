"""Choosing a back end. A fused one must first agree with the plain ops on this very machine."""

import functools
import importlib.util

import paddle

from alphafold_paddle.errors import KernelError, UserError
from alphafold_paddle.ops.cpu.backend import CpuOps
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.ops.self_check import check_against_plain

KERNELS = ("auto", "plain", "fused")
_AMPERE = 8  # the compute capability that brought bf16 and TF32


def select_ops(kernels: str = "auto", precision: Precision = Precision.FP32) -> tuple[Ops, str | None]:
    """The ops for the current device and, if `auto` had to take the plain ones, the reason."""
    if kernels not in KERNELS:
        raise UserError(f"kernels is {kernels!r}, but must be one of {', '.join(KERNELS)}")
    capability = gpu_capability()
    if precision is Precision.TF32 and (capability or 0) < _AMPERE:
        raise UserError("TF32 needs a GPU of compute capability 8.0 or later: use --precision fp32")
    if precision.operands == paddle.bfloat16 and capability and capability < _AMPERE:
        raise UserError("this GPU has no bf16, which needs compute capability 8.0: use --precision fp16 or fp32")
    if kernels == "plain":
        return Ops(precision), None
    ops = _checked(precision, capability)
    if isinstance(ops, Ops):
        return ops, None
    if kernels == "fused":
        raise UserError(f"the fused kernels were asked for, but {ops}")
    return Ops(precision), ops


def gpu_capability() -> int | None:
    return None if paddle.get_device() == "cpu" else paddle.device.cuda.get_device_capability()[0]


@functools.cache
def _checked(precision: Precision, capability: int | None) -> Ops | str:
    """The fused ops, or what stands in their way."""
    try:
        ops = _gpu_ops(precision, capability) if capability else _cpu_ops(precision)
        for policy in [ops] if precision is Precision.FP32 else [ops, ops.fp32]:  # the heads are always fp32
            check_against_plain(policy)
    except KernelError as error:
        return str(error)
    except Exception as error:
        if not capability:
            raise
        # Triton needs a driver, a C compiler and Python's headers, and has an error of its own for each.
        return f"Triton failed with {type(error).__name__}: {' '.join(str(error).split())[-300:]}"
    return ops


def _cpu_ops(precision: Precision) -> Ops:
    if precision.is_fp16:
        raise KernelError("those for CPUs have no fp16")
    return CpuOps(precision)


def _gpu_ops(precision: Precision, capability: int) -> Ops:
    if capability < _AMPERE:
        raise KernelError("Triton needs a GPU of compute capability 8.0 or later")
    if importlib.util.find_spec("triton") is None:
        raise KernelError("Triton is not installed: pip install 'triton>=3.9'")
    from alphafold_paddle.ops.gpu.backend import GpuOps, use_paddles_stream

    use_paddles_stream()
    return GpuOps(precision)
