"""x + dropout(update + bias): a linear layer's bias, its dropout and the residual sum, in one pass."""

import math
from typing import Any

import triton
import triton.language as tl

from alphafold_paddle.ops.arguments import Dropout
from alphafold_paddle.ops.gpu.device import Buffer, Device, tiles
from alphafold_paddle.ops.gpu.sums import PROGRAMS, load_row, row_tiles, rows_at, store_partial_sum

_NO_DROPOUT = Dropout(None, 0, 0.0)
_VARYING = ["count", "site", "threshold", "first_row", "length"]  # Triton would compile again for those that 16 divides


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    """The twin of `_mix` in `ops.dropout`."""
    x = x.to(tl.uint32)
    x = tl.mul(x ^ x >> 16, 0x21F0AAAD, sanitize_overflow=False)
    x = tl.mul(x ^ x >> 15, 0x735A2D97, sanitize_overflow=False)
    return x ^ x >> 15


@triton.jit
def _mix_in(word: tl.tensor, index: tl.tensor) -> tl.tensor:
    return _mix(tl.add(word, index.to(tl.uint32), sanitize_overflow=False))


@triton.jit
def _dropped(
    values: tl.tensor, cells: tl.tensor, key: tl.tensor, site: int, threshold: int, scale: float, first_row: int,
    length: int, SHARED: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`cells` [ROWS, 1] count along the rows of the grid, each of which has `length` of them."""
    if key is not None:
        first, second = _mix(tl.load(key) ^ site), _mix(tl.load(key + 1) ^ site)
        row = cells * 0 if SHARED == 0 else cells // length + first_row
        column = cells * 0 if SHARED == 1 else cells % length
        bits = _mix_in(_mix_in(_mix_in(first, row) ^ second, column), tl.arange(0, COLUMNS)[None, :])
        values *= tl.where((bits >> 8).to(tl.int32) >= threshold, scale, 0.0)
    return values


@triton.jit(do_not_specialize=_VARYING)
def _forward(
    x: tl.tensor, update: tl.tensor, bias: tl.tensor, out: tl.tensor, count: int, key: tl.tensor, site: int,
    threshold: int, scale: float, first_row: int, length: int,
    SHARED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    cells, at, real = rows_at(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    values = tl.load(update + at, real, 0.0).to(tl.float32)
    if bias is not None:
        values += load_row(bias, WIDTH, COLUMNS)
    values = _dropped(values, cells, key, site, threshold, scale, first_row, length, SHARED, COLUMNS)
    if x is not None:
        values += tl.load(x + at, real, 0.0).to(tl.float32)
    tl.store(out + at, values, real)


@triton.jit(do_not_specialize=_VARYING)
def _backward(
    grad: tl.tensor, d_update: tl.tensor, d_biases: tl.tensor, count: int, key: tl.tensor, site: int,
    threshold: int, scale: float, first_row: int, length: int,
    SHARED: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    d_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, tl.cdiv(count, ROWS), tl.num_programs(0)):
        cells, at, real = rows_at(first + tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
        values = tl.load(grad + at, real, 0.0).to(tl.float32)
        values = _dropped(values, cells, key, site, threshold, scale, first_row, length, SHARED, COLUMNS)
        if d_update is not None:
            tl.store(d_update + at, values, real)
        d_bias += values
    if d_biases is not None:
        store_partial_sum(d_biases + tl.program_id(0) * WIDTH, d_bias, WIDTH, COLUMNS)


def _mask_arguments(grid: Buffer, keep: Dropout | None) -> tuple[Any, ...]:
    """From `key` to `SHARED`."""
    keep, length = keep or _NO_DROPOUT, math.prod(grid.shape[1:-1]) if keep else 1
    shared = -1 if keep.shared_axis is None else keep.shared_axis
    return keep.key, keep.site, keep.threshold, keep.scale, keep.first_row, length, shared


def forward(
    device: Device,
    x: Buffer | None,
    update: Buffer,
    bias: Buffer | None,
    keep: Dropout | None,
    dtype: str,
    reuse: bool = False,
) -> Buffer:
    """The key of `keep` is a buffer. With `reuse`, the result may overwrite the update."""
    out = update if reuse and update.dtype == dtype else device.empty(update.shape, dtype)
    count, tile = row_tiles(update)
    arguments = x, update, bias, out, count, *_mask_arguments(update, keep)
    device.launch(_forward, tiles(count, tile["ROWS"]), *arguments, **tile, num_warps=8)
    return out


def backward(
    device: Device, grad: Buffer, keep: Dropout | None, dtype: str | None, with_bias: bool
) -> tuple[Buffer | None, Buffer | None]:
    """For the update, in `dtype` if one is given, and partial sums [P, c] for the bias. That for x is `grad` itself."""
    count, tile = row_tiles(grad)
    programs = min(tiles(count, tile["ROWS"]), PROGRAMS)
    d_update = device.empty(grad.shape, dtype) if dtype else None
    parts = device.empty([programs, grad.shape[-1]], "float32") if with_bias else None
    device.launch(_backward, programs, grad, d_update, parts, count, *_mask_arguments(grad, keep), **tile, num_warps=8)
    return d_update, parts
