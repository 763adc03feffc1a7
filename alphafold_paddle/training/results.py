"""What a step and an evaluation report. Every rank holds the same results."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from alphafold_paddle.data.examples import Rejection
from alphafold_paddle.metrics.scores import ACCURACY, VIOLATIONS

SCORES = (*ACCURACY, "plddt", "ptm", *VIOLATIONS, "loss")


def mean_scores(scores: Iterable[dict[str, float]]) -> dict[str, float]:
    """Each score's unweighted mean over the chains that have it."""
    found = list(scores)
    return {key: fmean(values) for key in SCORES if (values := [chain[key] for chain in found if key in chain])}


@dataclass(frozen=True)
class ExampleResult:
    name: str
    num_recycle: int
    terms: dict[str, float]  # before length scaling; `total` is the loss. Empty if memory ran out
    finite: bool  # its loss and its gradient
    rejections: list[Rejection]  # the chains that it took the place of
    scores: dict[str, float] = field(default_factory=dict)  # of its crop, at the steps that are scored
    flops: float = 0.0


@dataclass(frozen=True)
class StepResult:
    step: int
    examples: list[ExampleResult]  # the global batch, in slot order
    grad_norm: float  # before clipping
    lr: float
    skipped: bool
    seconds: dict[str, float]  # this rank's, by phase
    group_rates: dict[str, float] = field(default_factory=dict)  # `lr` is the default group's
    loss_scale: float | None = None  # in fp16
    peak_memory: int = 0  # this rank's, since it started

    @property
    def overflowed(self) -> bool:
        """Whether the step was skipped for what a smaller loss scale may mend."""
        return self.skipped and (self.loss_scale or 1) > 1 and math.isfinite(self.terms["loss"])

    @property
    def speed(self) -> dict[str, float]:
        """Of all the ranks together, but for the memory."""
        seconds, flops = sum(self.seconds.values()), sum(example.flops for example in self.computed)
        rates = {"examples_per_second": len(self.examples) / seconds, "flops_per_second": flops / seconds}
        return rates | {"peak_memory_bytes": self.peak_memory}

    @property
    def terms(self) -> dict[str, float]:
        """Means over the global batch; the total is called `loss`."""
        if not (examples := self.computed):
            return {"loss": math.nan}
        means = {name: sum(e.terms[name] for e in examples) / len(examples) for name in examples[0].terms}
        return {"loss": means.pop("total"), **means}

    @property
    def rates(self) -> dict[str, float]:
        scale = {"loss_scale": self.loss_scale} if self.loss_scale else {}
        return {"lr": self.lr} | {f"lr_{name}": rate for name, rate in self.group_rates.items()} | scale

    @property
    def scores(self) -> dict[str, float]:
        return mean_scores(example.scores for example in self.examples)

    @property
    def computed(self) -> list[ExampleResult]:
        return [example for example in self.examples if example.terms]

    @property
    def too_large(self) -> list[str]:
        return [example.name for example in self.examples if not example.terms]

    @property
    def not_finite(self) -> list[str]:
        return [example.name for example in self.examples if not example.finite]


@dataclass(frozen=True)
class ChainResult:
    name: str
    scores: dict[str, float]
    skipped_because: str | None = None
    length: int = 0
    depth: int = 0  # all rows of its MSA
    data_seconds: float = 0.0
    model_seconds: float = 0.0


@dataclass(frozen=True)
class EvaluationResult:
    split: str  # valid, test-<set>, valid-ema or test-ema-<set>
    step: int
    chains: list[ChainResult]

    @property
    def scored(self) -> list[ChainResult]:
        return [chain for chain in self.chains if chain.skipped_because is None]

    @property
    def summary(self) -> dict[str, float]:
        """The counts, and each score's mean."""
        counts = {"sample_num": len(self.scored), "skipped": len(self.chains) - len(self.scored)}
        return counts | dict.fromkeys(ACCURACY, math.nan) | mean_scores(chain.scores for chain in self.scored)


def structures_folder(split: str, step: int) -> str:
    """Within the log folder, as HelixFold names it."""
    kind, dash, rest = split.partition("-")
    return f"{kind}_pdbs{dash}{rest}/{step}"


def structure_file(kind: str, chain: str) -> str:
    """`kind` is `pred` or `exp`. No name leads out of the folder."""
    stem = re.sub(r"[/\\\0]", "_", chain)[:200]
    return f"{kind}-{stem}.pdb"
