"""The lines of the console log."""

import logging

from alphafold_paddle.terminal import console
from alphafold_paddle.training.loggers.base import Logger
from alphafold_paddle.training.loggers.helixfold import StepLine, csv_lines, named_scores, renamed
from alphafold_paddle.training.results import EvaluationResult, StepResult

logger = logging.getLogger(__name__)


class LogLines(Logger):
    def __init__(self, every: int, in_full: bool) -> None:
        """`in_full` adds what HelixFold prints of an evaluation for scripts to read."""
        self.every, self.in_full, self.step_line = every, in_full, StepLine()

    def step(self, result: StepResult) -> None:
        line = self.step_line(result)
        if self.every and result.step % self.every == 0:
            logger.info(line)

    def evaluation(self, result: EvaluationResult) -> None:
        for index, chain in enumerate(result.chains):
            if chain.skipped_because:
                logger.warning(f"{result.split}: {chain.name} is not scored: {chain.skipped_because}")
            elif self.in_full:
                scores = _rounded(renamed(chain.scores))
                logger.info(f"[TMScore] {chain.name} {chain.depth} {chain.length} {scores}")
                logger.info(f"Test_step: {index} loss: {_rounded({'loss': chain.scores['loss']})}")
        scores = named_scores(result) if self.in_full else renamed(result.summary)
        logger.info(f"step:{result.step} {result.split}:{_rounded(scores)}")
        if self.in_full and logger.isEnabledFor(logging.INFO):
            console.out(*csv_lines(result), sep="\n", highlight=False)


def _rounded(scores: dict[str, float]) -> dict[str, float]:
    return {name: round(value, 5) for name, value in scores.items()}
