"""Writing checkpoints in the background. The loop waits only for a copy of the buffers."""

import functools
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict

from alphafold_paddle.arrays import Array
from alphafold_paddle.training.checkpoints.shelf import Shelf
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.progress import Progress
from alphafold_paddle.training.record import describe
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.weights.checkpoint import Checkpoint, write_checkpoint
from alphafold_paddle.weights.helixfold import to_unfused
from alphafold_paddle.weights.loading import save_weights

logger = logging.getLogger(__name__)


class Saver:
    """Every rank holds the same state, so the first alone writes. A failure is raised by the next call."""

    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.job, self.trainer, self.shelf = job, trainer, Shelf(job.flags.model_dir)
        self._description = describe(job, trainer)
        self._writes = trainer.mesh.world.rank == 0
        self._thread = ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []

    def save(self, progress: Progress) -> None:
        """The state after `progress.step`, unless the folder has that step already."""
        if not self._writes:
            return
        self.wait()  # one copy in memory at a time
        if progress.step not in self.shelf.contents():
            buffers = {name: buffer.numpy() for name, buffer in self.trainer.optimizer.buffers.items()}
            state = {"progress": asdict(progress), "updates": self.trainer.optimizer.updates, **self._description}
            self._start(functools.partial(self._write, progress.step, state, buffers))

    def prune(self, progress: Progress) -> None:
        """With `keep_last`, remove all but the newest steps and the best; after any save that is under way."""
        if self._writes and (count := self.job.flags.keep_last):
            kept = {progress.best_step}
            self._start(lambda: self._remove_old(count, kept))

    def check(self) -> None:
        """Raise the failure of a save that has ended."""
        while self._pending and self._pending[0].done():
            self._pending.pop(0).result()

    def wait(self) -> None:
        while self._pending:
            self._pending.pop(0).result()

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def _start(self, work: Callable[[], None]) -> None:
        self._pending.append(self._thread.submit(work))

    def _write(self, step: int, state: dict, buffers: dict[str, Array]) -> None:
        values = {name: self.trainer.flat.unpack(buffer) for name, buffer in buffers.items()}
        tensors = {name: to_unfused(arrays) for name, arrays in values.items()}
        write_checkpoint(self.shelf.checkpoint(step), Checkpoint(state, tensors))
        save_weights(self.trainer.model, self.shelf.weights(step), step, values["weights"])
        logger.info(f"Saved {self.shelf.checkpoint(step)} and {self.shelf.weights(step).name}")

    def _remove_old(self, count: int, kept: set[int | None]) -> None:
        # Only whole checkpoints count, and only they are removed: bare weights are not ours.
        steps = [step for step in self.shelf.contents() if self.shelf.checkpoint(step).is_dir()]
        for step in steps[:-count]:
            if step not in kept:
                self.shelf.remove(step)
