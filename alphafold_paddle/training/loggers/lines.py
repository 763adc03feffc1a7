"""The lines of the console log."""

import logging

from alphafold_paddle.training.loggers.base import Logger
from alphafold_paddle.training.loggers.helixfold import StepLine, named_scores
from alphafold_paddle.training.results import EvaluationResult, StepResult

logger = logging.getLogger(__name__)


class LogLines(Logger):
    def __init__(self, every: int) -> None:
        self.every, self.step_line = every, StepLine()

    def step(self, result: StepResult) -> None:
        line = self.step_line(result)
        if self.every and result.step % self.every == 0:
            logger.info(line)

    def evaluation(self, result: EvaluationResult) -> None:
        for chain in result.chains:
            if chain.skipped_because:
                logger.warning(f"{result.split}: {chain.name} is not scored: {chain.skipped_because}")
        scores = {name: round(value, 5) for name, value in named_scores(result).items()}
        logger.info(f"step:{result.step} {result.split}:{scores}")
