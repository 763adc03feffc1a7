"""Dropout masks as a hash of a key, a site and each element's index in the whole grid.

The key is a tensor, so a recorded step draws new masks when it is replayed. The C++ and Triton kernels compute the
same bits as `dropout_mask` and store no mask. Neither padding nor sharding changes an element's index.
"""

import functools
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from alphafold_paddle.arrays import Array
from alphafold_paddle.ops.arguments import Dropout
from alphafold_paddle.ops.upload import upload
from alphafold_paddle.randomness import Key

_WORD = 2**32 - 1
_GOLDEN = 0x9E3779B9  # odd, so that adding it goes through all the words


def key_words(key: Key) -> Array:
    """[2] int64, each below 2^32."""
    return key.rng().integers(_WORD, size=2, endpoint=True)


@dataclass(frozen=True)
class DropoutKey:
    """A place in an example's dropout: the pass's `key_words` on the device, and a path within the model."""

    words: Tensor
    path: str = ""

    @classmethod
    def of(cls, key: Key) -> "DropoutKey":
        return cls(upload(key_words(key)))

    def at(self, *parts: int | str) -> "DropoutKey":
        return DropoutKey(self.words, self.path + "".join(f"/{part}" for part in parts))

    def next_pass(self) -> "DropoutKey":
        """The paths of all passes are the same, and their words differ."""
        return DropoutKey(self.words + _integers(_GOLDEN) & _integers(_WORD), self.path)

    def mask(self, rate: float, shared_axis: int | None = None, first_row: int = 0) -> Dropout:
        return Dropout(self.words, zlib.crc32(self.path.encode()) >> 1, rate, shared_axis, first_row)


def dropout_mask(dropout: Dropout, shape: Sequence[int]) -> Tensor:
    """0 or 1 / (1 - rate) in fp32, for a grid of this shape. It has length 1 along the shared axis."""
    rows, columns, channels = shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]
    row = _integers(0) if dropout.shared_axis == 0 else _integers(dropout.first_row, rows)
    column = _integers(0, 1 if dropout.shared_axis == 1 else columns)
    first, second = _mix(dropout.key ^ _integers(dropout.site)).split(2)
    bits = _mix((_mix(first + row) ^ second).unsqueeze(1) + column)
    bits = _mix((bits.unsqueeze(2) if len(shape) == 3 else bits) + _integers(0, channels))
    return (bits >> _integers(8) >= _integers(dropout.threshold)).astype("float32") * dropout.scale


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words, with constants from Wellons's hash-prospector. No product overflows int64."""
    x = x & _integers(_WORD)
    x = (x ^ x >> _integers(16)) * _integers(0x21F0AAAD) & _integers(_WORD)
    x = (x ^ x >> _integers(15)) * _integers(0x735A2D97) & _integers(_WORD)
    return x ^ x >> _integers(15)


def _integers(first: int, count: int = 1) -> Tensor:
    """[count], counting from `first`. Paddle would upload a Python number each time, or round it."""
    return _uploaded(first, count, paddle.get_device())


@functools.cache
def _uploaded(first: int, count: int, device: str) -> Tensor:
    return upload(np.arange(first, first + count, dtype=np.int64))
