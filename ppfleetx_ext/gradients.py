"""Which groups sum a parameter's gradient: declared where its layer is placed, and applied to a flat buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

import paddle
from paddle import Tensor

from ppfleetx_ext.transport import Group

Axis = Literal["bp", "dap"]
L = TypeVar("L", bound=paddle.nn.Layer)


def split_over(layer: L, *axes: Axis) -> L:
    """Declare that the ranks along `axes` share the layer's work, so that each has a part of its gradient."""
    for parameter in layer.parameters():
        parameter.split_axes = axes
    return layer


def split_axes(parameter: Tensor) -> tuple[Axis, ...]:
    return getattr(parameter, "split_axes", ())


@dataclass(frozen=True)
class FlatGradient:
    """All of a model's gradients in one fp32 buffer."""

    buffer: Tensor
    runs: Sequence[tuple[tuple[Axis, ...], Tensor]]  # views that cover the buffer, each with its split axes

    def sum_over(self, axis: Axis, group: Group) -> None:
        """Sum the runs that are split over `axis`.

        Every rank has the other runs whole. They are copied from the first rank all the same: some GPU
        kernels add in no fixed order, and the ranks' weights must never drift apart.
        """
        for axes, view in self.runs:
            (group.all_reduce_ if axis in axes else group.broadcast_)(view)
