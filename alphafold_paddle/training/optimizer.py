"""Adam on a flat buffer, and its learning-rate schedule."""

import math

import paddle
from ml_collections import ConfigDict
from paddle import Tensor

_WARMUP_START = 0.01  # as a share of the full rate


def learning_rate(config: ConfigDict, step: int) -> float:
    """A linear warm-up, then a factor of `gamma` every `step_size` steps, counted from the warm-up's end."""
    if step < config.warmup_steps:
        return config.lr * (_WARMUP_START + (1 - _WARMUP_START) * step / config.warmup_steps)
    decays = (step - config.warmup_steps) // config.decay.step_size if config.decay.step_size else 0
    return config.lr * config.decay.gamma**decays


class Adam:
    def __init__(self, parameters: Tensor, config: ConfigDict) -> None:
        self.parameters, self.config = parameters, config
        self.first_moment, self.second_moment = paddle.zeros_like(parameters), paddle.zeros_like(parameters)
        self.updates = 0  # not the step's number: a skipped step makes none

    def update(self, gradient: Tensor, lr: float) -> None:
        beta1, beta2, self.updates = self.config.beta1, self.config.beta2, self.updates + 1
        self.first_moment.scale_(beta1).add_(gradient * (1 - beta1))
        self.second_moment.scale_(beta2).add_(gradient.square().scale_(1 - beta2))
        spread = self.second_moment.sqrt().scale_(1 / math.sqrt(1 - beta2**self.updates), self.config.epsilon)
        self.parameters.subtract_((self.first_moment / spread).scale_(lr / (1 - beta1**self.updates)))
