"""What a run has done so far, apart from its buffers. All ranks keep it alike, and a checkpoint holds it."""

import math
from dataclasses import dataclass, field

from alphafold_paddle.training.results import EvaluationResult, StepResult


@dataclass
class Progress:
    step: int  # the last that was finished
    schedule_offset: int = 0  # the schedule's position, less the step's number
    loss_scale: float = 1.0
    steps_at_scale: int | None = None  # None until a step in fp16, which alone scales its loss
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    failed: list[str] = field(default_factory=list)  # chains that could not be read
    best_metric: str | None = None
    best_step: int | None = None
    best_score: float | None = None
    plateau_cuts: int = 0
    plateau_best: float | None = None  # negated if lower is better
    plateau_waited: int = 0  # evaluations since it was reached, or since the last cut
    plateau_step: int = -1  # of the last that was counted, which a resumed run takes again

    def note_step(self, result: StepResult, growth_steps: int) -> None:
        """The loss scale is halved by an overflow, and doubled after so many steps without one."""
        self.step = result.step
        if result.loss_scale is None:
            return
        self.loss_scale, self.steps_at_scale = result.loss_scale, (self.steps_at_scale or 0) + (not result.skipped)
        if result.overflowed:
            self.loss_scale, self.steps_at_scale = max(result.loss_scale / 2, 1.0), 0
        elif self.steps_at_scale >= growth_steps:
            self.loss_scale, self.steps_at_scale = result.loss_scale * 2, 0

    def note_evaluation(self, result: EvaluationResult, metric: str | None) -> None:
        if (merit := _merit(result, metric)) is not None and metric:
            sign = _sign(metric)
            if self.best_score is None or merit > sign * self.best_score:
                self.best_metric, self.best_step, self.best_score = metric, result.step, sign * merit

    def note_plateau(self, result: EvaluationResult, metric: str | None, patience: int) -> None:
        if (merit := _merit(result, metric)) is None or result.step <= self.plateau_step:
            return
        self.plateau_step, self.plateau_waited = result.step, self.plateau_waited + 1
        if self.plateau_best is None or merit > self.plateau_best:
            self.plateau_best, self.plateau_waited = merit, 0
        elif self.plateau_waited >= patience:
            self.plateau_cuts, self.plateau_waited = self.plateau_cuts + 1, 0


def _sign(metric: str) -> int:
    return 1 if metric.endswith("/max") else -1


def _merit(result: EvaluationResult, metric: str | None) -> float | None:
    """Higher is better. `metric` is `split/key/min` or `split/key/max`; None if `result` has no such score."""
    if metric is None:
        return None
    split, key, _ = metric.rsplit("/", 2)
    score = result.summary.get(key, math.nan) if result.split == split else math.nan
    return _sign(metric) * score if math.isfinite(score) else None
