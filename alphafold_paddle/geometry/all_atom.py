"""From backbone frames and torsion angles to every atom (Algorithms 24 and 25)."""

import numpy as np
import paddle
from paddle import Tensor

from alphafold_paddle import arrays
from alphafold_paddle.chemistry import atoms, rigid_groups
from alphafold_paddle.geometry.frames import Frames, batched_matmul
from alphafold_paddle.geometry.tables import Table

_DEFAULT_ROTATION = Table(rigid_groups.DEFAULT_FRAME[..., :3, :3])
_DEFAULT_TRANSLATION = Table(rigid_groups.DEFAULT_FRAME[..., :3, 3])
_POSITION_IN_GROUP = Table(rigid_groups.ATOM14_POSITION)
# Selections as matrices, whose rows are zero for atoms that a residue lacks.
_GROUP_OF_ATOM = Table(arrays.one_hot(rigid_groups.ATOM14_GROUP, 8) * atoms.ATOM14_MASK[..., None])
_ATOM37_FROM_ATOM14 = Table(arrays.one_hot(atoms.ATOM37_TO_ATOM14, 14) * atoms.ATOM37_MASK[..., None])
# A rotation about x, by rows, from (sin, cos, 1).
_ABOUT_X = Table(np.array([[0, 0, 0, 0, 0, -1, 0, 1, 0], [0, 0, 0, 0, 1, 0, 0, 0, 1], [1] + [0] * 8], float))
_NO_TURN = Table(np.array([0.0, 1.0]))  # its sine and cosine


def group_frames(aatype: Tensor, backbone: Frames, sin_cos: Tensor) -> Frames:
    """The global frames [L, N_res, 8] of the rigid groups, from backbones [L, N_res] and angles [L, N_res, 7, 2]."""
    layers, num_res = sin_cos.shape[:2]
    no_turn = _NO_TURN.tensor.expand([layers, num_res, 1, 2])
    angles = paddle.concat([paddle.concat([no_turn, sin_cos], 2), paddle.ones([layers, num_res, 8, 1])], -1)
    turns = paddle.matmul(angles, _ABOUT_X.tensor).reshape([layers, num_res, 8, 3, 3])
    in_parent = Frames(
        batched_matmul(_DEFAULT_ROTATION[aatype], turns), _DEFAULT_TRANSLATION[aatype].expand([layers, num_res, 8, 3])
    )

    groups = [backbone[:, :, None].compose(in_parent[:, :, : rigid_groups.CHI1 + 1])]
    for group in range(rigid_groups.CHI1 + 1, rigid_groups.NUM_GROUPS):  # each chi hangs on the one before
        groups.append(groups[-1][:, :, -1:].compose(in_parent[:, :, group : group + 1]))
    return Frames(paddle.concat([g.rotation for g in groups], 2), paddle.concat([g.translation for g in groups], 2))


def atom14_positions(aatype: Tensor, flat_frames: Tensor) -> Tensor:
    """[L, N_res, 14, 3] from the groups' frames [L, N_res, 8, 12]; absent atoms are at 0."""
    frames = Frames.from_flat(batched_matmul(_GROUP_OF_ATOM[aatype], flat_frames))
    return frames.apply(_POSITION_IN_GROUP[aatype].unsqueeze(-2)).squeeze(-2)


def atom14_to_atom37(aatype: Tensor, positions: Tensor) -> Tensor:
    """[N_res, 14, 3] to [N_res, 37, 3]."""
    return paddle.matmul(_ATOM37_FROM_ATOM14[aatype], positions)
