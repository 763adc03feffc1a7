"""What the losses compare against: a true structure as atoms, frames and angles."""

import numpy as np

from alphafold_paddle.arrays import Array, Arrays
from alphafold_paddle.chemistry import atoms, rigid_groups
from alphafold_paddle.data.torsions import pseudo_beta, torsion_angles


def make_labels(aatype: Array, positions: Array, mask: Array, resolution: float) -> Arrays:
    """Labels from atom37 `positions` [N_res, 37, 3] and their `mask`; computed in float64."""
    positions = positions.astype(np.float64) * mask[..., None]
    sin_cos, defined = torsion_angles(aatype, positions, mask)
    beta, beta_mask = pseudo_beta(aatype, positions, mask)
    labels = {
        "all_atom_positions": positions,
        "all_atom_mask": mask,
        "pseudo_beta": beta,
        "pseudo_beta_mask": beta_mask,
        "chi_angles": np.arctan2(sin_cos[:, 3:, 0], sin_cos[:, 3:, 1]) * defined[:, 3:],
        "chi_mask": defined[:, 3:],
        "resolution": np.array(resolution),
        **_atom14(aatype, positions, mask),
        **_frames(aatype, positions, mask),
    }
    return {key: value.astype(np.float32) for key, value in labels.items()}


def _atom14(aatype: Array, positions: Array, mask: Array) -> Arrays:
    """The true atoms under the file's names and under the symmetric alternative."""
    rows = np.arange(len(aatype))[:, None]
    slots, twins = atoms.ATOM14_TO_ATOM37[aatype], atoms.ATOM14_TWIN[aatype]
    exists = mask[rows, slots] * atoms.ATOM14_MASK[aatype]
    packed = positions[rows, slots] * exists[..., None]
    return {
        "atom14_gt_positions": packed,
        "atom14_gt_exists": exists,
        "atom14_alt_gt_positions": packed[rows, twins],
        "atom14_alt_gt_exists": exists[rows, twins],
        "atom14_atom_is_ambiguous": atoms.ATOM14_IS_AMBIGUOUS[aatype],
    }


def _frames(aatype: Array, positions: Array, mask: Array) -> Arrays:
    """Rigid-group frames as [N_res, 8, 12] (rotation, translation), and the backbone's as quaternions."""
    rows, slots = np.arange(len(aatype))[:, None, None], rigid_groups.GROUP_ATOM37[aatype]
    on_negative_x, origin, in_plane = np.moveaxis(positions[rows, slots], 2, 0)
    exists = rigid_groups.GROUP_EXISTS[aatype] * mask[rows, slots].prod(-1)
    ambiguous = rigid_groups.GROUP_IS_AMBIGUOUS[aatype]

    rotation = rigid_groups.rotation_from_axes(origin - on_negative_x, in_plane - origin)
    rotation[:, rigid_groups.BACKBONE] *= [-1, 1, -1]  # C lies on the backbone's positive x
    half_turn = np.where(ambiguous[..., None, None], [1, -1, -1], 1)

    def flat(rotation: Array) -> Array:
        return np.concatenate([rotation.reshape(*exists.shape, 9), origin], -1) * exists[..., None]

    affine = np.concatenate([_quaternion(rotation[:, 0]), origin[:, 0]], -1)
    return {
        "rigidgroups_gt_frames": flat(rotation),
        "rigidgroups_alt_gt_frames": flat(rotation * half_turn),
        "rigidgroups_gt_exists": exists,
        "rigidgroups_group_exists": rigid_groups.GROUP_EXISTS[aatype],
        "rigidgroups_group_is_ambiguous": ambiguous,
        "backbone_affine_tensor": np.where(exists[:, :1], affine, np.eye(1, 7)),
        "backbone_affine_mask": exists[:, 0],
    }


def _quaternion(rotation: Array) -> Array:
    """[N, 3, 3] to (w, x, y, z). Every row of the matrix 4 q q^T is a multiple of q; take the longest."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = np.moveaxis(rotation, 0, -1)
    outer = np.array(
        [
            [1 + xx + yy + zz, zy - yz, xz - zx, yx - xy],
            [zy - yz, 1 + xx - yy - zz, xy + yx, xz + zx],
            [xz - zx, xy + yx, 1 - xx + yy - zz, yz + zy],
            [yx - xy, xz + zx, yz + zy, 1 - xx - yy + zz],
        ]
    )
    longest = outer[np.einsum("iin->in", outer).argmax(0), :, np.arange(len(rotation))]
    return longest / np.linalg.norm(longest, axis=-1, keepdims=True)
