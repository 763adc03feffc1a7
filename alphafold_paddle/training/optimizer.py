"""Updating the flat buffer of weights: the learning-rate schedule, Adam and the EMA."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import paddle
from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.ops.plain import AdamStep, Ops

_WARMUP_START = 0.01  # as a share of the full rate


def learning_rate(config: ConfigDict, step: int) -> float:
    """A linear warm-up, then a factor of `gamma` every `step_size` steps, counted from the warm-up's end."""
    if step < config.warmup_steps:
        return config.lr * (_WARMUP_START + (1 - _WARMUP_START) * step / config.warmup_steps)
    decays = (step - config.warmup_steps) // config.decay.step_size if config.decay.step_size else 0
    return config.lr * config.decay.gamma**decays


class Optimizer:
    """Adam and the weights' moving average (1.11.7), which starts as a copy: make it once they are loaded."""

    def __init__(self, weights: Tensor, train: ConfigDict, ops: Ops) -> None:
        self.weights, self.train, self.ops = weights, train, ops
        self.first_moment, self.second_moment = paddle.zeros_like(weights), paddle.zeros_like(weights)
        self.average = weights.clone() if train.ema.decay else None
        self.updates = 0  # not the step's number: a skipped step makes none

    @property
    def buffers(self) -> dict[str, Tensor]:
        """All of the state, under the names of a checkpoint's files."""
        buffers = {"weights": self.weights, "adam_first": self.first_moment, "adam_second": self.second_moment}
        return buffers if self.average is None else buffers | {"ema": self.average}

    def update(self, gradient: Tensor, gradient_scale: float, lr: float) -> None:
        adam, ema = self.train.optimizer, self.train.ema
        # The ramp lets a short run forget its random first weights.
        decay = min(ema.decay, (1 + self.updates) / (10 + self.updates)) if ema.ramp else ema.decay
        self.updates += 1
        step = AdamStep(
            gradient_scale,
            first_rate=1 - adam.beta1,
            second_rate=1 - adam.beta2,
            step_size=lr / (1 - adam.beta1**self.updates),
            spread_scale=1 / math.sqrt(1 - adam.beta2**self.updates),
            epsilon=adam.epsilon,
            average_rate=1 - decay,
        )
        self.ops.adam_update(self.weights, gradient, self.first_moment, self.second_moment, self.average, step)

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
