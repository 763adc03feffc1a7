"""A line for each step and each evaluated set, on disk as soon as it is known.

`metrics.jsonl` is a function of the seed, so that two runs can be compared line by line. `timings.jsonl` has the rest.
"""

import json
import math
from pathlib import Path
from typing import Any

from alphafold_paddle.errors import writing
from alphafold_paddle.training.loggers.base import Logger
from alphafold_paddle.training.results import EvaluationResult, StepResult


class _JsonLines(Logger):
    def __init__(self, path: Path) -> None:
        self.path = path
        with writing(path, "the metrics"), path.open("ab+") as file:
            # A run that was killed may have left half a line.
            if file.tell() and (file.seek(-1, 2), file.read(1))[1] != b"\n":
                file.write(b"\n")

    def _write(self, line: dict[str, Any]) -> None:
        """JSON has no NaN, so a number that is not finite is written as null."""
        line = {key: None if isinstance(x, float) and not math.isfinite(x) else x for key, x in line.items()}
        with writing(self.path, "the metrics"), self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")


class MetricsFile(_JsonLines):
    def step(self, result: StepResult) -> None:
        examples = result.examples
        line = {
            "split": "train",
            "step": result.step,
            **result.terms,
            **result.scores,
            "grad_norm": result.grad_norm,
            **result.rates,
            "num_recycle": examples[0].num_recycle,
            "examples": [example.name for example in examples],
        }
        if failed := [rejection.name for e in examples for rejection in e.rejections if rejection.failed]:
            line["failed_examples"] = failed
        if result.too_large:
            line["out_of_memory"] = result.too_large
        if result.skipped:
            line |= {"skipped": True, "not_finite": result.not_finite}
        self._write(line)

    def evaluation(self, result: EvaluationResult) -> None:
        self._write({"split": result.split, "step": result.step, **result.summary})


class TimingsFile(_JsonLines):
    def step(self, result: StepResult) -> None:
        self._write({"split": "train", "step": result.step, **result.seconds, **result.speed})
