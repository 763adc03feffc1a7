"""Updating the flat buffer of weights: clipping, AdamW and the EMA, each by parameter group."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import paddle
from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.config.train import DEFAULT_GROUP, parameter_groups
from alphafold_paddle.ops.plain import AdamStep, Ops
from alphafold_paddle.training.flat import Segment


class Optimizer:
    """Adam and the weights' moving average (1.11.7), which starts as a copy: make it once they are loaded."""

    def __init__(self, weights: Tensor, train: ConfigDict, ops: Ops, segments: Sequence[Segment] = ()) -> None:
        self.weights, self.train, self.ops, self.groups = weights, train, ops, parameter_groups(train)
        self.segments = segments or [Segment(DEFAULT_GROUP, 0, weights.shape[0])]
        self.first_moment, self.second_moment = paddle.zeros_like(weights), paddle.zeros_like(weights)
        self.average = weights.clone() if train.ema.decay else None
        self.updates = 0  # not the step's number: a skipped step makes none

    @property
    def buffers(self) -> dict[str, Tensor]:
        """All of the state, under the names of a checkpoint's files."""
        buffers = {"weights": self.weights, "adam_first": self.first_moment, "adam_second": self.second_moment}
        return buffers if self.average is None else buffers | {"ema": self.average}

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
        for segment in self.segments:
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
            weights, first, second = map(segment.of, (self.weights, self.first_moment, self.second_moment))
            if shrinkage := rate * self.groups[segment.group].weight_decay:
                weights.scale_(1 - shrinkage)
            average = None if self.average is None else segment.of(self.average)
            self.ops.adam_update(weights, segment.of(gradient), first, second, average, step)

    @contextmanager
    def averaged_weights(self) -> Iterator[None]:
        """Within the block, the model computes with the moving average."""
        assert self.average is not None
        live = self.weights.clone()
        paddle.assign(self.average, self.weights)
        try:
            yield
        finally:
            paddle.assign(live, self.weights)
