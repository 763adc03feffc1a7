"""Differentiable collectives.

Between ranks that share an example, a tensor's gradient is *partial*: the true one is the sum of the ranks'.
So the backward pass of each collective is its adjoint. `collect` and `from_first` end that region: what
follows them runs in full on every rank, and sends back a whole gradient, which must be counted only once.
"""

from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor

from ppfleetx_ext.transport import Group

Exchange = Callable[[Tensor], Tensor]


class _Collective(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Exchange, backward: Exchange) -> Tensor:
        ctx.exchange_back = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.exchange_back(grad)


def _apply(x: Tensor, group: Group, forward: Exchange, backward: Exchange) -> Tensor:
    return x if group.size == 1 else _Collective.apply(x, forward, backward)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    """The sum over the ranks, taken in fp32."""

    def total(x: Tensor) -> Tensor:
        wide = x.clone() if x.dtype == paddle.float32 else x.astype("float32")
        group.all_reduce_(wide)
        return wide.astype(x.dtype)

    return _apply(x, group, total, total)


def all_gather(x: Tensor, group: Group) -> Tensor:
    """[n, ...] to [size * n, ...], for ranks that each do their own share of work with it."""
    return _apply(x, group, group.all_gather, lambda g: group.reduce_scatter(g.astype("float32")).astype(g.dtype))


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """[size, ...] to [size, ...]: entry r goes to rank r."""
    return _apply(x, group, group.all_to_all, group.all_to_all)


def collect(x: Tensor, group: Group) -> Tensor:
    """[n, ...] to [size * n, ...], for ranks that all do the same work with it."""
    return _apply(x, group, group.all_gather, lambda grad: group.my_rows(grad).clone())


def from_first(x: Tensor, group: Group) -> Tensor:
    """The first rank's `x`, for ranks that all do the same work with it."""

    def broadcast(x: Tensor) -> Tensor:
        group.broadcast_(copy := x.clone())
        return copy

    return _apply(x, group, broadcast, lambda grad: grad if group.rank == 0 else paddle.zeros_like(grad))
