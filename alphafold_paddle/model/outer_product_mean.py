"""How the MSA informs the pair representation (Algorithm 10)."""

from paddle import Tensor

from alphafold_paddle.model.context import Context, GridMask
from alphafold_paddle.model.initializers import Final, he, zeros
from alphafold_paddle.model.layers import LayerNorm, Linear, Module


class OuterProductMean(Module):
    def __init__(self, c_m: int, c_z: int, c: int, chunk_size: int) -> None:
        super().__init__()
        self.chunk_size = chunk_size
        self.layer_norm_input = LayerNorm(c_m)
        self.left_projection = Linear(c_m, c)
        self.right_projection = Linear(c_m, c)
        self.output_w = self.parameter([c, c, c_z], Final(he))
        self.output_b = self.parameter([c_z], zeros)

    def forward(self, msa_t: Tensor, mask: GridMask, ctx: Context) -> Tensor:
        """From the transposed MSA [n_res, N_seq, c_m] to an update of the pair [n_res, N_res, c_z]."""
        ops, layers = ctx.ops, (self.layer_norm_input, self.left_projection, self.right_projection)
        left, right = ops.outer_operands(msa_t, mask.columns, *layers, ctx.layout.start_gather)

        def mean(left: Tensor, factor: Tensor) -> Tensor:
            """As in DeepMind's code, the bias is divided too."""
            return ops.outer_product(left, right, self.output_w, self.output_b, factor)

        return ctx.chunked(mean, left, mask.mean_factor, size=self.chunk_size)
