"""Recognising an error's cause. One raised in a backward pass comes back from Paddle as the text of another."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from alphafold_paddle.errors import Failure, UserError
from alphafold_paddle.training.job import Job
from ppfleetx_ext.degrees import LayoutError
from ppfleetx_ext.meeting import RankLost
from ppfleetx_ext.scg import Mesh

T = TypeVar("T")

_PATIENCE = 30  # seconds that a rank without memory waits to hear the same of its partners
_OUT_OF_MEMORY = re.compile(r"MemoryError|ResourceExhausted|bad_alloc")
_RANK_LOST = re.compile(r"RankLost|gloo.*(Connection (reset|closed)|Broken pipe)", re.DOTALL)


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _mentions(error, _OUT_OF_MEMORY)


def if_it_fits(work: Callable[[], T], mesh: Mesh, advice: str) -> T | None:
    """None if memory runs out. Ranks that share the work can go on only if it ran out on all at the same place."""
    try:
        return work()
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    gc.collect()  # what was abandoned has cycles
    if not mesh.replica_also_gave_up(_PATIENCE):
        raise UserError(f"memory ran out on only some of the ranks that share a chain, when {advice}")
    return None


def memory_advice(job: Job) -> str:
    flags, config = job.flags, job.config
    sizes = {
        "train.crop_size": job.train.crop_size,
        "data.eval.max_msa_clusters": config.data.eval.max_msa_clusters,
        "data.common.max_extra_msa": config.data.common.max_extra_msa,
    }
    savings = [f"raise --dap_degree ({flags.dap_degree})"]
    if not (flags.precision.endswith("16") and flags.amp_level == "O2"):
        savings.append("use --precision bf16 --amp_level O2")
    if not config.model.global_config.use_remat:
        savings.append("--set model.global_config.use_remat=true")
    return f"lower {', '.join(f'{key} ({size})' for key, size in sizes.items())} with --set; or {'; or '.join(savings)}"


@contextmanager
def explained(job: Job) -> Iterator[None]:
    """Turn the errors that are no bug of ours into one message."""
    try:
        yield
    except LayoutError as error:
        raise UserError(str(error)) from error
    except Exception as error:
        if is_out_of_memory(error):
            raise UserError(f"out of memory: {memory_advice(job)}") from error
        if isinstance(error, RankLost) or _mentions(error, _RANK_LOST):
            raise Failure("another rank has stopped; see its log for the reason") from error
        raise


def _mentions(error: Exception, pattern: re.Pattern[str]) -> bool:
    # Our own messages may quote any name from a user's files.
    return not isinstance(error, UserError | Failure) and pattern.search(str(error)) is not None
