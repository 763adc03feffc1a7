"""An entry's true coordinates, laid out along the sequence of its features."""

from dataclasses import dataclass

import numpy as np

from alphafold_paddle.arrays import Array
from alphafold_paddle.chemistry import atoms, residues
from alphafold_paddle.config.data import Distillation
from alphafold_paddle.data.dataset import Entry
from alphafold_paddle.errors import UserError
from alphafold_paddle.formats.pairing import agree, pair_residues
from alphafold_paddle.formats.structure import Chain, Structure

# Tags and a few mutations pass; another protein does not.
_MIN_IDENTITY = 0.8


class LowConfidence(Exception):
    """A predicted structure that the distillation filter passes over."""


@dataclass(frozen=True)
class Truth:
    positions: Array  # [N_res, 37, 3]
    mask: Array  # [N_res, 37]
    resolution: float  # 0 where there is none: NMR and predictions


def read_truth(entry: Entry, sequence: str, distillation: Distillation | None = None) -> Truth:
    structure = Structure(entry.structure)
    chain_ids = structure.chain_ids if entry.chain_id is None else [entry.chain_id]
    if not chain_ids:
        raise UserError(f"{entry.structure} has no protein chain")
    fits = [_Fit(structure.chain(chain_id), sequence) for chain_id in chain_ids]
    fit = max(fits, key=lambda fit: fit.same.sum())
    chain, shorter = fit.chain, min(len(sequence), len(fit.chain.sequence))
    if fit.same.sum() < _MIN_IDENTITY * shorter:
        raise UserError(
            f"{entry.structure} does not hold the sequence of {entry.features}: "
            f"only {fit.same.sum()} of {shorter} residues match"
        )

    mask = chain.mask[fit.index] * (fit.index >= 0)[:, None]
    mask[~fit.same, atoms.O37 + 1 :] = 0  # a mutated residue gives its backbone only
    if distillation is None:
        return Truth(chain.positions[fit.index] * mask[..., None], mask, structure.resolution or 0.0)

    plddt = chain.b_factors[fit.index] * mask
    mean = plddt[:, atoms.N].sum() / max(mask[:, atoms.N].sum(), 1)
    if mean <= distillation.min_mean_plddt:
        raise LowConfidence(f"its mean pLDDT, {mean:.1f}, is not above {distillation.min_mean_plddt:g}")
    mask *= plddt.max(-1, keepdims=True) > distillation.min_residue_plddt
    return Truth(chain.positions[fit.index] * mask[..., None], mask, 0.0)


class _Fit:
    """How a chain lies on a sequence: each letter's residue, and whether the two are of one type."""

    def __init__(self, chain: Chain, sequence: str) -> None:
        self.chain, self.index = chain, pair_residues(chain, sequence)
        theirs = residues.encode(chain.sequence)[self.index]
        self.same = np.logical_and(self.index >= 0, agree(residues.encode(sequence), theirs))
