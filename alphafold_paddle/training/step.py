"""One training step: forward, backward, sum over BP, sum over DAP, clip, average over DP, update, EMA."""

import functools
import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from statistics import fmean

import paddle
from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.chemistry import atoms
from alphafold_paddle.config.train import DEFAULT_GROUP
from alphafold_paddle.data.examples import Example, Rejection
from alphafold_paddle.losses.labels import Labels
from alphafold_paddle.losses.total import Loss
from alphafold_paddle.metrics.scores import backbone_scores
from alphafold_paddle.model.alphafold import AlphaFold, Outputs
from alphafold_paddle.model.context import Context
from alphafold_paddle.model.inference import confidence_scores, for_confidence
from alphafold_paddle.model.inputs import Inputs
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.randomness import Key
from alphafold_paddle.training.causes import if_it_fits
from alphafold_paddle.training.optimizer import Optimizer
from alphafold_paddle.training.ranks import require_same_chain
from alphafold_paddle.training.results import ExampleResult, StepResult
from alphafold_paddle.training.stopwatch import Stopwatch
from alphafold_paddle.training.trainables import Trainables
from ppfleetx_ext import bp, dap, dp
from ppfleetx_ext.layout import Layout
from ppfleetx_ext.scg import Mesh

_Numbers = tuple[dict[str, Tensor], dict[str, float]]


@dataclass(frozen=True)
class _Pending:
    """An example's numbers, left on the device until the step has queued all its work."""

    name: str
    num_recycle: int
    rejections: list[Rejection]
    terms: dict[str, Tensor]  # none if memory ran out
    scores: dict[str, float]
    grad_norm: Tensor  # before clipping; when clipping follows averaging, of this rank's part alone


class Trainer:
    """A model with its optimizer state. It takes the model's weights as they are, from the first rank."""

    def __init__(
        self, model: AlphaFold, train: ConfigDict, ops: Ops, mesh: Mesh, seed: int, skips_too_large: bool = True
    ) -> None:
        self.model, self.train, self.ops, self.mesh, self.seed = model, train, ops, mesh, seed
        self.trainables = Trainables(model, train, seed)
        self.flat = self.trainables.flat
        dp.param_sync(self.flat.values, mesh.world)
        self.optimizer = Optimizer(self.flat.values, train, ops, self.flat.segments)
        self.loss = Loss(train, model.config.model.heads)
        self.clips_each = train.optimizer.clip_per_example
        # Other ranks would be left waiting in the middle of the example.
        self.skips_too_large = skips_too_large and mesh.world.size == 1
        self.gradient = self.flat.gradient.buffer  # the last step's
        self.score_every = 0  # steps between scores of the examples, which make the host wait for the device

    def step(self, step: int, examples: Iterator[Example], count: int, lr: float | Mapping[str, float]) -> StepResult:
        """Take this replica's `count` examples, and update the weights unless anything is not finite."""
        watch = Stopwatch()
        pending = self._sum_gradients(itertools.islice(examples, count), count, watch)
        if not self.clips_each:
            self._sum_over_replica()
        computed = sum(bool(example.terms) for example in pending)
        dp.grad_sync(self.gradient, self.mesh.dp, max(computed, 1))
        results, grad_norm = self._share_results(pending)
        watch.lap("gradsync")

        sound = computed > 0 and math.isfinite(grad_norm) and all(result.finite for result in results)
        if sound:
            clipping = 1.0 if self.clips_each else self.optimizer.clipping_scale(self.gradient, grad_norm)
            self.optimizer.update(self.gradient, clipping, lr)
            self.trainables.after_change()
        watch.lap("update")
        rates = dict(lr) if isinstance(lr, Mapping) else {DEFAULT_GROUP: lr}
        return StepResult(step, results, grad_norm, rates.pop(DEFAULT_GROUP), not sound, watch.seconds, rates)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within the block, the model computes with the moving average."""
        try:
            with self.optimizer.averaged_weights():
                self.trainables.after_change()
                yield
        finally:
            self.trainables.after_change()

    def _sum_gradients(self, examples: Iterator[Example], count: int, watch: Stopwatch) -> list[_Pending]:
        """Leave their sum in `gradient`. Each example's is alone there first, to be clipped, blamed or dropped."""
        pending = []
        for index, example in enumerate(examples):
            if index == 1:
                paddle.assign(self.gradient, self._earlier)
            elif index > 1:
                self._earlier.add_(self.gradient)
            self.gradient.zero_()
            terms, scores = self._differentiate_if_it_fits(example, watch)
            grad_norm = self._clip() if self.clips_each else self.ops.l2_norm(self.gradient)
            pending.append(
                _Pending(example.name, len(example.features) - 1, example.rejections, terms, scores, grad_norm)
            )
            watch.lap("gradsync")
        if count > 1:
            self.gradient.add_(self._earlier)
        return pending

    @functools.cached_property
    def _earlier(self) -> Tensor:
        """The sum over the step's earlier examples. A batch of one never makes it."""
        return paddle.empty_like(self.gradient)

    def _differentiate_if_it_fits(self, example: Example, watch: Stopwatch) -> _Numbers:
        if not self.skips_too_large:
            return self._differentiate(example, watch)
        if (numbers := if_it_fits(lambda: self._differentiate(example, watch), self.mesh, "training")) is None:
            self.trainables.after_backward()
            self.gradient.zero_()
        return numbers or ({}, {})

    def _differentiate(self, example: Example, watch: Stopwatch) -> _Numbers:
        """The example's loss terms and scores. Its gradient is added to `gradient`."""
        require_same_chain(example.name, self.mesh)
        passes = [Inputs.from_features(features) for features in example.features]
        labels = Labels.from_arrays(example.labels, example.features[-1], example.dynamic.use_clamped_fape)
        watch.lap("reader")

        outputs = self.model(passes, self._context(example))
        terms = self.loss(example.step, outputs, passes[-1], labels)
        is_scored = self.score_every and example.step % self.score_every == 0 and self.mesh.leads_replica
        scores = _scores(example, outputs) if is_scored else {}
        del outputs  # so that the backward pass frees them as it goes
        watch.lap("forward")

        num_res = int(example.features[-1]["seq_length"])
        if not terms["total"].stop_gradient:  # say only the templates' layers are trained, and this chain has none
            (terms["total"] * (math.sqrt(num_res) if self.train.loss_rescale_with_n_res else 1.0)).backward()
        self.trainables.after_backward()
        watch.lap("backward")
        return {name: term.detach() for name, term in terms.items()}, scores

    def _context(self, example: Example) -> Context:
        settings = self.model.config.model.global_config
        dropout = None if settings.deterministic else Key(self.seed).at(example.step, example.slot, "dropout")
        return Context(self.ops, Layout(self.mesh), dropout, recompute=settings.use_remat)

    def _sum_over_replica(self) -> None:
        bp.grad_sync(self.flat.gradient, self.mesh.bp)
        dap.grad_sync(self.flat.gradient, self.mesh.dap)

    def _clip(self) -> Tensor:
        """Complete and clip one example's gradient. Returns its norm before clipping."""
        self._sum_over_replica()
        return self.optimizer.clip(self.gradient)

    def _share_results(self, pending: list[_Pending]) -> tuple[list[ExampleResult], float]:
        """The global batch's results and the gradient's norm: the same on every rank, so that all act alike."""
        mine, norms = [], []
        for example in pending:
            grad_norm, *values = paddle.stack([example.grad_norm, *example.terms.values()]).numpy().tolist()
            terms, finite = dict(zip(example.terms, values, strict=True)), math.isfinite(grad_norm + sum(values))
            mine.append(
                ExampleResult(example.name, example.num_recycle, terms, finite, example.rejections, example.scores)
            )
            norms += [grad_norm] if terms else []
        if not norms:
            return mine, math.nan

        my_norm = sum(norms) / len(norms) if self.clips_each else float(self.ops.l2_norm(self.gradient).numpy())
        ranks = self.mesh.world.all_gather_objects((mine, my_norm))
        results, leaders_norms = [], []
        for replica in self.mesh.by_replica(ranks):
            for views in zip(*(examples for examples, _ in replica), strict=True):
                results.append(replace(views[0], finite=all(view.finite for view in views)))
            leaders_norms.append(replica[0][1])
        return results, fmean(leaders_norms) if self.clips_each else leaders_norms[0]


def _scores(example: Example, outputs: Outputs) -> dict[str, float]:
    """Of the crop's backbone; none if too little of it is resolved, or the prediction is not finite."""
    features, labels = example.features[-1], example.labels
    predicted = outputs["structure_module/final_atom_positions"].numpy()[:, atoms.CA]
    mask = labels["all_atom_mask"][:, atoms.CA] * features["atom37_atom_exists"][:, atoms.CA]
    try:
        scores = backbone_scores(predicted, labels["all_atom_positions"][:, atoms.CA], mask)
    except ValueError:
        return {}
    confidence = confidence_scores(for_confidence(outputs), features)
    return scores | {key: float(confidence[key].mean()) for key in ("plddt", "ptm") if key in confidence}
