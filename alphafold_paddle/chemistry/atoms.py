"""The heavy atoms of each residue type, in AlphaFold's two layouts.

atom37 has a slot for every atom name; atom14 packs a residue's own atoms. Tables are indexed by
residue type, and the row of the unknown type is empty.
"""

from collections import defaultdict
from importlib import resources

import numpy as np

from alphafold_paddle.arrays import Array
from alphafold_paddle.chemistry.residues import NAMES, NUM_TYPES


def read_table(name: str) -> dict[str, list[list[str]]]:
    """The rows of a file in `tables/`, by residue name."""
    rows = defaultdict(list)
    for line in (resources.files(__package__) / "tables" / name).read_text().splitlines():
        if not line.startswith("#"):
            residue, *fields = line.split()
            rows[residue].append(fields)
    return dict(rows)


ATOM37_NAMES = (
    "N", "CA", "C", "CB", "O", "CG", "CG1", "CG2", "OG", "OG1", "SG", "CD", "CD1", "CD2", "ND1", "ND2",
    "OD1", "OD2", "SD", "CE", "CE1", "CE2", "CE3", "NE", "NE1", "NE2", "OE1", "OE2", "CH2", "NH1", "NH2",
    "OH", "CZ", "CZ2", "CZ3", "NZ", "OXT",
)  # fmt: skip
ATOM37_SLOT = {name: slot for slot, name in enumerate(ATOM37_NAMES)}
N, CA, C = 0, 1, 2  # the same slots in both layouts
CB37, O37 = ATOM37_SLOT["CB"], ATOM37_SLOT["O"]

IDEAL_ATOMS = read_table("atoms.txt")
ATOM14_NAMES = {residue: [row[0] for row in IDEAL_ATOMS[residue]] for residue in NAMES}

# Chi angle k is the dihedral of atoms k to k + 3 along N, CA, CB and then these.
_CHI_PATHS = {
    "ARG": "CG CD NE CZ", "ASN": "CG OD1", "ASP": "CG OD1", "CYS": "SG", "GLN": "CG CD OE1",
    "GLU": "CG CD OE1", "HIS": "CG ND1", "ILE": "CG1 CD1", "LEU": "CG CD1", "LYS": "CG CD CE NZ",
    "MET": "CG SD CE", "PHE": "CG CD1", "PRO": "CG CD", "SER": "OG", "THR": "OG1", "TRP": "CG CD1",
    "TYR": "CG CD1", "VAL": "CG1",
}  # fmt: skip

# Pairs of atoms that a half turn of the residue's last chi angle exchanges.
_SYMMETRIC_PAIRS = {
    "ASP": [("OD1", "OD2")],
    "GLU": [("OE1", "OE2")],
    "PHE": [("CD1", "CD2"), ("CE1", "CE2")],
    "TYR": [("CD1", "CD2"), ("CE1", "CE2")],
}

_VAN_DER_WAALS_RADIUS = {"C": 1.7, "N": 1.55, "O": 1.52, "S": 1.8}


def chi_atoms(residue: str) -> list[list[str]]:
    """The four atom names of each of a residue's chi angles."""
    path = ["N", "CA", "CB", *_CHI_PATHS.get(residue, "").split()]
    return [path[k : k + 4] for k in range(len(path) - 3)]


def _table(*shape: int, dtype: type = np.float32) -> Array:
    return np.zeros((NUM_TYPES, *shape), dtype)


ATOM14_MASK, ATOM37_MASK = _table(14), _table(37)
ATOM14_TO_ATOM37, ATOM37_TO_ATOM14 = _table(14, dtype=np.int32), _table(37, dtype=np.int32)
ATOM14_RADIUS = _table(14)
ATOM14_TWIN = _table(14, dtype=np.int32) + np.arange(14)  # the slot that an atom takes when renamed
CHI_ATOM37 = _table(4, 4, dtype=np.int32)
CHI_MASK, CHI_PI_PERIODIC = _table(4), _table(4)


def _fill_tables(aatype: int, residue: str) -> None:
    names = ATOM14_NAMES[residue]
    for slot, name in enumerate(names):
        slot37 = ATOM37_SLOT[name]
        ATOM14_MASK[aatype, slot] = ATOM37_MASK[aatype, slot37] = 1
        ATOM14_TO_ATOM37[aatype, slot], ATOM37_TO_ATOM14[aatype, slot37] = slot37, slot
        ATOM14_RADIUS[aatype, slot] = _VAN_DER_WAALS_RADIUS[name[0]]
    chis = chi_atoms(residue)
    for k, quartet in enumerate(chis):
        CHI_ATOM37[aatype, k] = [ATOM37_SLOT[name] for name in quartet]
        CHI_MASK[aatype, k] = 1
    for pair in _SYMMETRIC_PAIRS.get(residue, []):
        slots = [names.index(name) for name in pair]
        ATOM14_TWIN[aatype, slots] = slots[::-1]
        CHI_PI_PERIODIC[aatype, len(chis) - 1] = 1


for _aatype, _residue in enumerate(NAMES):
    _fill_tables(_aatype, _residue)

ATOM14_IS_AMBIGUOUS = (np.arange(14) != ATOM14_TWIN).astype(np.float32)
