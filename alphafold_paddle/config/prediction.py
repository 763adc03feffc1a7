"""The settings of `predict`. `cli.predict` gives each a flag and its help."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Prediction:
    inputs: Sequence[Path]
    weights: Path
    out: Path
    alignments: Path | None = None
    templates: Path | None = None
    max_template_date: str = "9999-12-31"
    model_name: str | None = None
    set: Sequence[str] = ()
    live: bool = False  # a checkpoint's own weights, and not their average

    seed: int = 0
    num_seeds: int = 1
    num_ensemble: int = 1
    num_recycle: int | None = None  # by default the model's
    recycle_tolerance: float = 0.0

    device: str = "auto"
    precision: str = "fp32"
    amp_level: str = "O2"
    kernels: str = "auto"
    dap_degree: int = 1
