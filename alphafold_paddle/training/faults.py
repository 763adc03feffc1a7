"""What a run puts up with, and where it stops: chains that cannot be read, and steps that are not finite."""

import logging

from ml_collections import ConfigDict

from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.training.progress import Progress
from alphafold_paddle.training.results import StepResult
from ppfleetx_ext.scg import Mesh

logger = logging.getLogger(__name__)


class FaultCounter:
    def __init__(self, train: ConfigDict, progress: Progress) -> None:
        self.train, self.progress = train, progress
        self.filtered: set[str] = set()  # predictions of low confidence

    def note(self, result: StepResult) -> None:
        """Name each new fault, and raise once there are too many. All ranks do so at the same step."""
        self._note_rejections(result)
        progress = self.progress
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if result.skipped else 0
        if result.skipped:
            progress.skipped_steps += 1
            culprits = listing(e.name for e in result.examples if not e.finite) or "the batch as a whole"
            logger.warning(f"Step {result.step} is skipped: the loss or gradient of {culprits} is not finite")
        if progress.skipped_in_a_row > self.train.max_skipped_steps:
            raise UserError(
                f"{progress.skipped_in_a_row} steps in a row were not finite, and train.max_skipped_steps is "
                f"{self.train.max_skipped_steps}: lower the learning rate, or check the examples named above"
            )

    def _note_rejections(self, result: StepResult) -> None:
        failed = self.progress.failed
        for rejection in (rejection for example in result.examples for rejection in example.rejections):
            name, reason = rejection.name, rejection.reason
            if rejection.failed and name not in failed:
                failed.append(name)
                logger.warning(f"Step {result.step}: replaced {name} ({len(failed)} failed so far): {reason}")
            elif not rejection.failed and name not in self.filtered:
                self.filtered.add(name)
                logger.info(f"Step {result.step}: passed over {name}: {reason}")
        if len(failed) > self.train.max_failed_examples:
            raise UserError(
                f"{len(failed)} chains could not be read, and train.max_failed_examples is "
                f"{self.train.max_failed_examples}: {listing(failed)}"
            )


def require_same_chain(name: str | None, mesh: Mesh) -> None:
    """The ranks of a replica each read the chain. If a read fails on one alone, their shards would not fit."""
    for group in (mesh.bp, mesh.dap):
        if len(set(names := group.all_gather_objects(name))) > 1:
            found = ", ".join(f"rank {rank}: {name or 'none'}" for rank, name in zip(group.ranks, names, strict=True))
            raise UserError(f"ranks that share a chain read different ones ({found}): do all see the same files?")
