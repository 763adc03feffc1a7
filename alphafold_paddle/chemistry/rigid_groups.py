"""The eight rigid groups of a residue: backbone, pre-omega, phi, psi and chi1 to chi4 (Table 2)."""

import numpy as np

from alphafold_paddle.arrays import Array
from alphafold_paddle.chemistry import atoms
from alphafold_paddle.chemistry.residues import NAMES, NUM_TYPES

NUM_GROUPS = 8
BACKBONE, PRE_OMEGA, PHI, PSI, CHI1 = range(5)


def rotation_from_axes(x_axis: Array, in_xy_plane: Array, eps: float = 1e-8) -> Array:
    """Gram-Schmidt (Algorithm 21): two [..., 3] vectors to a [..., 3, 3] rotation, axes as columns."""

    def unit(vector: Array) -> Array:
        return vector / np.sqrt(np.sum(vector**2, -1, keepdims=True) + eps)

    x = unit(x_axis)
    y = unit(in_xy_plane - np.sum(in_xy_plane * x, -1, keepdims=True) * x)
    return np.stack([x, y, np.cross(x, y)], -1)


ATOM14_GROUP = np.zeros((NUM_TYPES, 14), np.int32)
ATOM14_POSITION = np.zeros((NUM_TYPES, 14, 3), np.float32)  # in the frame of the atom's group
# A group's frame at torsion 0, in its parent's: the previous chi for chi2 to chi4, otherwise the backbone.
DEFAULT_FRAME = np.zeros((NUM_TYPES, NUM_GROUPS, 4, 4), np.float32)

# What defines a group's frame in a true structure: atom37 slots on -x, at the origin, in the xy plane.
GROUP_ATOM37 = np.zeros((NUM_TYPES, NUM_GROUPS, 3), np.int32)
GROUP_ATOM37[:, BACKBONE] = [atoms.C, atoms.CA, atoms.N]
GROUP_ATOM37[:, PSI] = [atoms.CA, atoms.C, atoms.O37]
GROUP_ATOM37[:, CHI1:] = atoms.CHI_ATOM37[:, :, 1:]
GROUP_EXISTS = np.pad(atoms.CHI_MASK, ((0, 0), (CHI1, 0)))
GROUP_EXISTS[:, [BACKBONE, PSI]] = 1
GROUP_IS_AMBIGUOUS = np.pad(atoms.CHI_PI_PERIODIC, ((0, 0), (CHI1, 0)))


def _frame(origin: Array, x_axis: Array, in_xy_plane: Array) -> Array:
    frame = np.eye(4)
    frame[:3, :3], frame[:3, 3] = rotation_from_axes(x_axis, in_xy_plane, eps=0), origin
    return frame


def _fill_tables(aatype: int, residue: str) -> None:
    xyz = {}
    for slot, (name, group, *position) in enumerate(atoms.IDEAL_ATOMS[residue]):
        ATOM14_GROUP[aatype, slot] = int(group)
        ATOM14_POSITION[aatype, slot] = xyz[name] = np.array(position, np.float64)

    frames, x = DEFAULT_FRAME[aatype], np.array([1.0, 0.0, 0.0])
    frames[BACKBONE] = frames[PRE_OMEGA] = np.eye(4)
    frames[PHI] = _frame(xyz["N"], xyz["N"] - xyz["CA"], x)
    frames[PSI] = _frame(xyz["C"], xyz["C"] - xyz["CA"], xyz["CA"] - xyz["N"])
    for k, (first, second, third, _) in enumerate(atoms.chi_atoms(residue)):
        if k == 0:
            frames[CHI1] = _frame(xyz[third], xyz[third] - xyz[second], xyz[first] - xyz[second])
        else:  # in the parent's frame, the second atom is the origin and the first lies on -x
            frames[CHI1 + k] = _frame(xyz[third], xyz[third], -x)


for _aatype, _residue in enumerate(NAMES):
    _fill_tables(_aatype, _residue)
