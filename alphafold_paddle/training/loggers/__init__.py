"""Where results go: the console on every rank and, from the first, `metrics.jsonl`, tables and TensorBoard."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from alphafold_paddle.config.flags import Flags
from alphafold_paddle.terminal import console
from alphafold_paddle.training.loggers.base import Logger, Loggers
from alphafold_paddle.training.loggers.lines import LogLines
from alphafold_paddle.training.loggers.metrics_file import MetricsFile
from alphafold_paddle.training.loggers.progress_bar import ProgressBar
from alphafold_paddle.training.loggers.tables import Tables
from alphafold_paddle.training.loggers.tensorboard import TensorBoard
from ppfleetx_ext.scg import Mesh

__all__ = ["Logger", "open_loggers"]


@contextmanager
def open_loggers(flags: Flags, mesh: Mesh, steps: range | None) -> Iterator[Logger]:
    """`steps` are those that will be trained; None where there is only an evaluation."""
    with ExitStack() as stack:
        loggers: list[Logger] = []

        def add(logger: Logger) -> None:
            loggers.append(stack.enter_context(closing(logger)))

        if mesh.world.rank == 0 and not flags.dry_run:
            add(MetricsFile(flags.log_dir / "metrics.jsonl"))
            add(Tables(flags.log_dir))
            if steps is not None:
                add(TensorBoard(flags.tensorboard_dir, flags.log_step, steps))
        if steps and mesh.world.rank == 0 and console.is_terminal:
            add(ProgressBar(steps))
            add(LogLines(every=flags.log_step, in_full=False))  # a line a step would bury the bar
        else:
            add(LogLines(every=1, in_full=True))
        yield Loggers(loggers)
