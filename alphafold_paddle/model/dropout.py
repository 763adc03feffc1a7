"""Dropout whose masks depend only on the seed and the place (1.11.6).

A mask is defined for the whole tensor, and a rank takes its rows. A longer draw from a key begins with the
shorter one, so padding at the end of an axis changes nothing either.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import paddle
from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.arrays import Array
from alphafold_paddle.model.context import Context
from alphafold_paddle.model.layers import Module
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.ops.upload import upload
from alphafold_paddle.randomness import Key


def _draw(key: Key, length: int, channels: int, rate: float) -> Array:
    return (key.rng().random((length, channels), np.float32) >= rate) / np.float32(1 - rate)


def dropout(x: Tensor, rate: float, ctx: Context) -> Tensor:
    """Of an unsharded [N_res, c] tensor."""
    if ctx.dropout is None or rate == 0:
        return x
    return x * upload(_draw(ctx.dropout, x.shape[0], x.shape[1], rate))


@dataclass(frozen=True)
class Residual:
    """Adds a sub-layer's update to a grid, after that sub-layer's dropout."""

    site: str
    rate: float
    shared_axis: int | None  # the axis of the grid, as it is handed to us, along which the mask repeats

    @classmethod
    def of(cls, config: ConfigDict, site: str, transposed: bool = False) -> "Residual":
        """For the sub-layer `site` of a block's config; `transposed` if it runs on the transposed grid."""
        settings = config[site]
        axis = int((settings.orientation == "per_column") != transposed)
        return cls(site, settings.dropout_rate, axis if settings.shared_dropout else None)

    def __call__(self, x: Tensor, sublayer: Module, *arguments: Any, ctx: Context) -> Tensor:
        """x + dropout(sublayer(x, *arguments, ctx)), for a grid x [n_rows, columns, c]."""

        def update(x: Tensor, ops: Ops) -> Tensor:
            return sublayer(x, *arguments, ctx if ops is ctx.ops else replace(ctx, ops=ops))

        updated = ctx.ops.residual(x, update, self._mask(x, ctx), sublayer.last_bias)
        ctx.release(x)
        return updated

    def add(self, x: Tensor | None, update: Tensor, ctx: Context) -> Tensor:
        """x + dropout(update), for an update that comes from another grid; an absent `x` is zero."""
        keep = self._mask(update, ctx)
        if x is None and keep is None:
            return update
        updated = ctx.ops.add(x := paddle.zeros_like(update) if x is None else x, update, keep)
        ctx.release(x)
        return updated

    def _mask(self, update: Tensor, ctx: Context) -> Tensor | None:
        if ctx.dropout is None or self.rate == 0:
            return None
        key, (count, columns, channels) = ctx.dropout.at(self.site), update.shape
        rows = ctx.layout.my_range(count)
        if self.shared_axis == 0:
            mask = _draw(key, columns, channels, self.rate)[None]
        elif self.shared_axis == 1:
            mask = _draw(key, rows.stop, channels, self.rate)[rows.start :, None]
        else:
            mask = np.stack([_draw(key.at(row), columns, channels, self.rate) for row in rows])
        return upload(mask)
