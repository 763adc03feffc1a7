"""The five sub-layers that update a pair representation, in the Evoformer and in the template stack."""

from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.model.attention import TriangleAttention
from alphafold_paddle.model.context import Context, GridMask
from alphafold_paddle.model.dropout import Residual
from alphafold_paddle.model.layers import Module
from alphafold_paddle.model.transition import Transition
from alphafold_paddle.model.triangle_multiplication import TriangleMultiplication


class PairBlock(Module):
    """Each method takes and returns this rank's rows of the pair, [n_res, N_res, c_z]."""

    def __init__(self, config: ConfigDict, c_z: int) -> None:
        super().__init__()

        def multiplication(config: ConfigDict) -> TriangleMultiplication:
            return TriangleMultiplication(c_z, config.num_intermediate_channel)

        def attention(config: ConfigDict) -> TriangleAttention:
            return TriangleAttention(c_z, config.num_head, config.get("key_dim", 0), config.get("value_dim", 0))

        self.triangle_multiplication_outgoing = multiplication(config.triangle_multiplication_outgoing)
        self.triangle_multiplication_incoming = multiplication(config.triangle_multiplication_incoming)
        self.triangle_attention_starting_node = attention(config.triangle_attention_starting_node)
        self.triangle_attention_ending_node = attention(config.triangle_attention_ending_node)
        self.pair_transition = Transition(c_z, config.pair_transition.num_intermediate_factor)

        self.add_outgoing = Residual.of(config, "triangle_multiplication_outgoing")
        self.add_incoming = Residual.of(config, "triangle_multiplication_incoming", transposed=True)
        self.add_starting = Residual.of(config, "triangle_attention_starting_node")
        self.add_ending = Residual.of(config, "triangle_attention_ending_node", transposed=True)
        self.add_pair_transition = Residual.of(config, "pair_transition")

    def multiply(self, pair: Tensor, mask: GridMask, ctx: Context) -> Tensor:
        pair = self.add_outgoing(pair, self.triangle_multiplication_outgoing, mask.rows, ctx=ctx)
        pair_t = ctx.transpose(pair)
        pair_t = self.add_incoming(pair_t, self.triangle_multiplication_incoming, mask.columns, ctx=ctx)
        return ctx.transpose(pair_t)

    def attend(self, pair: Tensor, mask: GridMask, ctx: Context) -> Tensor:
        pair = self.add_starting(pair, self.triangle_attention_starting_node, mask.rows, ctx=ctx)
        pair_t = ctx.transpose(pair)
        pair_t = self.add_ending(pair_t, self.triangle_attention_ending_node, mask.columns, ctx=ctx)
        return ctx.transpose(pair_t)

    def transition(self, pair: Tensor, ctx: Context) -> Tensor:
        return self.add_pair_transition(pair, self.pair_transition, ctx=ctx)
