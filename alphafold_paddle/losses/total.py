"""The training loss: every term, unweighted, and their weighted sum (equation 7)."""

import math
from collections.abc import Callable, Mapping

import paddle
from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.config.train import loss_weight_stages
from alphafold_paddle.errors import UserError
from alphafold_paddle.geometry.frames import Frames
from alphafold_paddle.losses import fape, torsions
from alphafold_paddle.losses.heads import HEAD_LOSSES
from alphafold_paddle.losses.labels import Labels
from alphafold_paddle.losses.violations import violation_terms
from alphafold_paddle.metrics.scores import ACCURACY
from alphafold_paddle.model.alphafold import Outputs
from alphafold_paddle.model.inputs import Inputs

_RESERVED = {"split", "step", "loss", "grad_norm", "lr", "num_recycle", "examples", "plddt", "ptm", *ACCURACY}

Term = Callable[[Outputs, Inputs, Labels], Tensor]


class Loss:
    """A run's loss: its weights at each step, and any terms of the user's own."""

    def __init__(self, train: ConfigDict, heads: ConfigDict) -> None:
        self.stages = loss_weight_stages(train, heads)
        self.extra_terms: Mapping[str, tuple[float, Term]] = {}  # with their weights

    def __call__(self, step: int, outputs: Outputs, inputs: Inputs, labels: Labels) -> dict[str, Tensor]:
        heads = next(heads for first, heads in reversed(self.stages) if first <= step)
        terms = loss_terms(outputs, inputs, labels, heads)
        for name, (weight, term) in self.extra_terms.items():
            if name in terms or name in _RESERVED:
                raise UserError(f"the loss term {name!r} has a name that the log uses already")
            if not isinstance(value := term(outputs, inputs, labels), Tensor) or math.prod(value.shape) != 1:
                raise UserError(f"the loss term {name!r} must return a tensor of one number")
            terms[name] = value.reshape([]).astype("float32")
            terms["total"] = terms["total"] + weight * terms[name]
        return terms


def loss_terms(outputs: Outputs, inputs: Inputs, labels: Labels, heads: ConfigDict) -> dict[str, Tensor]:
    """`total`, a term for each of the model's heads, and the parts of `structure_module`'s."""
    terms = _structure_terms(outputs, inputs, labels, heads.structure_module)
    for name, loss in HEAD_LOSSES.items():
        if f"{name}/logits" in outputs:
            trusted = _passes_resolution_gate(labels.resolution, heads[name])
            terms[name] = loss(outputs, inputs, labels) * float(trusted)
    terms["total"] = paddle.add_n([head.weight * terms[name] for name, head in heads.items() if name in terms])
    return terms


def _passes_resolution_gate(resolution: float, head: ConfigDict) -> bool:
    """The confidence heads learn only from good crystal and cryo-EM structures."""
    if not head.get("filter_by_resolution"):
        return True
    return head.min_resolution <= round(resolution, 6) <= head.max_resolution  # it has been through fp32


def _structure_terms(outputs: Outputs, inputs: Inputs, labels: Labels, config: ConfigDict) -> dict[str, Tensor]:
    def output(name: str) -> Tensor:
        return outputs[f"structure_module/{name}"]

    backbones, atom14, side = Frames.from_affine(output("traj")), output("final_atom14_positions"), config.sidechain
    clamp = config.fape.clamp_distance if labels.use_clamped_fape else None
    by_layer = fape.backbone_target(labels).fape(
        backbones, backbones.translation, clamp, config.fape.loss_unit_distance
    )
    renamed = fape.all_atom_target(labels, fape.alternative_naming_is_better(atom14, labels))
    groups = Frames.from_flat(output("sidechains/frames")[-1].flatten(0, 1))
    terms = {
        "backbone_fape": by_layer.mean(),
        "backbone_fape_last_layer": by_layer[-1],  # a metric only
        "sidechain_fape": renamed.fape(groups, atom14.flatten(0, 1), side.atom_clamp_distance, side.length_scale),
        "chi": torsions.chi_loss(output("sidechains/angles_sin_cos"), inputs.aatype, labels),
        "angle_norm": torsions.angle_norm_loss(output("sidechains/unnormalized_angles_sin_cos"), inputs.seq_mask),
    }
    weights = {
        "backbone_fape": 1 - side.weight_frac,
        "sidechain_fape": side.weight_frac,
        "chi": config.chi_weight,
        "angle_norm": config.angle_norm_weight,
    }
    if config.structural_violation_loss_weight > 0:  # costly, so not computed merely to be logged
        violations = violation_terms(atom14, inputs, config)
        terms |= violations | {"violation": paddle.add_n(list(violations.values()))}
        weights["violation"] = config.structural_violation_loss_weight
    return terms | {"structure_module": paddle.add_n([weight * terms[name] for name, weight in weights.items()])}
