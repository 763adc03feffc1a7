"""x + (update + bias) * keep: a linear layer's bias, its dropout and the residual sum, in one pass."""

import triton
import triton.language as tl

from alphafold_paddle.ops.gpu.device import Buffer, Device, tiles
from alphafold_paddle.ops.gpu.sums import PROGRAMS, load_row, row_tiles, rows_at, store_partial_sum, sum_rows


@triton.jit
def _dropped(
    values: tl.tensor, keep: tl.tensor, rows: tl.tensor, real: tl.tensor, divisor: int, period: int,
    WIDTH: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if keep is not None:
        values *= tl.load(keep + rows // divisor % period * WIDTH + tl.arange(0, COLUMNS)[None, :], real, 0.0)
    return values


@triton.jit
def _forward(
    x: tl.tensor, update: tl.tensor, bias: tl.tensor, keep: tl.tensor, out: tl.tensor,
    count: int, divisor: int, period: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    rows, at, real = rows_at(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    values = tl.load(update + at, real, 0.0).to(tl.float32)
    if bias is not None:
        values += load_row(bias, WIDTH, COLUMNS)
    values = _dropped(values, keep, rows, real, divisor, period, WIDTH, COLUMNS)
    if x is not None:
        values += tl.load(x + at, real, 0.0).to(tl.float32)
    tl.store(out + at, values, real)


@triton.jit
def _backward(
    grad: tl.tensor, keep: tl.tensor, d_update: tl.tensor, d_biases: tl.tensor,
    count: int, divisor: int, period: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    d_bias = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, tl.cdiv(count, ROWS), tl.num_programs(0)):
        rows, at, real = rows_at(first + tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
        values = tl.load(grad + at, real, 0.0).to(tl.float32)
        values = _dropped(values, keep, rows, real, divisor, period, WIDTH, COLUMNS)
        if d_update is not None:
            tl.store(d_update + at, values, real)
        d_bias += values
    if d_biases is not None:
        store_partial_sum(d_biases, d_bias, WIDTH, COLUMNS)


def _mask_rows(grid: Buffer, keep: Buffer | None) -> tuple[int, int]:
    """Row r of the flattened grid [A, B, c] takes row r // divisor % period of a mask that has 1 for A or B."""
    if keep is None:
        return 1, 1
    return grid.shape[1] // keep.shape[1], keep.shape[0] * keep.shape[1]


def forward(
    device: Device, x: Buffer | None, update: Buffer, bias: Buffer | None, keep: Buffer | None, dtype: str
) -> Buffer:
    out, (count, tile) = device.empty(update.shape, dtype), row_tiles(update)
    buffers = x, update, bias, keep, out
    device.launch(_forward, tiles(count, tile["ROWS"]), *buffers, count, *_mask_rows(update, keep), **tile, num_warps=8)
    return out


def backward(
    device: Device, grad: Buffer, keep: Buffer | None, dtype: str | None, with_bias: bool
) -> tuple[Buffer | None, Buffer | None]:
    """For the update, in `dtype` if one is given, and for the bias. That for x is `grad` itself."""
    count, tile = row_tiles(grad)
    programs = min(tiles(count, tile["ROWS"]), PROGRAMS)
    d_update = device.empty(grad.shape, dtype) if dtype else None
    parts = device.empty([programs, grad.shape[-1]], "float32") if with_bias else None
    device.launch(_backward, programs, grad, keep, d_update, parts, count, *_mask_rows(grad, keep), **tile, num_warps=8)
    return d_update, parts and sum_rows(device, parts)
