"""Data parallelism: replicas of the model that see different examples."""

from paddle import Tensor

from ppfleetx_ext.transport import Group


def param_sync(parameters: Tensor, group: Group) -> None:
    """Give every rank of `group` the first rank's flat buffer of starting weights."""
    group.broadcast_(parameters)


def grad_sync(gradient: Tensor, group: Group, local_examples: int) -> None:
    """From each replica's sum over its examples to the mean over all. The last of the three syncs."""
    group.all_reduce_(gradient)
    gradient.scale_(1 / (group.size * local_examples))
