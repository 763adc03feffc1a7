"""x * sigmoid(logits) * factor, for a grid [I, K, c]. Turned, the result is [I, c, K], as the products read it."""

import triton
import triton.language as tl

from alphafold_paddle.ops.gpu.device import Buffer, Device, power_of_two, tiles
from alphafold_paddle.ops.gpu.sums import TILE


@triton.jit
def _place(
    factor: tl.tensor, length: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TURNED: tl.constexpr
) -> tuple:
    """This program's offsets in the grid and in the result, which of them exist, and its factors."""
    across, down = (WIDTH + COLUMNS - 1) // COLUMNS, tl.cdiv(length, ROWS)
    program = tl.program_id(0)
    i = (program // across // down).to(tl.int64)
    k = (program // across % down * ROWS + tl.arange(0, ROWS))[:, None]
    c = (program % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    at = (i * length + k) * WIDTH + c
    out_at = (i * WIDTH + c) * length + k if TURNED else at
    factors = tl.full([ROWS, 1], 1.0, tl.float32)
    if factor is not None:
        factors = tl.load(factor + i * length + k, k < length, 0.0).to(tl.float32)
    return at, out_at, (k < length) & (c < WIDTH), factors


@triton.jit
def _forward(
    x: tl.tensor, logits: tl.tensor, factor: tl.tensor, out: tl.tensor, length: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TURNED: tl.constexpr,
) -> None:  # fmt: skip
    at, out_at, real, factors = _place(factor, length, WIDTH, ROWS, COLUMNS, TURNED)
    values = tl.load(x + at, real, 0.0).to(tl.float32) * factors
    if logits is not None:
        values *= tl.sigmoid(tl.load(logits + at, real, 0.0).to(tl.float32))
    tl.store(out + out_at, values, real)


@triton.jit
def _backward(
    x: tl.tensor, logits: tl.tensor, factor: tl.tensor, grad: tl.tensor, d_x: tl.tensor, d_logits: tl.tensor,
    length: int, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, TURNED: tl.constexpr,
) -> None:  # fmt: skip
    at, out_at, real, factors = _place(factor, length, WIDTH, ROWS, COLUMNS, TURNED)
    values = tl.load(grad + out_at, real, 0.0).to(tl.float32) * factors
    if logits is not None:
        opening = tl.sigmoid(tl.load(logits + at, real, 0.0).to(tl.float32))
        values *= opening
        tl.store(d_logits + at, values * (1 - opening) * tl.load(x + at, real, 0.0).to(tl.float32), real)
    tl.store(d_x + at, values, real)


def _launch(device: Device, kernel: object, shape: tuple[int, ...], turned: bool, *buffers: Buffer | None) -> None:
    count, length, width = shape
    columns = power_of_two(width, most=64 if turned else 256)
    rows = TILE // columns
    programs = count * tiles(length, rows) * tiles(width, columns)
    device.launch(kernel, programs, *buffers, length, WIDTH=width, ROWS=rows, COLUMNS=columns, TURNED=turned)


def _as_grid(x: Buffer, turned: bool) -> tuple[int, ...]:
    return x.shape if turned else (1, x.size // x.shape[-1], x.shape[-1])


def forward(
    device: Device, x: Buffer, logits: Buffer | None, factor: Buffer | None, turned: bool, dtype: str
) -> Buffer:
    """Unless it is turned, x may have any leading axes."""
    out = device.empty([x.shape[0], x.shape[2], x.shape[1]] if turned else x.shape, dtype)
    _launch(device, _forward, _as_grid(x, turned), turned, x, logits, factor, out)
    return out


def backward(
    device: Device, x: Buffer, logits: Buffer | None, factor: Buffer | None, turned: bool, grad: Buffer
) -> list[Buffer | None]:
    """For x and the logits."""
    results = [device.like(x), logits and device.like(logits)]
    _launch(device, _backward, _as_grid(x, turned), turned, x, logits, factor, grad, *results)
    return results
