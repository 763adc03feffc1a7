"""The settings of `prepare`. `cli.prepare` gives each a flag and its help."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Preparation:
    out: Path
    structures: Path | None = None
    alignments: Path | None = None
    manifest: Path | None = None
    data_config: Path | None = None  # a dataset in HelixFold's layout
    distill: Path | None = None
    distill_alignments: Path | None = None
    single_sequence: bool = False
    num_workers: int | None = None

    templates: Path | None = None  # by default `structures`
    max_templates: int = 20
    max_template_date: str = "2018-04-30"
    keep_duplicate_templates: bool = False

    max_resolution: float = 9.0
    max_one_residue: float = 0.8
    min_mean_plddt: float = 50.0

    clusters: str = "auto"  # or mmseqs, builtin, or a cluster file
    valid_size: float = 0.05  # below 1 a share of the clusters, and otherwise their number
    test_size: float = 0.0
    valid_after: str | None = None  # a date takes the place of the size
    test_after: str | None = None
    seed: int = 0
