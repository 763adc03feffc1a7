"""A model's parameters and gradients as views into two flat fp32 buffers.

Syncing, clipping and updating are then a few operations, not one for each of 4,600 tensors. The private
calls that make a view are all in this file.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from alphafold_paddle.arrays import Array, Arrays
from ppfleetx_ext.gradients import FlatGradient, split_axes

ALIGNMENT = 64  # elements; GPU kernels load aligned vectors. The gaps hold zeros.


class FlatParameters:
    def __init__(self, model: paddle.nn.Layer) -> None:
        # Sorted, so that the parameters whose gradients the same groups sum lie together.
        named = dict(sorted(model.named_parameters(), key=lambda item: split_axes(item[1])))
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

        runs, start = [], 0
        for axes, members in itertools.groupby(zip(parameters, sizes, strict=True), lambda x: split_axes(x[0])):
            size = sum(size for _, size in members)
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
