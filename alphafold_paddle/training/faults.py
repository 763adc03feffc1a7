"""What a run puts up with, and where it stops: chains that cannot be read or do not fit, and steps not finite."""

import logging
from collections.abc import Callable

from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.training.causes import memory_advice
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.progress import Progress
from alphafold_paddle.training.results import StepResult

logger = logging.getLogger(__name__)


class FaultCounter:
    def __init__(self, job: Job, progress: Progress, save_batch: Callable[[], str]) -> None:
        """`save_batch` keeps the last step for replay, and says where."""
        self.job, self.train, self.progress, self.save_batch = job, job.train, progress, save_batch
        self.filtered: set[str] = set()  # predictions of low confidence

    def note(self, result: StepResult) -> None:
        """Name each new fault, and raise once there are too many. All ranks do so at the same step."""
        self._note_rejections(result)
        progress = self.progress
        if result.too_large:
            logger.warning(f"Step {result.step} goes without {listing(result.too_large)}: out of memory")
        progress.skipped_steps += result.skipped
        if result.overflowed:  # no fault: that is how the scale is found
            logger.info(f"Step {result.step} is skipped: fp16 overflowed, so the loss scale is {progress.loss_scale:g}")
            return
        progress.skipped_in_a_row = progress.skipped_in_a_row + 1 if result.skipped else 0
        if result.skipped and result.computed:
            culprits = listing(result.not_finite) or "the batch as a whole"
            logger.warning(f"Step {result.step} is skipped: the loss or gradient of {culprits} is not finite")
        if progress.skipped_in_a_row > self.train.max_skipped_steps:
            count = f"{progress.skipped_in_a_row} steps in a row"
            limit = f"train.max_skipped_steps is {self.train.max_skipped_steps}"
            if not result.computed:
                raise UserError(f"{count} ran out of memory, and {limit}: {memory_advice(self.job)}")
            raise UserError(
                f"{count} were not finite, and {limit}: lower the learning rate, or check the examples named above. "
                + self.save_batch()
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
