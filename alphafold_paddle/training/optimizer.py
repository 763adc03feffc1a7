"""Updating the flat buffer of weights: clipping, AdamW and the EMA, each by parameter group."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import paddle
from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.arrays import Array
from alphafold_paddle.config.train import DEFAULT_GROUP, parameter_groups
from alphafold_paddle.ops.plain import AdamStep, Ops
from alphafold_paddle.training.flat import Segment
from ppfleetx_ext.transport import Group


class Optimizer:
    """Adam and the weights' moving average (1.11.7), which starts as a copy: make it once they are loaded."""

    def __init__(
        self,
        weights: Tensor,
        train: ConfigDict,
        ops: Ops,
        segments: Sequence[Segment] = (),
        shards: Group | None = None,
    ) -> None:
        """Each rank of `shards` keeps the state of an equal stretch of the weights, and updates that alone."""
        self.weights, self.train, self.ops, self.groups = weights, train, ops, parameter_groups(train)
        self.segments, self.shards = segments or [Segment(DEFAULT_GROUP, 0, weights.shape[0])], shards or Group()
        size = weights.shape[0] // self.shards.size
        self._mine = Segment("", self.shards.rank * size, (self.shards.rank + 1) * size)
        self.first_moment, self.second_moment = paddle.zeros([size]), paddle.zeros([size])
        self.average = self._mine.of(weights).clone() if train.ema.decay else None
        self.updates = 0  # not the step's number: a skipped step makes none

    @property
    def buffers(self) -> dict[str, Tensor]:
        """This rank's state, under the names of a checkpoint's files."""
        buffers = {"weights": self.weights, "adam_first": self.first_moment, "adam_second": self.second_moment}
        return buffers if self.average is None else buffers | {"ema": self.average}

    def whole(self, name: str) -> Tensor:
        """One of `buffers`. All ranks call it together."""
        return self.weights if name == "weights" else self.shards.all_gather(self.buffers[name])

    def load(self, name: str, whole: Array) -> None:
        mine = whole if name == "weights" else whole[self._mine.start : self._mine.end]
        paddle.assign(paddle.to_tensor(mine), self.buffers[name])
        self.ops.weights_changed()

    def clip(self, gradient: Tensor) -> Tensor:
        """In place, without waiting for the device. Returns the whole gradient's norm before."""
        squares: dict[str, Tensor] = {}
        for segment in self.segments:
            square, owner = self.ops.l2_norm(segment.of(gradient)).astype("float64").square(), self._clipped_as(segment)
            squares[owner] = squares[owner] + square if owner in squares else square
        for segment in self.segments:
            if limit := self.groups[owner := self._clipped_as(segment)].grad_clip:
                segment.of(gradient).multiply_((limit / squares[owner].sqrt().clip(min=limit)).astype("float32"))
        return paddle.stack(list(squares.values())).sum().sqrt().astype("float32")

    def _clipped_as(self, segment: Segment) -> str:
        return segment.group if self.groups[segment.group].clips_alone else DEFAULT_GROUP

    def clipping_scale(self, gradient: Tensor, norm: float) -> float:
        """The factor with which `update` clips `gradient` as it reads it. Groups that clip alone need a pass first."""
        if any(group.clips_alone for group in self.groups.values()):
            self.clip(gradient)
            return 1.0
        limit = self.train.optimizer.grad_clip
        return limit / norm if 0 < limit < norm else 1.0

    def update(self, gradient: Tensor, gradient_scale: float, lr: float | Mapping[str, float]) -> None:
        """`lr` is one rate for all, or each group's."""
        adam, ema = self.train.optimizer, self.train.ema
        # The ramp lets a short run forget its random first weights.
        decay = min(ema.decay, (1 + self.updates) / (10 + self.updates)) if ema.ramp else ema.decay
        self.updates += 1
        for group, start, end in self.segments:
            segment = Segment(group, max(start, self._mine.start), min(end, self._mine.end))
            if segment.start >= segment.end:
                continue
            rate = lr[segment.group] if isinstance(lr, Mapping) else lr
            step = AdamStep(
                gradient_scale,
                first_rate=1 - adam.beta1,
                second_rate=1 - adam.beta2,
                step_size=rate / (1 - adam.beta1**self.updates),
                spread_scale=1 / math.sqrt(1 - adam.beta2**self.updates),
                epsilon=adam.epsilon,
                average_rate=1 - decay,
            )
            weights, mine = segment.of(self.weights), functools.partial(segment.of, first=self._mine.start)
            first, second = mine(self.first_moment), mine(self.second_moment)
            if shrinkage := rate * self.groups[segment.group].weight_decay:
                weights.scale_(1 - shrinkage)
            average = None if self.average is None else mine(self.average)
            self.ops.adam_update(weights, segment.of(gradient), first, second, average, step)
        if self.shards.size > 1:
            self._replace_weights(self.shards.all_gather(self._mine.of(self.weights)))

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within the block, the model computes with the moving average."""
        live = self.weights.clone()
        self._replace_weights(self.whole("ema"))
        try:
            yield
        finally:
            self._replace_weights(live)

    def _replace_weights(self, values: Tensor) -> None:
        paddle.assign(values, self.weights)
        self.ops.weights_changed()
