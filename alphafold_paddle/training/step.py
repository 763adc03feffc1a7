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
from alphafold_paddle.config.flags import Flags
from alphafold_paddle.config.model import recompute_interval
from alphafold_paddle.config.train import DEFAULT_GROUP
from alphafold_paddle.data.examples import Example
from alphafold_paddle.losses.total import Loss
from alphafold_paddle.metrics.scores import backbone_scores
from alphafold_paddle.model.alphafold import AlphaFold, Outputs
from alphafold_paddle.model.context import Context
from alphafold_paddle.model.inference import confidence_scores, for_confidence
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.planning.flops import example_flops
from alphafold_paddle.planning.sizes import Sizes
from alphafold_paddle.randomness import Key
from alphafold_paddle.runtime import peak_memory_bytes
from alphafold_paddle.training.batch_gradient import BatchGradient
from alphafold_paddle.training.causes import if_it_fits
from alphafold_paddle.training.optimizer import Optimizer
from alphafold_paddle.training.prefetch import on_device
from alphafold_paddle.training.ranks import require_same_chain
from alphafold_paddle.training.results import ExampleResult, StepResult
from alphafold_paddle.training.stopwatch import Stopwatch
from alphafold_paddle.training.trainables import Trainables
from ppfleetx_ext import dp
from ppfleetx_ext.layout import Layout
from ppfleetx_ext.scg import Mesh
from ppfleetx_ext.transport import Group

_Numbers = tuple[dict[str, Tensor], dict[str, float]]  # an example's loss terms and scores


@dataclass(frozen=True)
class _Pending:
    """An example's numbers, left on the device until the step has queued all its work."""

    result: ExampleResult  # as yet without them
    terms: dict[str, Tensor]  # none if memory ran out
    grad_norm: Tensor


class Trainer:
    """A model with its optimizer state. It takes the model's weights as they are, from the first rank."""

    def __init__(self, model: AlphaFold, train: ConfigDict, ops: Ops, mesh: Mesh, seed: int, flags: Flags) -> None:
        self.model, self.train, self.mesh, self.seed = model, train, mesh, seed
        self.layout = Layout(mesh, overlaps=not flags.dap_comm_sync)
        shards = mesh.world if flags.shard_optimizer else Group()
        self.trainables = Trainables(model, train, seed, shards.size)
        self.flat = self.trainables.flat
        dp.param_sync(self.flat.values, mesh.world)
        self.ops = ops.for_weights(self.flat.values)
        self.optimizer = Optimizer(self.flat.values, train, self.ops, self.flat.segments, shards)
        self.batch, self.gradient = BatchGradient(model, self.flat, self.optimizer, mesh), self.flat.gradient
        self.loss = Loss(train, model.config.model.heads)
        # Other ranks would be left waiting in mid-example; and which one finds no memory depends on the machine.
        self.skips_too_large = mesh.world.size == 1 and not flags.deterministic
        self.score_every = 0  # steps between scores of the examples, which make the host wait for the device

    def step(
        self, step: int, examples: Iterator[Example], count: int, lr: float | Mapping[str, float], loss_scale: float = 1
    ) -> StepResult:
        """Take this replica's `count` examples, and update the weights unless anything is not finite."""
        watch, pending = Stopwatch(), []
        for index, example in enumerate(itertools.islice(examples, count)):
            ctx = replace(self._context(example), when_done=self.batch.begin_example(index, count))
            terms, scores = self._differentiate_if_it_fits(example, ctx, loss_scale, watch)
            pending.append(_Pending(self._describe(example, scores), terms, self.batch.end_example(loss_scale)))
            watch.lap("gradsync")
        computed = sum(bool(example.terms) for example in pending)
        self.batch.finish(computed, loss_scale)
        results, grad_norm = self._share_results(pending)
        watch.lap("gradsync")

        sound = computed > 0 and math.isfinite(grad_norm) and all(result.finite for result in results)
        if sound:
            clipping = 1.0 if self.batch.clips_each else self.optimizer.clipping_scale(self.gradient, grad_norm)
            self.optimizer.update(self.gradient, clipping, lr)
            self.trainables.after_change()
        watch.lap("update")
        rates = dict(lr) if isinstance(lr, Mapping) else {DEFAULT_GROUP: lr}
        lr, scale = rates.pop(DEFAULT_GROUP), loss_scale if self.ops.precision.is_fp16 else None
        return StepResult(step, results, grad_norm, lr, not sound, watch.seconds, rates, scale, peak_memory_bytes())

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within the block, the model computes with the moving average."""
        try:
            with self.optimizer.averaged_weights():
                self.trainables.after_change()
                yield
        finally:
            self.trainables.after_change()

    def _context(self, example: Example) -> Context:
        config, key = self.model.config, Key(self.seed).at(example.step, example.slot, "dropout")
        dropout = None if config.model.global_config.deterministic else key
        return Context(self.ops, self.layout, dropout, recompute_interval(config))

    def _describe(self, example: Example, scores: dict[str, float]) -> ExampleResult:
        config, num_recycle = self.model.config, len(example.features) - 1
        flops = example_flops(config, Sizes.of_features(config, example.features[-1]), num_recycle)
        return ExampleResult(example.name, num_recycle, {}, True, example.rejections, scores, flops)

    def _differentiate_if_it_fits(self, example: Example, ctx: Context, scale: float, watch: Stopwatch) -> _Numbers:
        work = functools.partial(self._differentiate, example, ctx, scale, watch)
        if (numbers := if_it_fits(work, self.mesh, "training") if self.skips_too_large else work()) is None:
            self.trainables.after_backward()
            self.gradient.zero_()
        return numbers or ({}, {})

    def _differentiate(self, example: Example, ctx: Context, scale: float, watch: Stopwatch) -> _Numbers:
        """Its gradient, times `scale`, is added to `gradient`."""
        require_same_chain(example.name, self.mesh)
        passes, labels = on_device(example)
        watch.lap("reader")

        outputs = self.model(passes, ctx)
        terms = self.loss(example.step, outputs, passes[-1], labels)
        is_scored = self.score_every and example.step % self.score_every == 0 and self.mesh.leads_replica
        scores = _scores(example, outputs) if is_scored else {}
        del outputs  # so that the backward pass frees them as it goes
        watch.lap("forward")

        if self.train.loss_rescale_with_n_res:
            scale *= math.sqrt(int(example.features[-1]["seq_length"]))
        if not terms["total"].stop_gradient:  # say only the templates' layers are trained, and this chain has none
            (terms["total"] * scale).backward()
        self.trainables.after_backward()
        watch.lap("backward")
        return {name: term.detach() for name, term in terms.items()}, scores

    def _share_results(self, pending: list[_Pending]) -> tuple[list[ExampleResult], float]:
        """The global batch's results and the gradient's norm: the same on every rank, so that all act alike."""
        tensors = [x for example in pending for x in (example.grad_norm, *example.terms.values())]
        if not self.batch.clips_each:
            tensors.append(self.ops.l2_norm(self.gradient))
        numbers = iter(paddle.stack(tensors).numpy().tolist())  # the step's one wait for the device
        mine, norms = [], []
        for example in pending:
            norm, terms = next(numbers), {name: next(numbers) for name in example.terms}
            mine.append(replace(example.result, terms=terms, finite=math.isfinite(norm + sum(terms.values()))))
            norms += [norm] if terms else []
        if not norms:
            return mine, math.nan

        ranks = self.mesh.world.all_gather_objects((mine, fmean(norms) if self.batch.clips_each else next(numbers)))
        results, leaders_norms = [], []
        for replica in self.mesh.by_replica(ranks):
            for views in zip(*(examples for examples, _ in replica), strict=True):
                results.append(replace(views[0], finite=all(view.finite for view in views)))
            leaders_norms.append(replica[0][1])
        return results, fmean(leaders_norms) if self.batch.clips_each else leaders_norms[0]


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
