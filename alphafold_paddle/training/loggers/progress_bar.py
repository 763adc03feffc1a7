"""The progress bar, for runs on a terminal."""

from collections import deque

from rich import progress

from alphafold_paddle.terminal import console
from alphafold_paddle.training.loggers.base import Logger
from alphafold_paddle.training.loggers.helixfold import Means
from alphafold_paddle.training.results import EvaluationResult, StepResult

_WINDOW = 20  # steps; one example's loss jumps about too much to be read


class ProgressBar(Logger):
    def __init__(self, steps: range) -> None:
        self.bar = progress.Progress(
            progress.MofNCompleteColumn(),
            progress.BarColumn(None),
            progress.TextColumn("{task.description}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=console,
            refresh_per_second=2,
            speed_estimate_period=3600,  # a full-size step on a CPU takes minutes
        )
        self.task = self.bar.add_task("", total=steps.stop, completed=steps.start)
        self.recent: deque[dict[str, float]] = deque(maxlen=_WINDOW)
        self.shown = dict.fromkeys(("loss", "train", "valid", "speed"), "")
        self.bar.start()

    def step(self, result: StepResult) -> None:
        self.recent.append({"loss": result.terms["loss"], "seconds": 1 / result.speed["examples_per_second"]})
        means = Means()
        for values in self.recent:
            means.add(values)
        self.shown |= {"loss": f"loss {means['loss']:.2f}", "speed": f"{1 / means['seconds']:.3g} examples/s"}
        if "lddt_ca" in result.scores:
            self.shown["train"] = f"lDDT-CA {result.scores['lddt_ca']:.2f}"
        self._show(advance=1)

    def evaluation(self, result: EvaluationResult) -> None:
        if result.split == "valid":
            self.shown["valid"] = f"valid{'' if self.shown['train'] else ' lDDT-CA'} {result.summary['lddt_ca']:.2f}"
            self._show(advance=0)

    def close(self) -> None:
        self.bar.stop()

    def _show(self, advance: int) -> None:
        self.bar.update(self.task, advance=advance, description="  ".join(filter(None, self.shown.values())))
