"""Gloo made to behave as NCCL may: nothing is delivered until it is waited for. Until then a buffer holds NaN."""

import contextlib
import json
from unittest import mock

import numpy as np
import paddle

from alphafold_paddle.model.layers import Module
from ppfleetx_ext.transport import GlooGroup

STARTS = ("start_all_reduce_", "start_broadcast_", "start_all_gather", "start_reduce_scatter", "start_all_to_all")


@contextlib.contextmanager
def delivering_late(trainer, path):
    """Writes an entry for each collective: its group, its place in the gradient, and what ran meanwhile."""
    entries, clock = [], {"layers": 0, "backward": False}
    axes = {getattr(trainer.mesh, name): name for name in ("bp", "dap", "stage", "dp")}
    real_call, real_backward = Module.__call__, paddle.Tensor.backward

    def late(name):
        real, in_place = getattr(GlooGroup, name), name.endswith("_")

        def start(group, x, *more):
            offset = (x.data_ptr() - trainer.gradient.data_ptr()) // 4
            entry = {"group": axes.get(group), "offset": offset if 0 <= offset < trainer.gradient.shape[0] else None}
            entries.append(entry | {"in_backward": clock["backward"], "layers_meanwhile": None})
            entry, began, result = entries[-1], clock["layers"], real(group, x.detach().clone(), *more)()
            if in_place:
                paddle.assign(paddle.full(x.shape, np.nan).astype(x.dtype), x)
            left = x.numpy().tobytes()

            def wait():
                assert x.numpy().tobytes() == left, f"{name} had its tensor changed in flight"
                entry["layers_meanwhile"] = clock["layers"] - began
                return paddle.assign(result, x) if in_place else result

            return wait

        return start

    def call(*arguments, **options):
        clock["layers"] += 1
        return real_call(*arguments, **options)

    def backward(loss):
        clock["backward"] = True
        real_backward(loss)
        clock["backward"] = False

    with (
        mock.patch.multiple(GlooGroup, **{name: late(name) for name in STARTS}),
        mock.patch.object(Module, "__call__", call),
        mock.patch.object(paddle.Tensor, "backward", backward),
    ):
        yield
    path.write_text(json.dumps(entries))
