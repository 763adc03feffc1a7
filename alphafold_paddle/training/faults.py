"""What a run puts up with, and where it stops: chains that cannot be read, and steps that are not finite."""

import logging

from ml_collections import ConfigDict

from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.training.results import StepResult
from ppfleetx_ext.scg import Mesh

logger = logging.getLogger(__name__)


class FaultCounter:
    def __init__(self, train: ConfigDict) -> None:
        self.train = train
        self.failed: set[str] = set()  # chains that could not be read
        self.filtered: set[str] = set()  # predictions of low confidence
        self.skipped_steps = 0
        self.skipped_in_a_row = 0

    def note(self, result: StepResult) -> None:
        """Name each new fault, and raise once there are too many. All ranks do so at the same step."""
        for example in result.examples:
            for rejection in example.rejections:
                seen = self.failed if rejection.failed else self.filtered
                if rejection.name in seen:
                    continue
                seen.add(rejection.name)
                if rejection.failed:
                    count = f"{len(seen)} failed so far"
                    logger.warning(f"Step {result.step}: replaced {rejection.name} ({count}): {rejection.reason}")
                else:
                    logger.info(f"Step {result.step}: passed over {rejection.name}: {rejection.reason}")
        if len(self.failed) > self.train.max_failed_examples:
            raise UserError(
                f"{len(self.failed)} chains could not be read, and train.max_failed_examples is "
                f"{self.train.max_failed_examples}: {listing(sorted(self.failed))}"
            )

        self.skipped_in_a_row = self.skipped_in_a_row + 1 if result.skipped else 0
        if result.skipped:
            self.skipped_steps += 1
            culprits = listing(e.name for e in result.examples if not e.finite) or "the batch as a whole"
            logger.warning(f"Step {result.step} is skipped: the loss or gradient of {culprits} is not finite")
        if self.skipped_in_a_row > self.train.max_skipped_steps:
            raise UserError(
                f"{self.skipped_in_a_row} steps in a row were not finite, and train.max_skipped_steps is "
                f"{self.train.max_skipped_steps}: lower the learning rate, or check the examples named above"
            )


def require_same_chain(name: str | None, mesh: Mesh) -> None:
    """The ranks of a replica each read the chain. If a read fails on one alone, their shards would not fit."""
    for group in (mesh.bp, mesh.dap):
        if len(set(names := group.all_gather_objects(name))) > 1:
            found = ", ".join(f"rank {rank}: {name or 'none'}" for rank, name in zip(group.ranks, names, strict=True))
            raise UserError(f"ranks that share a chain read different ones ({found}): do all see the same files?")
