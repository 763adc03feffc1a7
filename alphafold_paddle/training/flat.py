"""The parameters that are trained, and their gradients, as views into two flat fp32 buffers.

Syncing, clipping and updating are then a few operations, not one for each of 4,600 tensors. The private
calls that make a view are all in this file.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor

from alphafold_paddle.arrays import Array, Arrays
from alphafold_paddle.config.train import DEFAULT_GROUP
from ppfleetx_ext.gradients import FlatGradient, split_axes

ALIGNMENT = 64  # elements; GPU kernels load aligned vectors. The gaps hold zeros.


class Segment(NamedTuple):
    """A stretch of every flat buffer that belongs to one parameter group."""

    group: str
    start: int
    end: int

    def of(self, buffer: Tensor) -> Tensor:
        return _view(buffer, self.start, [self.end - self.start])


class FlatParameters:
    def __init__(self, parameters_by_name: Mapping[str, Tensor], group_of: Mapping[str, str] | None = None) -> None:
        """`group_of` names each parameter's group in the optimizer."""
        groups = group_of or dict.fromkeys(parameters_by_name, DEFAULT_GROUP)
        # Parameters whose gradients the same ranks sum lie together, and within those, each group's.
        named = dict(sorted(parameters_by_name.items(), key=lambda item: (split_axes(item[1]), groups[item[0]])))
        parameters = list(named.values())
        sizes = [math.ceil(math.prod(p.shape) / ALIGNMENT) * ALIGNMENT for p in parameters]
        starts = list(itertools.accumulate(sizes, initial=0))
        self.shapes = {name: list(parameter.shape) for name, parameter in named.items()}
        self._starts = dict(zip(named, starts, strict=False))
        self.values, gradient = paddle.zeros([starts[-1]]), paddle.zeros([starts[-1]])

        for parameter, start in zip(parameters, starts, strict=False):
            view = _view(self.values, start, parameter.shape)
            paddle.assign(parameter.detach(), view)
            view._share_buffer_to(parameter)
            parameter._copy_gradient_from(_view(gradient, start, parameter.shape))

        self.segments = []
        for group, places in itertools.groupby(range(len(named)), [groups[name] for name in named].__getitem__):
            members = list(places)
            self.segments.append(Segment(group, starts[members[0]], starts[members[-1] + 1]))

        runs, start = [], 0
        for axes, run in itertools.groupby(zip(parameters, sizes, strict=True), lambda x: split_axes(x[0])):
            size = sum(size for _, size in run)
            runs.append((axes, _view(gradient, start, [size])))
            start += size
        # Backward passes add into it. Clear it with `zero_`: `clear_gradients` would detach the views.
        self.gradient = FlatGradient(gradient, runs)

    def unpack(self, buffer: Array) -> Arrays:
        """Each parameter's view of a copy of a flat buffer."""
        return {
            name: buffer[self._starts[name] :][: math.prod(shape)].reshape(shape) for name, shape in self.shapes.items()
        }

    def fill(self, buffer: Tensor, values: Arrays) -> None:
        """Set a flat buffer, in place."""
        views = self.unpack(whole := np.zeros(buffer.shape, np.float32))
        for name, view in views.items():
            view[...] = values[name]
        paddle.assign(paddle.to_tensor(whole), buffer)


def _view(buffer: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    view = buffer._slice(start, start + math.prod(shape))
    view.get_tensor()._set_dims(list(shape))
    return view
