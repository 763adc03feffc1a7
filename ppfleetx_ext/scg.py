"""The process mesh: ranks on a grid [data, stage, DAP, BP], with BP varying fastest, as in HelixFold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import paddle.distributed as dist

from ppfleetx_ext.degrees import Degrees
from ppfleetx_ext.transport import Group, all_arrive, join_world, split_world

T = TypeVar("T")


@dataclass(frozen=True)
class Mesh:
    """This rank's group along each axis. `Mesh()` is one process."""

    world: Group = field(default_factory=Group)
    dp: Group = field(default_factory=Group)
    stage: Group = field(default_factory=Group)
    dap: Group = field(default_factory=Group)
    bp: Group = field(default_factory=Group)

    @property
    def replica(self) -> tuple[Group, Group, Group]:
        """The groups whose ranks work together on one example."""
        return self.bp, self.dap, self.stage

    @property
    def replica_size(self) -> int:
        return math.prod(group.size for group in self.replica)

    @property
    def leads_replica(self) -> bool:
        return all(group.rank == 0 for group in self.replica)

    def by_replica(self, values: Sequence[T]) -> list[Sequence[T]]:
        """From a value for each rank of the world to those of each replica, whose leader's comes first."""
        return [values[start : start + self.replica_size] for start in range(0, len(values), self.replica_size)]

    def gather_in_replica(self, value: T) -> list[T]:
        values = [value]
        for group in self.replica:
            values = [x for part in group.all_gather_objects(values) for x in part]
        return values

    def replica_also_gave_up(self, seconds: float) -> bool:
        """For a rank that abandons a pass: whether its partners did so at the same place, and all can go on."""
        place = f"gave_up/{self.dp.rank}/{[group.collectives for group in self.replica]}"
        return self.replica_size == 1 or all_arrive(place, self.replica_size, seconds)

    @property
    def degrees(self) -> Degrees:
        return Degrees(self.dp.size, self.stage.size, self.dap.size, self.bp.size)

    def __str__(self) -> str:
        return str(self.degrees)


def init_mesh(dap_degree: int = 1, bp_degree: int = 1, stage_degree: int = 1) -> Mesh:
    """Join the launcher's ranks on the current device. Data parallelism takes the ranks that are left."""
    degrees = Degrees.over(world_size := dist.get_world_size(), dap_degree, bp_degree, stage_degree)
    if world_size == 1:
        return Mesh()
    world, grid = join_world(), np.arange(world_size).reshape(degrees)
    lines = (np.moveaxis(grid, axis, -1).reshape(-1, size).tolist() for axis, size in enumerate(grid.shape))
    return Mesh(world, *(split_world(world, partition) for partition in lines))
