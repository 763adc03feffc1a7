"""The losses on torsion angles (Algorithm 27). Both average over the structure module's L layers."""

import paddle
from paddle import Tensor

from alphafold_paddle.chemistry import atoms
from alphafold_paddle.geometry.tables import Table
from alphafold_paddle.losses.labels import Labels
from alphafold_paddle.losses.reductions import masked_mean

_ALTERNATIVE_SIGN = Table(1 - 2 * atoms.CHI_PI_PERIODIC[..., None])


def chi_loss(sin_cos: Tensor, aatype: Tensor, labels: Labels) -> Tensor:
    """sin_cos: [L, N_res, 7, 2]. An angle that is the same after a half turn takes the nearer of the two."""
    predicted, true = sin_cos[:, :, 3:], paddle.stack([labels.chi_angles.sin(), labels.chi_angles.cos()], -1)
    errors = [(predicted - target).square().sum(-1) for target in (true, true * _ALTERNATIVE_SIGN[aatype])]
    return masked_mean(paddle.minimum(*errors), labels.chi_mask, 1e-10)


def angle_norm_loss(unnormalized: Tensor, seq_mask: Tensor) -> Tensor:
    """Keeps the raw (sin, cos) pairs [L, N_res, 7, 2] near the unit circle."""
    norms = (unnormalized.square().sum(-1) + 1e-6).sqrt()
    return masked_mean((norms - 1).abs(), seq_mask.unsqueeze(-1), 1e-10)
