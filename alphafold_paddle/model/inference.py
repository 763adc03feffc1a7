"""Running the model without gradients, NumPy in and out."""

from collections.abc import Sequence

import paddle

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.metrics import confidence
from alphafold_paddle.model.alphafold import AlphaFold, Outputs
from alphafold_paddle.model.context import Context
from alphafold_paddle.model.inputs import Inputs
from alphafold_paddle.ops.plain import Ops
from ppfleetx_ext.layout import Layout


def infer(model: AlphaFold, passes: Sequence[Arrays], ops: Ops, layout: Layout) -> Outputs:
    """Without dropout, and in chunks of `subbatch_size` rows."""
    ctx = Context(ops, layout, chunk_size=model.config.model.global_config.subbatch_size)
    with paddle.no_grad():
        return model([Inputs.from_features(features) for features in passes], ctx)


def confidence_scores(outputs: Arrays, features: Arrays) -> Arrays:
    """`plddt` and, with an aligned-error head, `pae` and `ptm`; over the real residues only."""
    real = features["seq_mask"] > 0
    scores = {"plddt": confidence.plddt(outputs["predicted_lddt/logits"][real])}
    if "predicted_aligned_error/logits" in outputs:
        logits, breaks = (
            outputs["predicted_aligned_error/logits"][real][:, real],
            outputs["predicted_aligned_error/breaks"],
        )
        scores |= {"pae": confidence.aligned_error(logits, breaks), "ptm": confidence.predicted_tm(logits, breaks)}
    return scores
