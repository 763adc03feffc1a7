"""Finding the residues of a structure's chain in a sequence. Residue numbers alone cannot be trusted."""

import re

import gemmi
import numpy as np

from alphafold_paddle.arrays import Array
from alphafold_paddle.chemistry import residues
from alphafold_paddle.formats.structure import Chain


def pair_residues(chain: Chain, sequence: str) -> Array:
    """For each letter of `sequence`, the index of its residue in `chain`, or -1."""
    ours, theirs = residues.encode(sequence), residues.encode(chain.sequence)
    if len(ours) == len(theirs) and agree(ours, theirs).all():
        return np.arange(len(ours))

    # Numbers that are right but for an offset also settle where the unresolved stretches lie.
    steps, numbers = np.diff(chain.numbers), chain.numbers
    if (steps > 0).all():
        offsets = range(-numbers[0], len(ours) - numbers[-1])
        for offset in sorted(offsets, key=lambda offset: abs(offset + 1)):
            if agree(ours[numbers + offset], theirs).all():
                paired = np.full(len(ours), -1)
                paired[numbers + offset] = np.arange(len(theirs))
                return paired

    scoring = gemmi.AlignmentScoring()
    gap_openings = [0, *np.where(steps > 1, 0, scoring.gapo).tolist(), 0]  # free at the chain's breaks
    alignment = gemmi.align_string_sequences(list(sequence), list(chain.sequence), gap_openings, scoring)
    return columns_of(alignment)


def columns_of(alignment: gemmi.AlignmentResult) -> Array:
    """For each residue of an alignment's query, the index of the target's residue beside it, or -1."""
    columns: list[int] = []
    target = 0
    for count, operation in re.findall(r"(\d+)([MID])", alignment.cigar_str()):
        length = int(count)
        if operation == "I":
            columns += [-1] * length
            continue
        if operation == "M":
            columns += range(target, target + length)
        target += length
    return np.array(columns)


def agree(aatype: Array, other: Array) -> Array:
    """Equal types; the unknown type agrees with any, as tools differ on modified residues."""
    return (aatype == other) | (aatype == residues.UNKNOWN) | (other == residues.UNKNOWN)
