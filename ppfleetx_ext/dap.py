"""Dynamic axial parallelism: activations [rows, columns, channels] sharded along whichever axis is idle."""

from paddle import Tensor

from ppfleetx_ext import collectives
from ppfleetx_ext.gradients import FlatGradient
from ppfleetx_ext.transport import Group


def rows_to_columns(x: Tensor, group: Group) -> Tensor:
    """From a shard of the rows, [R / size, C, c], to a shard of the columns, [R, C / size, c]."""
    if group.size == 1:
        return x
    rows, columns, channels = x.shape
    outgoing = x.reshape([rows, group.size, -1]).transpose([1, 0, 2])
    return collectives.all_to_all(outgoing, group).reshape([rows * group.size, columns // group.size, channels])


def grad_sync(gradient: FlatGradient, group: Group) -> None:
    """Sum the shards' gradients. It follows `bp.grad_sync`."""
    gradient.sum_over("dap", group)
