"""Residue types and the alphabets that number them."""

import numpy as np

from alphafold_paddle.arrays import Array

LETTERS = "ARNDCQEGHILKMFPSTWYV"
NAMES = (
    "ALA", "ARG", "ASN", "ASP", "CYS", "GLN", "GLU", "GLY", "HIS", "ILE",
    "LEU", "LYS", "MET", "PHE", "PRO", "SER", "THR", "TRP", "TYR", "VAL",
)  # fmt: skip
UNKNOWN, GAP, MASK_TOKEN = 20, 21, 22
NUM_TYPES = 21  # the 20 amino acids and UNKNOWN
GLYCINE, PROLINE, ARGININE = (LETTERS.index(letter) for letter in "GPR")

# Feature pickles number MSA and template residues alphabetically, as HHblits does.
HHBLITS_LETTERS = "ACDEFGHIKLMNPQRSTVWYX-"
FROM_HHBLITS = np.array([(LETTERS + "X-").index(letter) for letter in HHBLITS_LETTERS], np.uint8)
# By ASCII code. As in AlphaFold's MSAs, B, Z and U count as D, E and C; any other letter is unknown.
FROM_MSA_LETTER = np.full(256, UNKNOWN, np.uint8)
FROM_MSA_LETTER[list(f"{LETTERS}BZU-".encode())] = [*range(20), *map(LETTERS.index, "DEC"), GAP]


def encode(sequence: str) -> Array:
    """One-letter codes to residue types [N_res]; any other letter is UNKNOWN."""
    return np.array([LETTERS.index(x) if x in LETTERS else UNKNOWN for x in sequence], np.int32)


def decode(aatype: Array) -> str:
    """Residue types [N_res] to one-letter codes."""
    return "".join((LETTERS + "X")[index] for index in aatype)
