"""Branch parallelism: two ranks each run one of a block's two independent branches."""

from collections.abc import Callable

import paddle
from paddle import Tensor

from ppfleetx_ext import collectives
from ppfleetx_ext.gradients import FlatGradient
from ppfleetx_ext.transport import Group

FirstBranch = Callable[[Tensor], tuple[Tensor, Tensor]]
SecondBranch = Callable[[], Tensor]


def run_branches(state: Tensor, first: FirstBranch, second: SecondBranch, group: Group) -> tuple[Tensor, Tensor]:
    """`state, a = first(state)` and `b = second()` at once; returns `state` and `a + b`.

    Only the first branch reads `state`, so it is never sent, and is current on the first rank alone.
    A block costs one exchange forward and one backward.
    """
    if group.size == 1:
        state, term = first(state)
        return state, paddle.add_n([term, second()])  # unlike `+`, it has a bf16 kernel on CPUs
    state, term = first(state) if group.rank == 0 else (state, second())
    return state, collectives.all_reduce(term, group)


def grad_sync(gradient: FlatGradient, group: Group) -> None:
    """Sum the two branches' gradients. The first of the three syncs."""
    gradient.sum_over("bp", group)
