"""The step-driven loop."""

import logging
import time
from collections.abc import Generator, Iterator
from contextlib import closing

from alphafold_paddle.data.examples import Example, ExampleMaker
from alphafold_paddle.data.loader import load_examples
from alphafold_paddle.data.sampler import LoopedSampler
from alphafold_paddle.errors import Stopped, UserError
from alphafold_paddle.training.checkpoints.saver import Saver
from alphafold_paddle.training.evaluation import Evaluator
from alphafold_paddle.training.faults import FaultCounter
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.loggers import Logger, open_loggers
from alphafold_paddle.training.optimizer import learning_rate
from alphafold_paddle.training.startup import Start, prepare_folders, start
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.training.stopping import StopRequests
from ppfleetx_ext.meeting import RankLost
from ppfleetx_ext.scg import LayoutError
from ppfleetx_ext.transport import leave_world

logger = logging.getLogger(__name__)


def run(job: Job) -> Trainer:
    """Train, or with `only_test` evaluate, as one of the launcher's ranks or alone.

    A run that is asked to stop saves its state and raises `Stopped`.
    """
    deadline = None if job.flags.max_minutes is None else time.monotonic() + 60 * job.flags.max_minutes
    try:
        begun = start(job)
        job, trainer = begun.job, begun.trainer
        if job.flags.only_test:
            step = begun.progress.step if begun.origin else job.flags.start_step
            with open_loggers(job.flags, trainer.mesh, steps=None) as log:
                for result in Evaluator(job, trainer)(step):
                    log.evaluation(result)
            leave_world(trainer.mesh.world)
        else:
            _Loop(begun, StopRequests(trainer.mesh.world, deadline)).run()
    except (LayoutError, RankLost) as error:
        raise UserError(str(error)) from error
    return trainer


class _Loop:
    def __init__(self, begun: Start, stop: StopRequests) -> None:
        self.begun, self.stop = begun, stop
        self.job, self.trainer, self.progress = begun.job, begun.trainer, begun.progress
        self.flags, dataset, replicas = self.job.flags, self.job.dataset, self.trainer.mesh.dp.size
        assert dataset.train is not None
        self.sampler = LoopedSampler(
            dataset.train,
            dataset.distill,
            self.job.train.distill_prob,
            self.trainer.seed,
            replicas * self.flags.local_batch,
        )
        epochs = self.flags.train_epochs
        end = self.flags.train_step if epochs is None else self.sampler.steps_for_epochs(epochs)
        self.steps = range(self.progress.step + 1, end)
        self.saver, self.evaluator = Saver(self.job, self.trainer), Evaluator(self.job, self.trainer, stop.check)

    def run(self) -> None:
        steps, progress = self.steps, self.progress
        # A checkpoint is saved before its step's evaluation, which the earlier run may not have finished.
        owed = self.begun.resumes_step and self._is_due(progress.step, self.flags.eval_step)
        if not steps and not self.begun.origin:
            logger.warning(f"Nothing to do: the run starts at step {steps.start}, and ends before step {steps.stop}")
        else:
            prepare_folders(self.begun, redo_evaluation=owed)
            with self.stop.listening():
                try:
                    self._train(owed)
                except Stopped as stopped:
                    leave_world(self.trainer.mesh.world)
                    raise Stopped(f"{stopped} after step {progress.step}; --resume goes on from there") from None
            logger.info(
                f"Finished step {progress.step}. Skipped steps: {progress.skipped_steps}, unreadable chains: "
                f"{len(progress.failed)}. The metrics are in {self.flags.log_dir / 'metrics.jsonl'}"
            )
        leave_world(self.trainer.mesh.world)

    def _train(self, evaluate_first: bool) -> None:
        flags, progress, faults = self.flags, self.progress, FaultCounter(self.job.train, self.progress)
        if self.steps:
            logger.info(f"Training steps {self.steps[0]} to {self.steps[-1]}")
        with (
            closing(self._examples()) as examples,
            open_loggers(flags, self.trainer.mesh, self.steps) as log,
            closing(self.saver),
        ):
            try:
                if evaluate_first:
                    self._evaluate(log)
                for step in self.steps:
                    lr = learning_rate(self.job.train.optimizer, step + progress.schedule_offset)
                    result = self.trainer.step(step, self._unless_stopped(examples), flags.local_batch, lr)
                    progress.step = step
                    log.step(result)
                    faults.note(result)
                    if self._is_due(step, flags.save_step):
                        self.saver.save(progress)
                    if self._is_due(step, flags.eval_step):
                        self._evaluate(log)
                    if self._is_due(step, flags.save_step):
                        self.saver.prune(progress)
                    self.saver.check()
            except Stopped:
                # An unfinished step has changed only the gradient, so the buffers are still the last step's.
                if flags.save_step and progress.step >= self.steps.start:
                    self.saver.save(progress)
                    self.saver.prune(progress)
                raise

    def _is_due(self, step: int, interval: int) -> bool:
        return interval > 0 and (step % interval == 0 or step == self.steps.stop - 1)

    def _examples(self) -> Generator[Example, None, None]:
        count, replica = self.flags.local_batch, self.trainer.mesh.dp.rank
        places = ((step, slot) for step in self.steps for slot in range(replica * count, (replica + 1) * count))
        return load_examples(
            ExampleMaker(self.sampler, self.job.config, self.job.train), places, self.flags.num_workers
        )

    def _unless_stopped(self, examples: Iterator[Example]) -> Iterator[Example]:
        """The launcher kills 30 s after its signal, and a whole step may take longer: ask before each example."""
        for example in examples:
            self.stop.check()
            yield example

    def _evaluate(self, log: Logger) -> None:
        for result in self.evaluator(self.progress.step):
            log.evaluation(result)
            self.progress.note_evaluation(result, self.flags.keep_best)
        if self.flags.save_step and self.progress.best_step == self.progress.step:
            self.saver.save(self.progress)
