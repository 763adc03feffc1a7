"""Torsion angles and pseudo-beta atoms of given coordinates, for labels and templates alike."""

import numpy as np

from alphafold_paddle.arrays import Array, Arrays, one_hot
from alphafold_paddle.chemistry import atoms, residues
from alphafold_paddle.chemistry.rigid_groups import rotation_from_axes

TEMPLATE_ATOM_KEYS = ("template_aatype", "template_all_atom_positions", "template_all_atom_masks")


def pseudo_beta(aatype: Array, positions: Array, mask: Array) -> tuple[Array, Array]:
    """CB, or CA for glycine: [..., 3] positions and their [...] mask."""
    glycine = aatype == residues.GLYCINE
    return (
        np.where(glycine[..., None], positions[..., atoms.CA, :], positions[..., atoms.CB37, :]),
        np.where(glycine, mask[..., atoms.CA], mask[..., atoms.CB37]),
    )


def torsion_angles(aatype: Array, positions: Array, mask: Array) -> tuple[Array, Array]:
    """Pre-omega, phi, psi and chi1-4 of one chain: (sin, cos) [N_res, 7, 2] and their mask [N_res, 7].

    Undefined angles are not zeroed, as DeepMind's weights expect. In float32 they would be amplified
    rounding noise, different on every device; float64 makes them repeatable.
    """
    aatype = np.clip(aatype, 0, residues.UNKNOWN)
    # Slots 37 and up are the previous residue's.
    table = np.concatenate([positions, mask[..., None]], -1, dtype=np.float64)
    table = np.concatenate([table, np.pad(table[:-1], ((1, 0), (0, 0), (0, 0)))], 1)
    n, ca, c = atoms.N, atoms.CA, atoms.C
    backbone = [[37 + ca, 37 + c, n, ca], [37 + c, n, ca, c], [n, ca, c, atoms.O37]]
    slots = np.concatenate([np.broadcast_to(backbone, (len(aatype), 3, 4)), atoms.CHI_ATOM37[aatype]], 1)
    quartets = table[np.arange(len(aatype))[:, None, None], slots]  # [N_res, 7, 4 atoms, xyz and mask]

    first, second, third, fourth = np.moveaxis(quartets[..., :3], 2, 0)
    rotation = rotation_from_axes(third - second, first - third)
    sin_cos = np.einsum("raij,rai->raj", rotation, fourth - third)[..., :0:-1]  # local z and y
    sin_cos = sin_cos / np.sqrt(np.sum(sin_cos**2, -1, keepdims=True) + 1e-8)
    sin_cos[:, 2] *= -1  # psi is measured to O, which lies opposite the next N
    defined = quartets[..., 3].prod(-1)
    defined[:, 3:] *= atoms.CHI_MASK[aatype]
    return sin_cos, defined


def template_torsion_features(features: Arrays) -> Arrays:
    """`template_angle_feat` [N_templ, N_res, 57], and the mask of its MSA rows: where psi is defined."""
    rows, row_masks = [], []
    for aatype, positions, mask in zip(*(features[key] for key in TEMPLATE_ATOM_KEYS), strict=True):
        sin_cos, defined = torsion_angles(aatype, positions, mask)
        flip = np.pad(atoms.CHI_PI_PERIODIC[np.clip(aatype, 0, residues.UNKNOWN)], ((0, 0), (3, 0)))
        alternative = sin_cos * (1 - 2 * flip[..., None])
        parts = [one_hot(aatype, 22), sin_cos.reshape(-1, 14), alternative.reshape(-1, 14), defined]
        rows.append(np.concatenate(parts, -1))
        row_masks.append(defined[:, 2])
    return {
        "template_angle_feat": np.array(rows, np.float32),
        "template_angle_mask": np.array(row_masks, np.float32),
    }
