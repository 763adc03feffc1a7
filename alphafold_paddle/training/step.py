"""One training step: forward, backward, sum over BP, sum over DAP, clip, average over DP, update, EMA."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean

import paddle
from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.data.examples import Example, Rejection
from alphafold_paddle.losses.labels import Labels
from alphafold_paddle.losses.total import loss_terms
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.model.context import Context
from alphafold_paddle.model.inputs import Inputs
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.randomness import Key
from alphafold_paddle.training.faults import require_same_chain
from alphafold_paddle.training.flat import FlatParameters
from alphafold_paddle.training.optimizer import Optimizer
from alphafold_paddle.training.results import ExampleResult, StepResult
from alphafold_paddle.training.stopwatch import Stopwatch
from ppfleetx_ext import bp, dap, dp
from ppfleetx_ext.layout import Layout
from ppfleetx_ext.scg import Mesh


@dataclass(frozen=True)
class _Pending:
    """An example's numbers, left on the device until the step has queued all its work."""

    name: str
    num_recycle: int
    rejections: list[Rejection]
    terms: dict[str, Tensor]
    grad_norm: Tensor  # its own under per-example clipping, and otherwise that of this rank's sum so far


class Trainer:
    """A model with its optimizer state. It takes the model's weights as they are, from the first rank."""

    def __init__(self, model: AlphaFold, train: ConfigDict, ops: Ops, mesh: Mesh, seed: int) -> None:
        self.model, self.train, self.ops, self.mesh, self.seed = model, train, ops, mesh, seed
        self.flat = FlatParameters(model)
        dp.param_sync(self.flat.values, mesh.world)
        self.optimizer = Optimizer(self.flat.values, train, ops)

        self.clips_each = train.optimizer.clip_per_example
        # The step's gradient. To be clipped alone, an example's must first go through a buffer of its own.
        self.gradient = paddle.zeros_like(self.flat.values) if self.clips_each else self.flat.gradient.buffer

    def step(self, step: int, examples: Iterator[Example], count: int, lr: float) -> StepResult:
        """Take this replica's `count` examples, and update the weights unless anything is not finite."""
        watch, limit = Stopwatch(), self.train.optimizer.grad_clip
        self.gradient.zero_()
        pending = [self._add_gradient(example, watch) for example in itertools.islice(examples, count)]
        if not self.clips_each:
            self._sum_over_replica()
        dp.grad_sync(self.gradient, self.mesh.dp, count)
        results, grad_norm = self._share_results(pending)
        watch.lap("gradsync")

        sound = math.isfinite(grad_norm) and all(result.finite for result in results)
        if sound:
            clipping = limit / grad_norm if not self.clips_each and 0 < limit < grad_norm else 1.0
            self.optimizer.update(self.gradient, clipping, lr)
        watch.lap("update")
        return StepResult(step, results, grad_norm, lr, not sound, watch.seconds)

    def _add_gradient(self, example: Example, watch: Stopwatch) -> _Pending:
        require_same_chain(example.name, self.mesh)
        passes = [Inputs.from_features(features) for features in example.features]
        labels = Labels.from_arrays(example.labels, example.features[-1], example.dynamic.use_clamped_fape)
        watch.lap("reader")

        outputs = self.model(passes, self._context(example))
        terms = loss_terms(outputs, passes[-1], labels, self.model.config.model.heads)
        del outputs  # so that the backward pass frees them as it goes
        watch.lap("forward")

        num_res = int(example.features[-1]["seq_length"])
        (terms["total"] * (math.sqrt(num_res) if self.train.loss_rescale_with_n_res else 1.0)).backward()
        watch.lap("backward")

        grad_norm = self._clip_and_add() if self.clips_each else self.ops.l2_norm(self.gradient)
        watch.lap("gradsync")
        terms = {name: term.detach() for name, term in terms.items()}
        return _Pending(example.name, len(passes) - 1, example.rejections, terms, grad_norm)

    def _context(self, example: Example) -> Context:
        settings = self.model.config.model.global_config
        dropout = None if settings.deterministic else Key(self.seed).at(example.step, example.slot, "dropout")
        return Context(self.ops, Layout(self.mesh), dropout, recompute=settings.use_remat)

    def _sum_over_replica(self) -> None:
        bp.grad_sync(self.flat.gradient, self.mesh.bp)
        dap.grad_sync(self.flat.gradient, self.mesh.dap)

    def _clip_and_add(self) -> Tensor:
        """Move one example's gradient into the step's. Returns its norm before clipping."""
        self._sum_over_replica()
        own, limit = self.flat.gradient.buffer, self.train.optimizer.grad_clip
        grad_norm = self.ops.l2_norm(own)
        self.gradient.add_(own.multiply_(limit / grad_norm.clip(min=limit)) if limit else own)
        own.zero_()
        return grad_norm

    def _share_results(self, pending: list[_Pending]) -> tuple[list[ExampleResult], float]:
        """The global batch's results and the gradient's norm: the same on every rank, so that all act alike."""
        norms = paddle.stack([example.grad_norm for example in pending]).numpy().tolist()
        mine, tainted = [], False
        for example, grad_norm in zip(pending, norms, strict=True):
            values = paddle.stack(list(example.terms.values())).numpy().tolist()
            # In a running sum, only the first example after which it is not finite can be blamed.
            finite = math.isfinite(sum(values)) and (tainted or math.isfinite(grad_norm))
            tainted = not self.clips_each and not math.isfinite(grad_norm)
            terms = dict(zip(example.terms, values, strict=True))
            mine.append(ExampleResult(example.name, example.num_recycle, terms, finite, example.rejections))

        my_norm = sum(norms) / len(norms) if self.clips_each else float(self.ops.l2_norm(self.gradient).numpy())
        ranks = self.mesh.world.all_gather_objects((mine, my_norm))
        results, leaders_norms = [], []
        for replica in self.mesh.by_replica(ranks):
            for views in zip(*(examples for examples, _ in replica), strict=True):
                results.append(replace(views[0], finite=all(view.finite for view in views)))
            leaders_norms.append(replica[0][1])
        return results, fmean(leaders_norms) if self.clips_each else leaders_norms[0]
