"""The progress bar, for runs on a terminal."""

from rich import progress

from alphafold_paddle.terminal import console
from alphafold_paddle.training.loggers.base import Logger
from alphafold_paddle.training.results import EvaluationResult, StepResult


class ProgressBar(Logger):
    def __init__(self, steps: range) -> None:
        self.bar = progress.Progress(
            progress.TextColumn("step"),
            progress.MofNCompleteColumn(),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[loss]}  {task.fields[score]}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            refresh_per_second=2,
            speed_estimate_period=3600,  # a full-size step on a CPU takes minutes
        )
        self.task = self.bar.add_task("", total=steps.stop, completed=steps.start, loss="", score="")
        self.bar.start()

    def step(self, result: StepResult) -> None:
        self.bar.update(self.task, advance=1, loss=f"loss {result.terms['loss']:.3f}")

    def evaluation(self, result: EvaluationResult) -> None:
        if result.split == "valid":
            self.bar.update(self.task, score=f"valid lDDT-CA {result.summary['lddt_ca']:.3f}")

    def close(self) -> None:
        self.bar.stop()
