"""The triangular multiplicative update (Algorithms 11 and 12)."""

from paddle import Tensor

from alphafold_paddle.model.context import Context
from alphafold_paddle.model.initializers import final, ones
from alphafold_paddle.model.layers import LayerNorm, Linear, Module


class TriangleMultiplication(Module):
    """With outgoing edges: z[i, j] from the sum over k of left[i, k] * right[j, k].

    On the transposed pair this is the sum of left[k, j] * right[k, i]: DeepMind's incoming edges.
    """

    def __init__(self, c_z: int, c: int) -> None:
        super().__init__()
        self.layer_norm_input = LayerNorm(c_z)
        self.left_projection = Linear(c_z, c)
        self.right_projection = Linear(c_z, c)
        self.left_gate = Linear(c_z, c, final, bias=ones)
        self.right_gate = Linear(c_z, c, final, bias=ones)
        self.center_layer_norm = LayerNorm(c)
        self.output_projection = Linear(c, c_z, final)
        self.gating_linear = Linear(c_z, c_z, final, bias=ones)

    def forward(self, pair: Tensor, mask: Tensor, ctx: Context) -> Tensor:
        """pair: [n_res, N_res, c_z]. mask: [n_res, N_res]."""
        ops, (rows, num_res, _) = ctx.ops, pair.shape
        normed = self.layer_norm_input(pair, ops)
        left = ops.gate(self.left_projection(normed, ops), self.left_gate(normed, ops), mask)
        right = ops.gate(self.right_projection(normed, ops), self.right_gate(normed, ops), mask)

        def channels_first(x: Tensor) -> Tensor:
            return ops.swap(x.flatten(0, 1)).reshape([-1, x.shape[0], num_res])

        product = ops.matmul(channels_first(left), channels_first(ops.swap(ctx.layout.gather(right))))
        product = ops.swap(product.flatten(1)).reshape([rows, num_res, -1])
        update = self.output_projection(self.center_layer_norm(product, ops), ops)
        return ops.gate(update, self.gating_linear(normed, ops))
