"""Layer norm for narrow rows: a program takes many of them, where a framework's kernel gives each a block."""

import triton
import triton.language as tl

from alphafold_paddle.ops.gpu.device import Buffer, Device, tiles
from alphafold_paddle.ops.gpu.sums import PROGRAMS, load_row, row_tiles, rows_at, store_partial_sum, sum_rows


@triton.jit
def _normalise(x: tl.tensor, at: tl.tensor, real: tl.tensor, epsilon: float, WIDTH: tl.constexpr) -> tuple:
    values = tl.load(x + at, real, 0.0).to(tl.float32)
    centred = tl.where(real, values - tl.sum(values, 1)[:, None] / WIDTH, 0.0)
    inverse_spread = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + epsilon)[:, None]
    return centred * inverse_spread, inverse_spread


@triton.jit
def _forward(
    x: tl.tensor, scale: tl.tensor, offset: tl.tensor, out: tl.tensor, count: int, epsilon: float,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    _, at, real = rows_at(tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
    normed, _spread = _normalise(x, at, real, epsilon, WIDTH)
    tl.store(out + at, normed * load_row(scale, WIDTH, COLUMNS) + load_row(offset, WIDTH, COLUMNS), real)


@triton.jit
def _backward(
    x: tl.tensor, scale: tl.tensor, grad: tl.tensor, d_x: tl.tensor, d_scales: tl.tensor, d_offsets: tl.tensor,
    count: int, epsilon: float, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    gain = load_row(scale, WIDTH, COLUMNS)
    d_scale, d_offset = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for first in range(0, tl.cdiv(count, ROWS), tl.num_programs(0)):
        _, at, real = rows_at(first + tl.program_id(0), count, WIDTH, ROWS, COLUMNS)
        normed, inverse_spread = _normalise(x, at, real, epsilon, WIDTH)
        d_out = tl.load(grad + at, real, 0.0).to(tl.float32)
        d_normed = d_out * gain
        along = tl.sum(d_normed, 1)[:, None] + normed * tl.sum(d_normed * normed, 1)[:, None]
        tl.store(d_x + at, (d_normed - along / WIDTH) * inverse_spread, real)
        d_scale += d_out * normed
        d_offset += d_out
    store_partial_sum(d_scales, d_scale, WIDTH, COLUMNS)
    store_partial_sum(d_offsets, d_offset, WIDTH, COLUMNS)


def forward(device: Device, x: Buffer, scale: Buffer, offset: Buffer, epsilon: float, dtype: str) -> Buffer:
    out, (count, tile) = device.empty(x.shape, dtype), row_tiles(x)
    device.launch(_forward, tiles(count, tile["ROWS"]), x, scale, offset, out, count, epsilon, **tile, num_warps=8)
    return out


def backward(device: Device, x: Buffer, scale: Buffer, epsilon: float, grad: Buffer) -> list[Buffer]:
    """For x, the scale and the offset. The statistics are taken again, which costs no further read."""
    d_x, (count, tile) = device.like(x), row_tiles(x)
    programs = min(tiles(count, tile["ROWS"]), PROGRAMS)
    parts = [device.empty([programs, x.shape[-1]], "float32") for _ in range(2)]
    device.launch(_backward, programs, x, scale, grad, d_x, *parts, count, epsilon, **tile, num_warps=8)
    return [d_x, *(sum_rows(device, part) for part in parts)]
