"""What every logger answers to."""

from collections.abc import Sequence

from alphafold_paddle.training.results import EvaluationResult, StepResult


class Logger:
    def step(self, result: StepResult) -> None:
        """After each training step."""

    def evaluation(self, result: EvaluationResult) -> None:
        """After each set of an evaluation."""

    def close(self) -> None:
        """When the run ends, in whatever way."""


class Loggers(Logger):
    def __init__(self, loggers: Sequence[Logger]) -> None:
        self.loggers = loggers

    def step(self, result: StepResult) -> None:
        for logger in self.loggers:
            logger.step(result)

    def evaluation(self, result: EvaluationResult) -> None:
        for logger in self.loggers:
            logger.evaluation(result)
