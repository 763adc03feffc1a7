"""Torsion angles, and from them all atoms (Algorithm 20, lines 11 to 14 and 24)."""

from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.geometry import all_atom
from alphafold_paddle.geometry.frames import Frames
from alphafold_paddle.model.initializers import final, he
from alphafold_paddle.model.layers import Linear, Module, numbered
from alphafold_paddle.ops.plain import Ops


class SideChains(Module):
    def __init__(self, config: ConfigDict, c_act: int, c_s: int) -> None:
        super().__init__()
        c = config.num_channel
        self.input_projection = Linear(c_act, c)
        self.input_projection_1 = Linear(c_s, c)
        self.blocks = [
            (
                self.add_sublayer(numbered("resblock1", index), Linear(c, c, he)),
                self.add_sublayer(numbered("resblock2", index), Linear(c, c, final)),
            )
            for index in range(config.num_residual_block)
        ]
        self.unnormalized_angles = Linear(c, 14)

    def forward(self, act: Tensor, single: Tensor, backbone: Frames, aatype: Tensor, ops: Ops) -> dict[str, Tensor]:
        """All L layers at once. act: [L, N_res, c]. single: [N_res, c_s]. backbone: [L, N_res], in A."""
        act = self.input_projection(act, ops, rectify=True) + self.input_projection_1(single, ops, rectify=True)
        for first, second in self.blocks:
            act = act + second(first(act, ops, rectify=True), ops, rectify=True)
        unnormalized = self.unnormalized_angles(act, ops, rectify=True).reshape([*act.shape[:2], 7, 2])
        sin_cos = unnormalized * unnormalized.square().sum(-1, keepdim=True).clip(min=1e-12).rsqrt()
        frames = all_atom.group_frames(aatype, backbone, sin_cos).to_flat()
        return {
            "angles_sin_cos": sin_cos,
            "unnormalized_angles_sin_cos": unnormalized,
            "frames": frames,
            "atom_pos": all_atom.atom14_positions(aatype, frames),
        }
