"""The Evoformer (Algorithm 6), and the extra-MSA stack (Algorithm 18), which differs in one layer."""

import functools
from collections.abc import Iterable

from ml_collections import ConfigDict
from paddle import Tensor
from paddle.nn import Layer

from alphafold_paddle.model.attention import MSAColumnAttention, MSARowAttentionWithPairBias
from alphafold_paddle.model.context import Context, GridMask
from alphafold_paddle.model.dropout import Residual
from alphafold_paddle.model.outer_product_mean import OuterProductMean
from alphafold_paddle.model.pair_block import PairBlock
from alphafold_paddle.model.transition import Transition
from ppfleetx_ext.transport import Later


class EvoformerBlock(PairBlock):
    """With M the MSA sub-layers, P the pair's and O the outer product mean, `position` chooses the network:

    origin, middle   m' = M(m, z)          z' = P(z + O(m'))     DeepMind's monomer
    first            m' = M(m, z + O(m))   z' = P(z + O(m))
    end              m' = M(m, z)          z' = P(z) + O(m')     two branches that can run at once
    """

    def __init__(self, config: ConfigDict, c_m: int, c_z: int, position: str, is_extra: bool) -> None:
        super().__init__(config, c_z)
        self.position = position
        self.msa_row_attention_with_pair_bias = MSARowAttentionWithPairBias(
            c_m, c_z, config.msa_row_attention_with_pair_bias.num_head
        )
        self.column_name = "msa_column_global_attention" if is_extra else "msa_column_attention"
        self.add_sublayer(self.column_name, MSAColumnAttention(c_m, config.msa_column_attention.num_head, is_extra))
        self.msa_transition = Transition(c_m, config.msa_transition.num_intermediate_factor)
        outer = config.outer_product_mean
        self.outer_product_mean = OuterProductMean(c_m, c_z, outer.num_outer_channel, outer.chunk_size)

        self.add_row = Residual.of(config, "msa_row_attention_with_pair_bias")
        self.add_column = Residual.of(config, "msa_column_attention", transposed=True)
        self.add_msa_transition = Residual.of(config, "msa_transition", transposed=True)
        self.add_outer = Residual.of(config, "outer_product_mean")

    def forward(
        self, msa: Tensor, pair: Tensor, msa_mask: GridMask, pair_mask: GridMask, ctx: Context
    ) -> tuple[Tensor, Tensor]:
        """msa: [n_seq, N_res, c_m]. pair: [n_res, N_res, c_z]."""

        def add_outer_product(pair: Tensor | None, msa_t: Tensor) -> Tensor:
            return self.add_outer.add(pair, self.outer_product_mean(msa_t, msa_mask, ctx), ctx)

        def msa_branch(msa: Tensor, bias_source: Tensor, base: Tensor | None = None) -> tuple[Later, Tensor]:
            """M, which is still on its way back to rows, and base + O(m')."""
            msa_t, for_outer = ctx.ops.fork(self._update_msa(msa, bias_source, msa_mask, ctx))
            return ctx.start_transpose(msa_t), add_outer_product(base, for_outer)

        def whole_msa_branch(msa: Tensor) -> tuple[Tensor, Tensor]:
            new_msa, outer = msa_branch(msa, pair)
            return new_msa(), outer

        if self.position == "end":
            pair_branch = functools.partial(self._update_pair, pair, pair_mask, ctx)
            return ctx.layout.branches(msa, whole_msa_branch, pair_branch, ctx.ops.add)
        if self.position == "first":
            pair = add_outer_product(pair, ctx.transpose(msa, keep=True))
            new_msa = ctx.start_transpose(self._update_msa(msa, pair, msa_mask, ctx))
        else:
            new_msa, pair = msa_branch(msa, *ctx.ops.fork(pair))
        pair = self._update_pair(pair, pair_mask, ctx)
        return new_msa(), pair

    def _update_msa(self, msa: Tensor, pair: Tensor, mask: GridMask, ctx: Context) -> Tensor:
        """M. The result is left transposed, [n_res, N_seq, c_m], as the outer product mean wants it."""
        msa = self.add_row(msa, self.msa_row_attention_with_pair_bias, mask.rows, pair, ctx=ctx)
        msa_t = self.add_column(ctx.transpose(msa), getattr(self, self.column_name), mask.columns, ctx=ctx)
        return self.add_msa_transition(msa_t, self.msa_transition, ctx=ctx)

    def _update_pair(self, pair: Tensor, mask: GridMask, ctx: Context) -> Tensor:
        """P."""
        return self.transition(self.attend(self.multiply(pair, mask, ctx), mask, ctx), ctx)


def run_stack(
    blocks: Iterable[tuple[int, Layer]],
    msa: Tensor,
    pair: Tensor,
    msa_mask: GridMask,
    pair_mask: GridMask,
    ctx: Context,
) -> tuple[Tensor, Tensor]:
    """`blocks` come with their numbers in the whole stack."""
    for index, block in blocks:
        msa, pair = ctx.block(index, block, msa, pair, msa_mask=msa_mask, pair_mask=pair_mask)
    return msa, pair
