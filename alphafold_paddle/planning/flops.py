"""The floating-point operations of the matrix products. A backward pass has twice those of its forward pass."""

from collections.abc import Iterable

from ml_collections import ConfigDict

from alphafold_paddle.config.model import recompute_interval
from alphafold_paddle.planning.sizes import Sizes, Stack, SubLayer, stacks


def branch_flops(branch: Iterable[SubLayer], c_z: int) -> int:
    """Forward."""
    total = 0
    for kind, rows, length, c, width, heads, has_bias in branch:
        for_a_cell = {
            "attention": 5 * c * width + 2 * length * width,
            "global": 3 * c * width + 2 * width,
            "transition": 2 * c * width,
            "triangle": 5 * c * width + c * c + length * width,
            "outer": 2 * c * width + rows * width**2 + rows * width**2 * c_z // length,
        }[kind]
        total += 2 * (rows * length * for_a_cell + has_bias * length**2 * c_z * heads)
    return total


def recomputed(blocks: Iterable[int], interval: int) -> int:
    """How many of these blocks run again in the backward pass."""
    return sum(index % interval == 0 for index in blocks) if interval else 0


def block_passes(stack: Stack, num_recycle: float, interval: int) -> float:
    """An example's work in a stack, in forward passes of one block."""
    return stack.repeats * (stack.blocks * (num_recycle + 3) + recomputed(range(stack.blocks), interval))


def structure_flops(config: ConfigDict, n_res: int) -> int:
    """Forward."""
    module, c_z = config.model.heads.structure_module, config.model.embeddings_and_evoformer.pair_channel
    keys, values = module.num_scalar_qk + 3 * module.num_point_qk, module.num_scalar_v + 3 * module.num_point_v
    linear = module.num_head * (2 * keys + 2 * values + c_z) + module.num_layer_in_transition * module.num_channel
    return (
        2 * module.num_layer * n_res * (linear * module.num_channel + n_res * module.num_head * (keys + values + c_z))
    )


def example_flops(config: ConfigDict, sizes: Sizes, num_recycle: float) -> float:
    """With recompute. The embedders, heads and losses, under 1% at full size, are left out."""
    interval, total = recompute_interval(config), structure_flops(config, sizes.n_res) * (num_recycle + 3)
    for stack in stacks(config, sizes):
        total += block_passes(stack, num_recycle, interval) * branch_flops(
            stack.msa_branch + stack.pair_branch, stack.c_z
        )
    return total
