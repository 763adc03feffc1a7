"""The exponential moving average of the weights (1.11.7), which evaluation uses."""

from collections.abc import Iterator
from contextlib import contextmanager

import paddle
from ml_collections import ConfigDict
from paddle import Tensor


class MovingAverage:
    """It starts as a copy of `parameters`, so make it once they are loaded."""

    def __init__(self, parameters: Tensor, config: ConfigDict) -> None:
        self.parameters, self.config = parameters, config
        self.average = parameters.clone()
        self.updates = 0

    @property
    def decay(self) -> float:
        """The ramp lets a short run forget its random first weights."""
        ramp = (1 + self.updates) / (10 + self.updates) if self.config.ramp else 1
        return min(self.config.decay, ramp)

    def update(self) -> None:
        self.average.add_((self.parameters - self.average).scale_(1 - self.decay))
        self.updates += 1

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within the block, the model computes with the averaged weights."""
        live = self.parameters.clone()
        paddle.assign(self.average, self.parameters)
        try:
            yield
        finally:
            paddle.assign(live, self.parameters)
