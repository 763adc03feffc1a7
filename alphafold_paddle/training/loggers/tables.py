"""Evaluations as CSV: each set's chains beside their structures, and all means so far in `valid.csv`."""

import json
from contextlib import suppress
from pathlib import Path

from alphafold_paddle.errors import reading
from alphafold_paddle.formats.tables import write_table
from alphafold_paddle.training.loggers.base import Logger
from alphafold_paddle.training.results import SCORES, EvaluationResult, structures_folder

_MEANS = ("step", "split", "sample_num", "skipped", *SCORES)


class Tables(Logger):
    """It comes after `MetricsFile`: `valid.csv` is made from that, and so holds each step once after a resume."""

    def __init__(self, log_dir: Path) -> None:
        self.log_dir = log_dir

    def evaluation(self, result: EvaluationResult) -> None:
        rows = [
            (chain.name, chain.length, chain.depth, *map(chain.scores.get, SCORES), chain.skipped_because)
            for chain in result.chains
        ]
        path = self.log_dir / structures_folder(result.split, result.step) / "scores.csv"
        write_table(path, ("name", "length", "depth", *SCORES, "skipped_because"), rows)

        means = []
        with reading(metrics := self.log_dir / "metrics.jsonl", "the metrics"), metrics.open("rb") as file:
            for line in file:
                if not line.startswith(b'{"split": "train"'):
                    with suppress(ValueError):  # half a line, which a killed run left
                        means.append([*map(json.loads(line).get, _MEANS)])
        write_table(self.log_dir / "valid.csv", _MEANS, means)
