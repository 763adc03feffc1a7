"""A step's time on a card. It is a projection from a published block time, and has not been checked on any GPU."""

from typing import NamedTuple

from alphafold_paddle.planning.flops import branch_flops, recomputed, structure_flops
from alphafold_paddle.planning.setup import Part, Setup
from alphafold_paddle.planning.traffic import traffic


class Card(NamedTuple):
    gigabytes: float
    bandwidth: float  # of its memory, in GB/s
    link: float  # to the other cards of its node, in GB/s each way
    runs_triton: bool = True


CARDS = {
    "h100": Card(80, 3350, 450),
    "h200": Card(141, 4800, 450),
    "a100": Card(80, 2039, 300),
    "a100-40": Card(40, 1555, 300),
    "l40s": Card(48, 864, 25),
    "rtx4090": Card(24, 1008, 12),
    "v100": Card(32, 900, 150, runs_triton=False),
    "v100-16": Card(16, 900, 150, runs_triton=False),
}

# The trunk is bound by memory. Uni-Fold takes 26.9 ms for a block's 648 GFLOP in bf16 on an A100: 11.8 FLOPs a byte.
_FLOPS_A_BYTE = 11.8
# The rest are assumptions.
_SLOWER = {"O2": 1.0, "O1": 1.7, "tf32": 2.0, "fp32": 3.0, "plain": 2.0}
_CARDS_A_NODE, _NETWORK, _LINK_EFFICIENCY = 8, 25, 0.6  # the network in GB/s for each card
# However small the tensors, the host needs this long to launch a forward pass: a sub-layer's, and a structure layer's.
_LAUNCH_SECONDS, _STRUCTURE_SECONDS, _EXCHANGE_SECONDS = 3e-4, 3e-3, 1e-4


def step_seconds(setup: Setup, card: Card) -> float:
    level = setup.amp_level if setup.precision.endswith("16") else setup.precision
    rate = 1e9 * card.bandwidth * _FLOPS_A_BYTE / _SLOWER[level] / _SLOWER.get(setup.kernels, 1)
    ranks, bp = [sum(_part_seconds(setup, part, rate) for part in parts) for parts in setup.ranks()], setup.degrees.bp
    trunk = sum(max(ranks[first : first + bp]) for first in range(0, len(ranks), bp))  # the stages take turns
    launches = _STRUCTURE_SECONDS * setup.config.model.heads.structure_module.num_layer
    structure = max(structure_flops(setup.config, setup.sizes.n_res) / rate, launches) * (setup.mean_recycles + 3)
    return setup.local_batch * (trunk + structure) + _exchange_seconds(setup, card)


def _part_seconds(setup: Setup, part: Part, rate: float) -> float:
    learns, dap = setup.weights.shared > 0, setup.degrees.dap
    passes = len(part.blocks) * (setup.mean_recycles + 1 + 2 * learns) + learns * recomputed(
        part.blocks, setup.recompute
    )
    layers = part.msa_branch + part.pair_branch
    launches = len(layers) * (_LAUNCH_SECONDS + 1.3 * _EXCHANGE_SECONDS * (dap > 1))
    return part.stack.repeats * passes * max(branch_flops(layers, part.stack.c_z) / dap / rate, launches)


def _exchange_seconds(setup: Setup, card: Card) -> float:
    """As if none overlapped anything."""
    _, stage, dap, bp = setup.degrees
    spans = {
        "bp": bp,
        "dap": bp * dap,
        "stage": bp * dap * stage,
        "dp": setup.degrees.world,
        "world": setup.degrees.world,
    }
    links = {name: card.link if span <= _CARDS_A_NODE else min(card.link, _NETWORK) for name, span in spans.items()}
    return sum(volume / (1e9 * links[name] * _LINK_EFFICIENCY) for name, volume in traffic(setup).items())
