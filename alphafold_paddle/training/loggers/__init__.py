"""Where results go: the console on every rank and, from the first, files, TensorBoard and Weights & Biases."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from alphafold_paddle.terminal import console
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.loggers.base import Logger, Loggers
from alphafold_paddle.training.loggers.lines import LogLines
from alphafold_paddle.training.loggers.metrics_file import MetricsFile, TimingsFile
from alphafold_paddle.training.loggers.progress_bar import ProgressBar
from alphafold_paddle.training.loggers.tables import Tables
from alphafold_paddle.training.loggers.tensorboard import TensorBoard
from alphafold_paddle.training.loggers.weights_and_biases import WeightsAndBiases
from alphafold_paddle.training.record import describe
from alphafold_paddle.training.step import Trainer

__all__ = ["Logger", "open_loggers"]


@contextmanager
def open_loggers(job: Job, trainer: Trainer, steps: range | None) -> Iterator[Logger]:
    """`steps` are those that will be trained; None where there is only an evaluation."""
    flags, mesh = job.flags, trainer.mesh
    with ExitStack() as stack:
        loggers: list[Logger] = []

        def add(logger: Logger) -> None:
            loggers.append(stack.enter_context(closing(logger)))

        if mesh.world.rank == 0 and not flags.dry_run:
            if flags.wandb_project:
                add(WeightsAndBiases(flags, describe(job, trainer)))
            add(MetricsFile(flags.log_dir / "metrics.jsonl"))
            add(Tables(flags.log_dir))
            if steps is not None:
                add(TimingsFile(flags.log_dir / "timings.jsonl"))
                add(TensorBoard(flags.tensorboard_dir, flags.log_step, steps))
        if steps and mesh.world.rank == 0 and console.is_terminal:
            add(ProgressBar(steps))
            add(LogLines(every=flags.log_step, in_full=False))  # a line a step would bury the bar
        else:
            add(LogLines(every=1, in_full=True))
        yield Loggers(loggers)
