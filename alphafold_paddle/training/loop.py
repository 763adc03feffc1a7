"""The step-driven loop."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from alphafold_paddle.cluster import mailbox
from alphafold_paddle.data.examples import Example
from alphafold_paddle.errors import Failure, Stopped, UserError
from alphafold_paddle.training.batches import Batches
from alphafold_paddle.training.causes import explained
from alphafold_paddle.training.checkpoints.saver import Saver
from alphafold_paddle.training.dry_run import dry_run
from alphafold_paddle.training.evaluation import Evaluator
from alphafold_paddle.training.faults import FaultCounter
from alphafold_paddle.training.garbage import collecting_on_schedule
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.loggers import Logger, open_loggers
from alphafold_paddle.training.ranks import require_same_weights
from alphafold_paddle.training.record import write_status
from alphafold_paddle.training.replay import save_for_replay
from alphafold_paddle.training.schedules import next_loss_scale, next_rates, plateau_metric
from alphafold_paddle.training.startup import Start, prepare_folders, started
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.training.step_timeout import LONGER, StepTimeout, step_timeout
from alphafold_paddle.training.stopping import StopRequests
from alphafold_paddle.training.tracing import Tracer
from ppfleetx_ext.meeting import Unreachable

logger = logging.getLogger(__name__)


def run(job: Job) -> Trainer:
    """Train, or with `only_test` evaluate, as one of several ranks or alone.

    A run that is asked to stop saves its state and raises `Stopped`.
    """
    deadline = None if job.flags.max_minutes is None else time.monotonic() + 60 * job.flags.max_minutes
    stopped_by = None
    with explained(job), _naming_unreachable_ranks(), started(job) as begun, step_timeout(begun) as timeout:
        if job.flags.only_test:
            _only_test(begun, timeout)
        elif job.flags.dry_run:
            if job.flags.step_timeout:
                logger.info("--step_timeout does not limit a dry run")
            dry_run(begun)
        else:
            stopped_by = _Loop(begun, StopRequests(begun.trainer.mesh.world, deadline), timeout).run()
    if stopped_by:
        advice = "--resume goes on from there" if job.flags.save_step else "saving is turned off"
        raise Stopped(f"{stopped_by} after step {begun.progress.step}; {advice}")
    return begun.trainer


@contextmanager
def _naming_unreachable_ranks() -> Iterator[None]:
    try:
        yield
    except Unreachable as error:
        raise Failure(str(error)) from error


def _only_test(begun: Start, timeout: StepTimeout) -> None:
    job, trainer = begun.job, begun.trainer
    step = begun.progress.step if begun.origin else job.flags.start_step
    with open_loggers(job, trainer, steps=None) as log:
        for result in Evaluator(job, trainer, lambda: timeout.begin(f"evaluating a chain at step {step}"))(step):
            log.evaluation(result)
        timeout.end()


class _Loop:
    def __init__(self, begun: Start, stop: StopRequests, timeout: StepTimeout) -> None:
        self.begun, self.stop, self.timeout = begun, stop, timeout
        job, trainer, progress = self.job, self.trainer, self.progress = begun.job, begun.trainer, begun.progress
        self.flags, self.batches = job.flags, Batches(job, trainer)
        trainer.score_every = self.flags.log_step
        self.steps = range(progress.step + 1, self.batches.end)
        self.saver, self.evaluator = Saver(job, trainer), Evaluator(job, trainer, self._before_chain)
        self.faults = FaultCounter(job, progress, lambda: save_for_replay(job, trainer, progress, self.batches.maker))

    def run(self) -> str | None:
        """Returns what stopped the run, if it did not reach its end."""
        steps, progress = self.steps, self.progress
        if not steps and not self.begun.origin:
            logger.warning(f"Nothing to do: the run starts at step {steps.start}, and ends before step {steps.stop}")
            return None
        # A checkpoint is saved before its step's evaluation, which the earlier run may not have finished.
        owed = self.begun.resumes_step and self._is_due(progress.step, self.flags.eval_step)
        owed = owed or (self.flags.eval_first and not self.begun.resumes_step)
        self.timeout.begin(f"preparing for step {steps.start}")
        prepare_folders(self.begun, redo_evaluation=owed)
        try:
            with self.stop.listening():
                mailbox.Mailbox.of_this_process().post(mailbox.TRAINING)
                self._set_status("running")
                self._train(owed)
        except Stopped as stopped:
            self._set_status("stopped")
            return str(stopped)
        except Exception:
            with suppress(UserError):  # the disk may be full, and the first error says more
                self._set_status("failed")
            raise
        self._set_status("finished")
        logger.info(
            f"Finished step {progress.step}. Skipped steps: {progress.skipped_steps}, unreadable chains: "
            f"{len(progress.failed)}. The metrics are in {self.flags.log_dir / 'metrics.jsonl'}"
        )
        return None

    def _train(self, evaluate_first: bool) -> None:
        if self.steps:
            logger.info(f"Training steps {self.steps[0]} to {self.steps[-1]}")
        with (
            closing(self.saver),
            closing(self.batches.load(self.steps)) as examples,
            open_loggers(self.job, self.trainer, self.steps) as log,
            collecting_on_schedule() as collect_garbage,
            closing(Tracer(self.flags, self.steps, self.trainer.mesh.world.rank)) as tracer,
        ):
            try:
                if evaluate_first:
                    self._evaluate(log)
                for step in self.steps:
                    # The first step compiles kernels and starts workers, and the last traced one writes the trace.
                    self.timeout.begin(f"step {step}", LONGER if step == self.steps[0] or step in tracer.steps else 1)
                    with tracer.around(step):
                        self._step(step, examples, log)
                    collect_garbage(step)
                self._finish_saving()
            except Stopped:
                # An unfinished step has changed only the gradient, so the buffers are still the last step's.
                if self.flags.save_step and self.progress.step >= self.steps.start:
                    self._save()
                    self.saver.prune(self.progress)
                self._finish_saving()
                raise
            except Exception:
                self.timeout.begin_alone(f"ending after an error that followed step {self.progress.step}")
                raise

    def _step(self, step: int, examples: Iterator[Example], log: Logger) -> None:
        flags, trainer, progress = self.flags, self.trainer, self.progress
        lr, scale = next_rates(trainer.train, progress), next_loss_scale(trainer.train, progress, flags.precision)
        result = trainer.step(step, self._unless_stopped(examples), flags.local_batch, lr, scale)
        progress.note_step(result, trainer.train.loss_scale.growth_steps)
        log.step(result)
        self.faults.note(result)
        if saves := self._is_due(step, flags.save_step):
            self._save()
        elif self._is_due(step, flags.drift_step):
            require_same_weights(trainer.optimizer.weights, trainer.mesh, step)
        if self._is_due(step, flags.eval_step):
            self._evaluate(log)
        if saves:
            self.saver.prune(progress)
        self.saver.check()

    def _is_due(self, step: int, interval: int) -> bool:
        return interval > 0 and (step % interval == 0 or step == self.steps.stop - 1)

    def _unless_stopped(self, examples: Iterator[Example]) -> Iterator[Example]:
        """The launcher kills 30 s after its signal, and a whole step may take longer: ask before each example."""
        for example in examples:
            self.stop.check()
            yield example

    def _evaluate(self, log: Logger) -> None:
        train = self.job.train
        for result in self.evaluator(self.progress.step):
            log.evaluation(result)
            if self.progress.step >= 0:  # the state before step 0 has no checkpoint's name
                self.progress.note_evaluation(result, self.flags.keep_best)
                self.progress.note_plateau(result, plateau_metric(train), train.optimizer.plateau.patience)
        if self.flags.save_step and self.progress.best_step == self.progress.step:
            self._save()

    def _before_chain(self) -> None:
        self.timeout.begin(f"evaluating a chain after step {self.progress.step}")
        self.stop.check()

    def _save(self) -> None:
        self.timeout.begin(f"saving step {self.progress.step}")
        self.saver.save(self.progress)

    def _finish_saving(self) -> None:
        """The last save has a limit too. The uploads that may follow it have none, as the run's work is safe."""
        self.timeout.begin(f"saving step {self.progress.step}")
        self.saver.wait()
        self.timeout.end()

    def _set_status(self, status: str) -> None:
        if self.trainer.mesh.world.rank == 0:
            write_status(self.flags.log_dir, status, self.progress.step)
