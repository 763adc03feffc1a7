"""What the kernels need of a framework: dense memory, and a way to ask for more."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import triton
import triton.language as tl

TYPES = {"float32": tl.float32, "bfloat16": tl.bfloat16, "float16": tl.float16}
# How a product's operands are read: the type that they are rounded to, and what tensor cores may do to fp32.
ARITHMETIC = {name: {"OPERAND": kind, "PRECISION": "ieee"} for name, kind in TYPES.items()}
ARITHMETIC["tf32"] = {"OPERAND": tl.float32, "PRECISION": "tf32"}


@dataclass(frozen=True, slots=True)
class Buffer:
    """A dense, row-major array. Triton asks an argument for no more than `data_ptr()` and `dtype`."""

    address: int
    shape: tuple[int, ...]
    dtype: str
    owner: Any  # the framework's tensor, which keeps the memory alive

    def data_ptr(self) -> int:
        return self.address

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Device(ABC):
    @abstractmethod
    def empty(self, shape: Sequence[int], dtype: str) -> Buffer: ...

    def like(self, x: Buffer) -> Buffer:
        return self.empty(x.shape, x.dtype)

    def launch(self, kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
        """Grids have one axis, since CUDA's other two end at 65,535. An absent buffer is None."""
        if triton.knobs.runtime.interpret:
            arguments = tuple(_interpreted(x) if isinstance(x, Buffer) else x for x in arguments)
        if programs:
            kernel[(programs,)](*arguments, **constants, enable_fp_fusion=True)


def _interpreted(x: Buffer) -> Any:
    """A pointer into host memory. Given the buffer itself, the interpreter would take it for PyTorch's."""
    from triton.runtime.interpreter import TensorHandle

    kind = tl.pointer_type(TYPES[x.dtype])
    return tl.tensor(TensorHandle(np.array([x.address], np.uint64), kind), kind)


def tiles(length: int, size: int) -> int:
    return -(-length // size)


def power_of_two(length: int, least: int = 1, most: int = 2**30) -> int:
    """The first that covers `length`, within the limits."""
    return min(max(1 << (length - 1).bit_length(), least), most)
