"""The process mesh: ranks on a grid [data, DAP, BP], with BP varying fastest, as in HelixFold."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import paddle.distributed as dist

from ppfleetx_ext.transport import Group, all_arrive, join_world, split_world

T = TypeVar("T")


class LayoutError(ValueError):
    """Degrees of parallelism that cannot be laid over the ranks."""


@dataclass(frozen=True)
class Mesh:
    """This rank's group along each axis. `Mesh()` is one process."""

    world: Group = field(default_factory=Group)
    dp: Group = field(default_factory=Group)
    dap: Group = field(default_factory=Group)
    bp: Group = field(default_factory=Group)

    @property
    def leads_replica(self) -> bool:
        """Whether this is the first of the ranks that work together on one example."""
        return self.dap.rank == 0 and self.bp.rank == 0

    def by_replica(self, values: Sequence[T]) -> list[Sequence[T]]:
        """From a value for each rank of the world to those of each replica, whose leader's comes first."""
        size = self.dap.size * self.bp.size
        return [values[start : start + size] for start in range(0, len(values), size)]

    def gather_in_replica(self, value: T) -> list[T]:
        """The values of the ranks that work together on one example."""
        return [x for pair in self.dap.all_gather_objects(self.bp.all_gather_objects(value)) for x in pair]

    def replica_also_gave_up(self, seconds: float) -> bool:
        """For a rank that abandons a pass: whether its partners did so at the same place, and all can go on."""
        size = self.dap.size * self.bp.size
        place = f"gave_up/{self.dp.rank}/{self.dap.collectives}/{self.bp.collectives}"
        return size == 1 or all_arrive(place, size, seconds)

    def __str__(self) -> str:
        return f"dp{self.dp.size} x dap{self.dap.size} x bp{self.bp.size}"


def check_degrees(world_size: int, dap_degree: int, bp_degree: int) -> None:
    if bp_degree not in (1, 2):
        raise LayoutError(f"bp_degree is {bp_degree}, but must be 1 or 2: a block has two branches")
    if dap_degree < 1:
        raise LayoutError(f"dap_degree is {dap_degree}, but must be at least 1")
    if world_size % (dap_degree * bp_degree):
        raise LayoutError(
            f"dap_degree {dap_degree} x bp_degree {bp_degree} needs a multiple of {dap_degree * bp_degree} "
            f"ranks, but the world size is {world_size}; start them with `python -m paddle.distributed.launch`"
        )


def init_mesh(dap_degree: int = 1, bp_degree: int = 1) -> Mesh:
    """Join the launcher's ranks on the current device. Data parallelism takes the ranks that are left."""
    world_size = dist.get_world_size()
    check_degrees(world_size, dap_degree, bp_degree)
    if world_size == 1:
        return Mesh()
    world, grid = join_world(), np.arange(world_size).reshape(-1, dap_degree, bp_degree)
    lines = (np.moveaxis(grid, axis, -1).reshape(-1, size).tolist() for axis, size in enumerate(grid.shape))
    return Mesh(world, *(split_world(world, partition) for partition in lines))
