"""A model's parameters and gradients as views into two flat fp32 buffers.

Syncing, clipping and updating are then a few operations, not one for each of 4,600 tensors. The private
calls that make a view are all in this file.
"""

import itertools
import math
from collections.abc import Sequence

import paddle
from paddle import Tensor

from ppfleetx_ext.gradients import FlatGradient, split_axes

ALIGNMENT = 64  # elements; GPU kernels load aligned vectors. The gaps hold zeros.


class FlatParameters:
    def __init__(self, model: paddle.nn.Layer) -> None:
        # Sorted, so that the parameters whose gradients the same groups sum lie together.
        parameters = sorted(model.parameters(), key=split_axes)
        sizes = [math.ceil(math.prod(p.shape) / ALIGNMENT) * ALIGNMENT for p in parameters]
        starts = list(itertools.accumulate(sizes, initial=0))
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


def _view(buffer: Tensor, start: int, shape: Sequence[int]) -> Tensor:
    view = buffer._slice(start, start + math.prod(shape))
    view.get_tensor()._set_dims(list(shape))
    return view
