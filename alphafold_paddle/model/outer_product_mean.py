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
        ops = ctx.ops
        normed = self.layer_norm_input(msa_t, ops)
        left = ops.gate(self.left_projection(normed, ops), factor=mask.columns)
        right = ctx.layout.gather(ops.gate(self.right_projection(normed, ops), factor=mask.columns))
        num_res, num_seq, c = right.shape
        right = ops.swap(right).reshape([1, num_seq, num_res * c])

        def project(left: Tensor) -> Tensor:
            outer = ops.matmul(ops.swap(left, 1).reshape([1, -1, num_seq]), right)  # summed over the rows
            outer = ops.swap(outer.reshape([-1, c, num_res, c]), 1).flatten(2)  # [n_res, N_res, c * c]
            return ops.linear(outer, self.output_w.flatten(0, 1), self.output_b)

        # As in DeepMind's code, the bias is divided too.
        return ops.gate(ctx.chunked(project, left, size=self.chunk_size), factor=1 / (1e-3 + mask.shared_rows))
