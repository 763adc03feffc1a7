"""Running the model without gradients, NumPy in and out."""

from collections.abc import Iterable, Sequence

import paddle

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.chemistry import atoms
from alphafold_paddle.geometry.distances import squared_distances
from alphafold_paddle.metrics import confidence
from alphafold_paddle.model.alphafold import AlphaFold, Outputs, recycled
from alphafold_paddle.model.context import Context
from alphafold_paddle.model.inputs import Inputs
from alphafold_paddle.ops.plain import MAX_LOGITS, Ops
from alphafold_paddle.ops.upload import on_gpu
from alphafold_paddle.runtime import free_device_bytes
from ppfleetx_ext.layout import Layout
from ppfleetx_ext.scg import Mesh

CONFIDENCE_PREFIX = "predicted_"  # of the confidence heads' outputs
_LOSS_BYTES = 6000  # for each pair of residues: the all-atom FAPE and the clashes are never chunked


def infer(model: AlphaFold, passes: Sequence[Arrays], ops: Ops, layout: Layout, chunk: int | None = None) -> Outputs:
    """Without dropout, and in chunks of rows: by default `subbatch_size` of them."""
    ctx = Context(ops, layout, chunk_size=model.config.model.global_config.subbatch_size if chunk is None else chunk)
    with paddle.no_grad():
        return model([Inputs.from_features(features) for features in passes], ctx)


def infer_until_settled(
    model: AlphaFold, ensembles: Iterable[Sequence[Arrays]], ctx: Context, tolerance: float
) -> tuple[Outputs, int]:
    """One pass for each ensemble of MSA samples, until the CA distances change by under `tolerance` A (RMS).

    Returns the outputs, and the number of recycles.
    """
    outputs: Outputs = {}
    with paddle.no_grad():
        for count, ensemble in enumerate(ensembles):
            previous = recycled(outputs) if count else model.nothing_recycled(len(ensemble[0]["aatype"]))
            outputs.clear()
            outputs = model.fold([*map(Inputs.from_features, ensemble)], previous, ctx)
            if count and tolerance:
                both = previous.positions, outputs["structure_module/final_atom_positions"]
                before, after = (squared_distances(x[:, atoms.CA], x[:, atoms.CA]).sqrt() for x in both)
                # Ranks that share the chain must stop together.
                settled = float((after - before).square().mean().sqrt().numpy()) < tolerance
                if all(ctx.layout.mesh.gather_in_replica(settled)):
                    break
        del previous
        return model.with_heads(outputs, ctx), count


def largest_chunk(model: AlphaFold, features: Arrays, ops: Ops, mesh: Mesh, with_loss: bool = False) -> int | None:
    """The most rows at a time that every rank of the replica has memory for, up to the config's.

    None if one is too many on a CPU, where the process would be killed. A GPU says so itself, and may as well try.
    """
    most = model.config.model.global_config.subbatch_size
    sizes = [most, *(size for size in (64, 32, 16, 8, 4, 2, 1) if size < most or not most)]
    free = min(mesh.gather_in_replica(free_device_bytes()))
    loss = _LOSS_BYTES * len(features["aatype"]) ** 2 * with_loss
    fitting = (size for size in sizes if max(inference_bytes(model, features, ops, mesh.dap.size, size), loss) <= free)
    return next(fitting, 1 if on_gpu() else None)


def inference_bytes(model: AlphaFold, features: Arrays, ops: Ops, dap_degree: int, chunk: int) -> float:
    """About what `infer` needs on each rank. The factors are measured peaks of resident memory on a CPU."""
    trunk = model.config.model.embeddings_and_evoformer
    (num_seq, num_res), num_extra = features["msa_mask"].shape, len(features["extra_msa_mask"])
    pair = num_res**2 * trunk.pair_channel
    msa = num_res * max(num_seq * trunk.msa_channel, num_extra * trunk.extra_msa_channel)
    sharded = (10 * pair + 4 * msa) / dap_degree
    if ops.name == "plain":  # it computes in fp32, and holds a chunk's logits four times over
        heads, longest = trunk.evoformer.msa_column_attention.num_head, max(num_seq, num_res)
        sharded += 4 * min((chunk or longest) * heads * longest**2, MAX_LOGITS)
    elif ops.precision.activations != paddle.float32:
        sharded *= 0.55
    return 4 * max(sharded, 5 * pair)  # the structure module and the heads see the whole pair


def for_confidence(outputs: Outputs) -> Arrays:
    """The outputs that `confidence_scores` reads."""
    return {key: value.numpy() for key, value in outputs.items() if key.startswith(CONFIDENCE_PREFIX)}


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
