"""The two-layer network applied at each position of a grid (Algorithms 9 and 15)."""

from paddle import Tensor

from alphafold_paddle.model.context import Context
from alphafold_paddle.model.initializers import final, he
from alphafold_paddle.model.layers import LayerNorm, Linear, Module


class Transition(Module):
    def __init__(self, channels: int, factor: int) -> None:
        super().__init__()
        self.input_layer_norm = LayerNorm(channels)
        self.transition1 = Linear(channels, factor * channels, he)
        self.transition2 = Linear(factor * channels, channels, final)

    @property
    def last_bias(self) -> Tensor:
        return self.transition2.bias

    def forward(self, x: Tensor, ctx: Context) -> Tensor:
        """x: [n_rows, columns, c]."""
        layers = self.input_layer_norm, self.transition1, self.transition2
        return ctx.chunked(lambda rows: ctx.ops.transition(rows, *layers), x)
