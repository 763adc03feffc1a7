"""What one launch measures."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Trial:
    n_res: int
    n_seq: int  # the templates' rows come on top
    n_extra: int
    n_templ: int
    blocks: int
    recycles: int = 0
    recompute: int = 1
    bf16: bool = False
    kernels: str = "fused"
    ranks: int = 1
    dap: int = 1
    bp: int = 1
    stage: int = 1
    workloads: Sequence[str] = ("stack", "step")
    timed: bool = False  # each rank on a core of its own; memory is then not counted
