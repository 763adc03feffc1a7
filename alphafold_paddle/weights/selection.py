"""Which parameters a train config freezes and adapts, and the room that the others take in the flat buffers."""

import fnmatch
import math
from collections.abc import Iterable, Sequence

from ml_collections import ConfigDict

from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.weights.layout import path_of

_PROJECTIONS = ("weights", "query_w", "key_w", "value_w", "gating_w", "output_w")
_ALIGNMENT = 64  # elements; GPU kernels load aligned vectors. The gaps hold zeros.


def aligned(size: int, shards: int = 1) -> int:
    return size + -size % (_ALIGNMENT * shards)


def frozen_and_adapted(names: Sequence[str], train: ConfigDict) -> tuple[set[str], set[str]]:
    frozen = matching(names, train.freeze, "freeze") - matching(names, train.unfreeze, "unfreeze")
    projections = [name for name in names if name.rpartition(".")[2] in _PROJECTIONS]
    adapted = matching(projections, train.lora.targets, "lora.targets") if train.lora.rank else set()
    if not adapted and len(frozen) == len(names):
        raise UserError("train.freeze leaves nothing to train")
    return frozen - adapted, adapted


def as_matrix(name: str, shape: Sequence[int]) -> tuple[int, int]:
    """A projection's inputs and outputs."""
    inputs = math.prod(shape[:-1]) if name.endswith("output_w") else shape[0]
    return inputs, math.prod(shape) // inputs


def matching(names: Iterable[str], patterns: Sequence[str], key: str) -> set[str]:
    """Patterns are globs over DeepMind's module paths, with dots and block numbers."""
    paths, found = {".".join(path_of(name)): name for name in names}, set[str]()
    for pattern in patterns:
        if not (matches := fnmatch.filter(paths, pattern) or fnmatch.filter(paths, f"{pattern}.*")):
            tops = listing(dict.fromkeys(f"{path.partition('.')[0]}.*" for path in paths))
            raise UserError(f"train.{key}: {pattern!r} matches no parameter that it could apply to; there are {tops}")
        found |= {paths[match] for match in matches}
    return found
