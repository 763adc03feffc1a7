"""What a step and an evaluation report. Every rank holds the same results."""

import math
from dataclasses import dataclass
from statistics import fmean

from alphafold_paddle.data.examples import Rejection

SCORES = ("lddt_ca",)


@dataclass(frozen=True)
class ExampleResult:
    name: str
    num_recycle: int
    terms: dict[str, float]  # before length scaling; `total` is the loss. Empty if memory ran out
    finite: bool  # its loss and its gradient
    rejections: list[Rejection]  # the chains that it took the place of


@dataclass(frozen=True)
class StepResult:
    step: int
    examples: list[ExampleResult]  # the global batch, in slot order
    grad_norm: float  # before clipping
    lr: float
    skipped: bool
    seconds: dict[str, float]  # this rank's, by phase

    @property
    def terms(self) -> dict[str, float]:
        """Means over the global batch; the total is called `loss`."""
        if not (examples := self.computed):
            return {"loss": math.nan}
        means = {name: sum(e.terms[name] for e in examples) / len(examples) for name in examples[0].terms}
        return {"loss": means.pop("total"), **means}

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


@dataclass(frozen=True)
class EvaluationResult:
    split: str  # valid, test-<set>, valid-ema or test-ema-<set>
    step: int
    chains: list[ChainResult]

    @property
    def summary(self) -> dict[str, float]:
        """The counts, and each score's unweighted mean."""
        scored = [chain.scores for chain in self.chains if chain.skipped_because is None]
        means = {key: fmean(scores[key] for scores in scored) if scored else math.nan for key in SCORES}
        return {"sample_num": len(scored), "skipped": len(self.chains) - len(scored), **means}
