"""Which of a model's parameters are trained, frozen or adapted, and in which group."""

import fnmatch
from collections.abc import Iterable, Sequence

from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.config.train import parameter_groups
from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.training.flat import FlatParameters
from alphafold_paddle.training.lora import PROJECTIONS, Adapter
from alphafold_paddle.weights.layout import path_of


class Trainables:
    """A frozen parameter gets no gradient and no optimizer state, and what only frozen ones feed, no backward pass."""

    def __init__(self, model: AlphaFold, train: ConfigDict, seed: int) -> None:
        named, lora = dict(model.named_parameters()), train.lora
        frozen = _matching(named, train.freeze, "freeze") - _matching(named, train.unfreeze, "unfreeze")
        projections = [name for name in named if name.rpartition(".")[2] in PROJECTIONS]
        adapted = _matching(projections, lora.targets, "lora.targets") if lora.rank else set()
        self.adapters = [Adapter(name, named[name], lora.rank, lora.scale, seed) for name in named if name in adapted]
        for name, parameter in named.items():
            parameter.stop_gradient = name in frozen and name not in adapted

        self.outside = {name: named[name] for name in named if name in frozen or name in adapted}  # of the flat buffer
        trained: dict[str, Tensor] = {name: named[name] for name in named if name not in self.outside}
        for adapter in self.adapters:
            trained |= adapter.parameters
        if not trained:
            raise UserError("train.freeze leaves nothing to train")
        group_of: dict[str, str] = {}
        for name, group in reversed(parameter_groups(train).items()):  # so that the first to match wins
            group_of |= dict.fromkeys(_matching(trained, group.match, f"optimizer.groups, {name}"), name)
        self.flat = FlatParameters(trained, group_of)

    def after_backward(self) -> None:
        for adapter in self.adapters:
            adapter.pass_gradient_on()

    def after_change(self) -> None:
        """Of the flat buffer's values."""
        for adapter in self.adapters:
            adapter.merge()


def _matching(names: Iterable[str], patterns: Sequence[str], key: str) -> set[str]:
    """Patterns are globs over DeepMind's module paths, with dots and block numbers."""
    paths, found = {".".join(path_of(name)): name for name in names}, set[str]()
    for pattern in patterns:
        if not (matches := fnmatch.filter(paths, pattern) or fnmatch.filter(paths, f"{pattern}.*")):
            tops = listing(dict.fromkeys(f"{path.partition('.')[0]}.*" for path in paths))
            raise UserError(f"train.{key}: {pattern!r} matches no parameter that it could apply to; there are {tops}")
        found |= {paths[match] for match in matches}
    return found
