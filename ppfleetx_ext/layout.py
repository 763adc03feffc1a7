"""What a model knows of parallelism. Its layers call these methods, and in `Layout()` they do nothing."""

from dataclasses import dataclass, field

from paddle import Tensor

from ppfleetx_ext import bp, collectives, dap
from ppfleetx_ext.scg import Mesh


@dataclass(frozen=True)
class Layout:
    """Activations are always sharded along their first axis."""

    mesh: Mesh = field(default_factory=Mesh)

    def padded(self, length: int) -> int:
        """The length that an axis must be padded to before it is sharded."""
        return length + -length % self.mesh.dap.size

    def my_range(self, shard_length: int) -> range:
        """The rows of the whole tensor that this rank's shard holds."""
        return range(self.mesh.dap.rank * shard_length, (self.mesh.dap.rank + 1) * shard_length)

    def shard(self, x: Tensor) -> Tensor:
        """This rank's rows of a whole tensor."""
        return self.mesh.dap.my_rows(x)

    def gather(self, x: Tensor) -> Tensor:
        """The whole tensor, to be combined with this rank's shard of another."""
        return collectives.all_gather(x, self.mesh.dap)

    def rows_to_columns(self, x: Tensor) -> Tensor:
        return dap.rows_to_columns(x, self.mesh.dap)

    def branches(self, state: Tensor, first: bp.FirstBranch, second: bp.SecondBranch) -> tuple[Tensor, Tensor]:
        return bp.run_branches(state, first, second, self.mesh.bp)

    def collect(self, x: Tensor) -> Tensor:
        """The whole tensor on every rank, where the layers that are split over BP and DAP end."""
        return collectives.collect(collectives.from_first(x, self.mesh.bp), self.mesh.dap)
