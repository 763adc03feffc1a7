"""What a run has done so far, apart from its buffers. All ranks keep it alike, and a checkpoint holds it."""

import math
from dataclasses import dataclass, field

from alphafold_paddle.training.results import EvaluationResult


@dataclass
class Progress:
    step: int  # the last that was finished
    schedule_offset: int = 0  # the schedule's position, less the step's number
    loss_scale: float = 1.0  # fp32 and bf16 need none
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    failed: list[str] = field(default_factory=list)  # chains that could not be read
    best_metric: str | None = None
    best_step: int | None = None
    best_score: float | None = None

    def note_evaluation(self, result: EvaluationResult, metric: str | None) -> None:
        """`metric` is `split/key/min` or `split/key/max`."""
        if metric is None:
            return
        split, key, goal = metric.rsplit("/", 2)
        if result.split == split and math.isfinite(score := result.summary.get(key, math.nan)):
            sign = 1 if goal == "max" else -1
            if self.best_score is None or sign * score > sign * self.best_score:
                self.best_metric, self.best_step, self.best_score = metric, result.step, score
