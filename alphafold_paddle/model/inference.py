"""Running the model without gradients, NumPy in and out."""

from collections.abc import Sequence

import paddle

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.metrics import confidence
from alphafold_paddle.model.alphafold import AlphaFold, Outputs
from alphafold_paddle.model.context import Context
from alphafold_paddle.model.inputs import Inputs
from alphafold_paddle.ops.plain import MAX_LOGITS, Ops
from alphafold_paddle.ops.precision import Precision
from ppfleetx_ext.layout import Layout


def infer(model: AlphaFold, passes: Sequence[Arrays], ops: Ops, layout: Layout) -> Outputs:
    """Without dropout, and in chunks of `subbatch_size` rows."""
    ctx = Context(ops, layout, chunk_size=model.config.model.global_config.subbatch_size)
    with paddle.no_grad():
        return model([Inputs.from_features(features) for features in passes], ctx)


def inference_bytes(model: AlphaFold, features: Arrays, ops: Ops, dap_degree: int) -> float:
    """About what `infer` needs on each CPU rank. The factors are measured peaks of resident memory."""
    trunk, chunk = model.config.model.embeddings_and_evoformer, model.config.model.global_config.subbatch_size
    (num_seq, num_res), num_extra = features["msa_mask"].shape, len(features["extra_msa_mask"])
    pair = num_res**2 * trunk.pair_channel
    msa = num_res * max(num_seq * trunk.msa_channel, num_extra * trunk.extra_msa_channel)
    sharded = (16 * pair + 7 * msa) / dap_degree
    if ops.name == "plain":  # it computes in fp32, and holds a chunk's logits four times over
        heads, longest = trunk.evoformer.msa_column_attention.num_head, max(num_seq, num_res)
        sharded += 4 * min((chunk or longest) * heads * longest**2, MAX_LOGITS)
    elif ops.precision is Precision.BF16_O2:
        sharded *= 0.55
    return 4 * max(sharded, 5 * pair)  # the structure module and the heads see the whole pair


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
