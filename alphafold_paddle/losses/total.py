"""The training loss: every term, unweighted, and their weighted sum (equation 7)."""

import math
from collections.abc import Callable, Mapping

from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.config.train import loss_weight_stages
from alphafold_paddle.errors import UserError
from alphafold_paddle.geometry.frames import Frames
from alphafold_paddle.losses import fape, torsions
from alphafold_paddle.losses.heads import HEAD_LOSSES
from alphafold_paddle.losses.labels import Labels
from alphafold_paddle.losses.reductions import total
from alphafold_paddle.losses.violations import violation_terms
from alphafold_paddle.metrics.scores import ACCURACY
from alphafold_paddle.model.alphafold import Outputs
from alphafold_paddle.model.inputs import Inputs

_RESERVED = {"split", "step", "loss", "grad_norm", "lr", "num_recycle", "examples", "plddt", "ptm", *ACCURACY}

Term = Callable[[Outputs, Inputs, Labels], Tensor]
Weights = Mapping[str, Tensor | float]

_STRUCTURE_PARTS = ("backbone_fape", "sidechain_fape", "chi", "angle_norm", "violation")
_HEADS = ("structure_module", *HEAD_LOSSES)
_NEVER_REACHED = 1e30  # a distance


class Loss:
    """A run's loss: its weights at each step, and any terms of the user's own."""

    def __init__(self, train: ConfigDict, heads: ConfigDict) -> None:
        self.stages = loss_weight_stages(train, heads)
        self.extra_terms: Mapping[str, tuple[float, Term]] = {}  # with their weights

    def __call__(self, step: int, outputs: Outputs, inputs: Inputs, labels: Labels) -> dict[str, Tensor]:
        return self.weighted(self.weights_at(step), outputs, inputs, labels)

    def weights_at(self, step: int) -> dict[str, float]:
        return term_weights(next(heads for first, heads in reversed(self.stages) if first <= step))

    def weighted(self, weights: Weights, outputs: Outputs, inputs: Inputs, labels: Labels) -> dict[str, Tensor]:
        """Every term and `total`, with some step's `weights_at`. They may be tensors."""
        terms = loss_terms(outputs, inputs, labels, self.stages[0][1], weights)
        for name, (weight, term) in self.extra_terms.items():
            if name in terms or name in _RESERVED:
                raise UserError(f"the loss term {name!r} has a name that the log uses already")
            if not isinstance(value := term(outputs, inputs, labels), Tensor) or math.prod(value.shape) != 1:
                raise UserError(f"the loss term {name!r} must return a tensor of one number")
            terms[name] = value.reshape([]).astype("float32")
            terms["total"] = terms["total"] + weight * terms[name]
        return terms


def term_weights(heads: ConfigDict) -> dict[str, float]:
    """Of the heads, and of the parts of the structure module's term.

    `violation` is left out at a weight of 0: it is costly, and so not computed merely to be logged.
    """
    config = heads.structure_module
    share, violation = config.sidechain.weight_frac, config.structural_violation_loss_weight
    parts = zip(_STRUCTURE_PARTS, (1 - share, share, config.chi_weight, config.angle_norm_weight), strict=False)
    return (
        {name: heads[name].weight for name in _HEADS}
        | dict(parts)
        | ({"violation": violation} if violation > 0 else {})
    )


def loss_terms(
    outputs: Outputs, inputs: Inputs, labels: Labels, heads: ConfigDict, weights: Weights | None = None
) -> dict[str, Tensor]:
    """`total`, a term for each of the model's heads, and the parts of `structure_module`'s.

    `weights` take the place of the `term_weights` in `heads`.
    """
    weights = weights or term_weights(heads)
    terms = _structure_terms(outputs, inputs, labels, heads.structure_module, "violation" in weights)
    terms["structure_module"] = total(terms[name] * weights[name] for name in _STRUCTURE_PARTS if name in terms)
    for name, loss in HEAD_LOSSES.items():
        if f"{name}/logits" in outputs:
            terms[name] = loss(outputs, inputs, labels) * _resolution_gate(labels.resolution, heads[name])
    terms["total"] = total(terms[name] * weights[name] for name in _HEADS if name in terms)
    return terms


def _resolution_gate(resolution: Tensor, head: ConfigDict) -> Tensor | float:
    """1 or 0. The confidence heads learn only from good crystal and cryo-EM structures."""
    if not head.get("filter_by_resolution"):
        return 1.0
    return (resolution.clip(head.min_resolution, head.max_resolution) == resolution).astype("float32")


def _structure_terms(
    outputs: Outputs, inputs: Inputs, labels: Labels, config: ConfigDict, with_violations: bool
) -> dict[str, Tensor]:
    def output(name: str) -> Tensor:
        return outputs[f"structure_module/{name}"]

    backbones, atom14, side = Frames.from_affine(output("traj")), output("final_atom14_positions"), config.sidechain
    clamp = (1 - labels.use_clamped_fape) * _NEVER_REACHED + config.fape.clamp_distance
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
    if with_violations:
        violations = violation_terms(atom14, inputs, config)
        terms |= violations | {"violation": total(violations.values())}
    return terms
