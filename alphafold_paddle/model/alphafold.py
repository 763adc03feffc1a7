"""The whole network, with recycling (Algorithms 2, 30 and 31)."""

from collections.abc import Sequence

import paddle
from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.config.model import OPTIONAL_HEADS
from alphafold_paddle.geometry.tables import linspace
from alphafold_paddle.model.context import Context
from alphafold_paddle.model.heads import DistogramHead, LinearHead, PredictedLDDTHead
from alphafold_paddle.model.inputs import Inputs, Recycled
from alphafold_paddle.model.layers import Module
from alphafold_paddle.model.structure_module import StructureModule
from alphafold_paddle.model.trunk import Trunk

Outputs = dict[str, Tensor]

_READS = {
    "distogram": "pair",
    "masked_msa": "msa",
    "predicted_lddt": "structure_module",
    "experimentally_resolved": "single",
    "predicted_aligned_error": "pair",
}


def build_head(name: str, config: ConfigDict) -> Module:
    trunk, heads = config.model.embeddings_and_evoformer, config.model.heads
    head = heads[name]
    match name:
        case "distogram":
            return DistogramHead(trunk.pair_channel, head.num_bins)
        case "masked_msa":
            return LinearHead(trunk.msa_channel, head.num_output)
        case "predicted_lddt":
            return PredictedLDDTHead(heads.structure_module.num_channel, head.num_channels, head.num_bins)
        case "experimentally_resolved":
            return LinearHead(trunk.seq_channel, 37)
        case _:
            return LinearHead(trunk.pair_channel, head.num_bins)


class AlphaFold(Module):
    """Its parameters are zero until `weights.loading` gives them values."""

    def __init__(self, config: ConfigDict) -> None:
        super().__init__()
        self.config = config
        trunk, heads = config.model.embeddings_and_evoformer, config.model.heads
        self.evoformer = Trunk(trunk, self.outer_product_mean_position)
        self.structure_module = StructureModule(heads.structure_module, trunk.seq_channel, trunk.pair_channel)
        self.heads = {
            name: self.add_sublayer(f"{name}_head", build_head(name, config))
            for name in _READS
            if name not in OPTIONAL_HEADS or heads[name].weight > 0
        }

    @property
    def outer_product_mean_position(self) -> str:
        return self.config.model.global_config.outer_product_mean_position

    def forward(self, passes: Sequence[Inputs], ctx: Context, previous: Recycled | None = None) -> Outputs:
        """Run once for each of `passes`, after any that gave `previous`. Only the last has gradients and outputs."""
        previous = previous or self.nothing_recycled(passes[0].aatype.shape[0])
        for inputs in passes[:-1]:
            previous, ctx = self.recycle(inputs, previous, ctx), ctx.next_pass()
        return self.with_heads(self.fold(passes[-1:], previous, ctx), ctx)

    def recycle(self, inputs: Inputs, previous: Recycled, ctx: Context) -> Recycled:
        """A pass that another follows."""
        with paddle.no_grad():
            return recycled(self.fold([inputs], previous, ctx))

    def with_heads(self, outputs: Outputs, ctx: Context) -> Outputs:
        for name, head in self.heads.items():
            outputs[f"{name}/logits"] = head(outputs[f"representations/{_READS[name]}"], ctx.ops.fp32)

        distogram, error = self.config.model.heads.distogram, self.config.model.heads.predicted_aligned_error
        outputs["distogram/bin_edges"] = linspace(distogram.first_break, distogram.last_break, distogram.num_bins - 1)
        if "predicted_aligned_error" in self.heads:
            outputs["predicted_aligned_error/breaks"] = linspace(0.0, error.max_error_bin, error.num_bins - 1)
        return outputs

    def fold(self, ensemble: Sequence[Inputs], previous: Recycled, ctx: Context) -> Outputs:
        """One pass. The trunk's results are averaged over the `ensemble` of MSA samples, but for the MSA's own."""
        representations = self.evoformer(inputs := ensemble[0], previous, ctx)
        for count, sample in enumerate(ensemble[1:], 2):
            for name, value in self.evoformer(sample, previous, ctx).items():
                if name != "msa":
                    representations[name] = representations[name] + (value - representations[name]) / count
        representations["structure_module"], structure = self.structure_module(
            representations["single"], representations["pair"], inputs, ctx.at("structure")
        )
        return {
            **{f"representations/{name}": value for name, value in representations.items()},
            **{f"structure_module/{name}": value for name, value in structure.items()},
        }

    def nothing_recycled(self, num_res: int) -> Recycled:
        trunk = self.config.model.embeddings_and_evoformer
        shapes = [trunk.msa_channel], [num_res, trunk.pair_channel], [37, 3]
        return Recycled(*(paddle.zeros([num_res, *shape]) for shape in shapes))


def without_values(config: ConfigDict) -> AlphaFold:
    """Its parameters have names and shapes, and take no memory."""
    with paddle.LazyGuard():
        return AlphaFold(config)


def recycled(outputs: Outputs) -> Recycled:
    return Recycled(
        outputs["representations/msa_first_row"],
        outputs["representations/pair"],
        outputs["structure_module/final_atom_positions"],
    )
