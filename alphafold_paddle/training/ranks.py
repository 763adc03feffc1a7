"""What the ranks must agree on: the first rank's decisions, the kernels, a replica's chain, and the weights."""

import logging
import zlib
from collections import Counter
from collections.abc import Callable
from typing import TypeVar, cast

from paddle import Tensor

from alphafold_paddle.errors import Failure, UserError, listing
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.ops.select import select_ops
from ppfleetx_ext.scg import Mesh

logger = logging.getLogger(__name__)

T = TypeVar("T")


def on_first_rank(mesh: Mesh, work: Callable[[], T]) -> T:
    """Every rank gets the result, or the user's mistake."""
    try:
        outcome = work() if mesh.world.rank == 0 else None
    except UserError as error:
        mesh.world.all_gather_objects(UserError(str(error)))
        raise
    if isinstance(shared := mesh.world.all_gather_objects(outcome)[0], UserError):
        raise shared
    return cast(T, shared)


def agree_on_ops(mesh: Mesh, kernels: str, precision: Precision) -> Ops:
    """The fused ops if every rank can use them. Ranks on different kernels would drift apart in the last bits."""
    ops, obstacle, refusal = Ops(precision), None, None
    try:
        ops, obstacle = select_ops(kernels, precision)
    except UserError as error:
        refusal = str(error)
    if refusals := mesh.world.share_texts(refusal):
        raise UserError(_by_rank(refusals, mesh.world.size))
    if obstacles := mesh.world.share_texts(obstacle):
        logger.warning(f"Using the plain kernels, not the fused ones: {_by_rank(obstacles, mesh.world.size)}")
        return Ops(precision)
    return ops


def _by_rank(reasons: dict[int, str], size: int) -> str:
    """Each reason once, with its ranks unless it holds for all."""
    ranks = {reason: [str(rank) for rank in reasons if reasons[rank] == reason] for reason in reasons.values()}
    return "; ".join(why if len(some) == size else f"on rank {listing(some)}, {why}" for why, some in ranks.items())


def require_same_chain(name: str | None, mesh: Mesh) -> None:
    """The ranks of a replica each read the chain. If a read fails on one alone, their shards would not fit."""
    for group in mesh.replica:
        if len({*(names := group.share_texts(name or "none").values())}) > 1:
            found = ", ".join(f"rank {rank}: {name}" for rank, name in zip(group.ranks, names, strict=True))
            raise UserError(f"ranks that share a chain read different ones ({found}): do all see the same files?")


def require_same_weights(weights: Tensor, mesh: Mesh, step: int) -> None:
    """Every rank makes the same update by itself, so a faulty card or link would otherwise go unseen."""
    if mesh.world.size == 1:
        return
    checksums = mesh.world.all_gather_objects(zlib.crc32(weights.numpy().data))
    usual = Counter(checksums).most_common(1)[0][0]
    if odd := [str(rank) for rank, checksum in enumerate(checksums) if checksum != usual]:
        raise Failure(
            f"after step {step}, the weights of rank {listing(odd)} have drifted from the others'. Nothing is saved, "
            "and --resume goes on from the last checkpoint. If it recurs, look for faulty or unlike hardware"
        )
