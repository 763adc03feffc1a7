"""Several layers' weights side by side, for one product; and their gradients back to each layer, in one launch."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from alphafold_paddle.ops.gpu.device import Buffer, Device, tiles

_BLOCK = 1024


class Destination(NamedTuple):
    """Where the columns from `start` on go."""

    gradient: Buffer
    start: int
    adds: bool  # to what the gradient holds already


# Sizes are not constants, as each of a model's hundred shapes would then be compiled apart.
@triton.jit(do_not_specialize=["height", "total"])
def _join(
    sources: tl.tuple, out: tl.tensor, height: int, starts: tl.tuple, widths: tl.tuple, total: int, BLOCK: tl.constexpr
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for k in tl.static_range(len(sources)):
        real = at < height * widths[k]
        values = tl.load(sources[k] + at, real, 0.0)
        tl.store(out + at // widths[k] * total + starts[k] + at % widths[k], values, real)


@triton.jit(do_not_specialize=["count", "height", "total", "adds"])
def _distribute(
    parts: tl.tensor, gradients: tl.tuple, count: int, height: int, starts: tl.tuple, widths: tl.tuple, total: int,
    adds: int, PARTS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Bit k of `adds` is destination k's."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    for k in tl.static_range(len(gradients)):
        real, within = at < height * widths[k], at // widths[k] * total + starts[k] + at % widths[k]
        sums = tl.zeros([PARTS, BLOCK], tl.float32)
        for first in range(0, count, PARTS):
            part = (first + tl.arange(0, PARTS))[:, None]
            present = (part < count) & real[None, :]
            sums += tl.load(parts + part * (height * total) + within[None, :], present, 0.0).to(tl.float32)
        values = tl.sum(sums, 0)
        if adds >> k & 1 == 1:
            values += tl.load(gradients[k] + at, real, 0.0)
        tl.store(gradients[k] + at, values, real)


def join(device: Device, weights: Sequence[Buffer], out: Buffer) -> None:
    """Fill `out` [height, the sum of the widths] from dense arrays that are each read as [height, its width]."""
    height, total = out.shape
    widths = tuple(x.size // height for x in weights)
    starts, programs = tuple(itertools.accumulate(widths[:-1], initial=0)), tiles(height * max(widths), _BLOCK)
    device.launch(_join, programs, tuple(weights), out, height, starts, widths, total, _BLOCK)


def distribute(device: Device, parts: Buffer, destinations: Sequence[Destination]) -> None:
    """Sum `parts` [P, height, width] over P, and give each destination its columns."""
    (count, height, total), (gradients, starts, adds) = parts.shape, zip(*destinations, strict=True)
    widths, (at_once, block) = tuple(x.size // height for x in gradients), (1, _BLOCK) if count == 1 else (64, 32)
    sizes = count, height, starts, widths, total, sum(bit << k for k, bit in enumerate(adds)), at_once, block
    device.launch(_distribute, tiles(height * max(widths), block), parts, gradients, *sizes)
