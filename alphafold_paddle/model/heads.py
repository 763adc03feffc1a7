"""The heads that turn a representation into logits (1.9.6 to 1.9.10). Their losses are in `losses`."""

from paddle import Tensor

from alphafold_paddle.model.initializers import final, he
from alphafold_paddle.model.layers import LayerNorm, Linear, Module
from alphafold_paddle.ops.plain import Ops


class LinearHead(Module):
    """The masked-MSA, experimentally-resolved and aligned-error heads."""

    def __init__(self, channels: int, classes: int) -> None:
        super().__init__()
        self.logits = Linear(channels, classes, final)

    def forward(self, x: Tensor, ops: Ops) -> Tensor:
        return self.logits(x, ops)


class DistogramHead(Module):
    def __init__(self, c_z: int, bins: int) -> None:
        super().__init__()
        self.half_logits = Linear(c_z, bins, final)

    def forward(self, pair: Tensor, ops: Ops) -> Tensor:
        """[N_res, N_res, c_z] to symmetric logits [N_res, N_res, bins]."""
        half = self.half_logits(pair, ops)
        return half + ops.swap(half)


class PredictedLDDTHead(Module):
    """Algorithm 29."""

    def __init__(self, c_in: int, c: int, bins: int) -> None:
        super().__init__()
        self.input_layer_norm = LayerNorm(c_in)
        self.act_0 = Linear(c_in, c, he)
        self.act_1 = Linear(c, c, he)
        self.logits = Linear(c, bins, final)

    def forward(self, act: Tensor, ops: Ops) -> Tensor:
        """The structure module's activations [N_res, c_in] to [N_res, bins]."""
        act = self.act_1(self.act_0(self.input_layer_norm(act, ops), ops), ops, rectify=True)
        return self.logits(act, ops, rectify=True)
