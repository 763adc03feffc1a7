"""From the inputs to the MSA and pair representations (Algorithm 2, lines 5 to 17)."""

import paddle
from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.errors import UserError
from alphafold_paddle.model.context import Context, GridMask
from alphafold_paddle.model.embedders import InputEmbedder, RecyclingEmbedder
from alphafold_paddle.model.evoformer import EvoformerBlock, run_stack
from alphafold_paddle.model.inputs import Inputs, Recycled
from alphafold_paddle.model.layers import Linear, Module
from alphafold_paddle.model.templates import TemplateAngleEmbedder, TemplateEmbedding
from ppfleetx_ext.gradients import split_over


class Trunk(Module):
    def __init__(self, config: ConfigDict, position: str) -> None:
        super().__init__()
        self.config = config
        c_m, c_z = config.msa_channel, config.pair_channel

        def stack(count: int, channels: int, is_extra: bool) -> paddle.nn.LayerList:
            blocks = (EvoformerBlock(config.evoformer, channels, c_z, position, is_extra) for _ in range(count))
            return paddle.nn.LayerList(blocks)

        self.input_embedder = InputEmbedder(config)
        self.recycling_embedder = RecyclingEmbedder(config)
        if config.template.enabled:
            self.template_embedding = TemplateEmbedding(config.template, c_z)
            if config.template.embed_torsion_angles:
                self.template_angle_embedder = TemplateAngleEmbedder(c_m)
        self.extra_msa_stack = stack(config.extra_msa_stack_num_block, config.extra_msa_channel, is_extra=True)
        self.evoformer_iteration = stack(config.evoformer_num_block, c_m, is_extra=False)
        # Everything above runs before `ctx.collect`, where a rank sees only its part of the gradient.
        split_over(self, "bp", "dap")
        self.single_activations = Linear(c_m, config.seq_channel)

    def forward(self, inputs: Inputs, previous: Recycled, ctx: Context) -> dict[str, Tensor]:
        """The `msa`, `msa_first_row`, `pair` and `single` representations: whole and in fp32 on every rank."""
        (num_clust, num_res), dtype = inputs.msa_mask.shape, ctx.ops.precision.activations
        msa, pair = self.recycling_embedder(*self.input_embedder(inputs, ctx), previous, inputs.aatype, ctx)
        msa_mask, pair = inputs.msa_mask, ctx.ops.cast(pair, dtype)
        pair_mask = GridMask(inputs.seq_mask.unsqueeze(1) * inputs.seq_mask, ctx)

        if self.config.template.enabled:
            if (templates := inputs.templates) is None:
                raise UserError("this model uses templates, but the features lack template_mask")
            pair = ctx.ops.add(pair, self.template_embedding(pair, templates, pair_mask, ctx.at("templates")))
            if self.config.template.embed_torsion_angles:
                rows = self.template_angle_embedder(templates.template_angle_feat, ctx)
                msa = paddle.concat([msa, rows.astype("float32")])
                msa_mask = paddle.concat([msa_mask, templates.template_angle_mask])

        extra, extra_mask = self.input_embedder.extra_msa(inputs, ctx), GridMask(inputs.extra_msa_mask, ctx)
        _, pair = run_stack(self.extra_msa_stack, extra, pair, extra_mask, pair_mask, ctx.at("extra"))
        msa = ctx.ops.cast(ctx.shard(msa), dtype)
        msa, pair = run_stack(self.evoformer_iteration, msa, pair, GridMask(msa_mask, ctx), pair_mask, ctx.at("main"))

        msa, pair = ctx.collect(msa, num_clust, num_res), ctx.collect(pair, num_res, num_res)
        first_row = msa[0]
        single = self.single_activations(first_row, ctx.ops.fp32)
        return {"msa": msa, "msa_first_row": first_row, "pair": pair, "single": single}
