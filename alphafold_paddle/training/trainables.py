"""Which of a model's parameters are trained, frozen or adapted, and in which group."""

from ml_collections import ConfigDict
from paddle import Tensor

from alphafold_paddle.config.train import parameter_groups
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.training.flat import FlatParameters
from alphafold_paddle.training.lora import Adapter
from alphafold_paddle.weights.selection import frozen_and_adapted, matching


class Trainables:
    """A frozen parameter gets no gradient and no optimizer state, and what only frozen ones feed, no backward pass."""

    def __init__(self, model: AlphaFold, train: ConfigDict, seed: int, shards: int = 1) -> None:
        named, lora = dict(model.named_parameters()), train.lora
        frozen, adapted = frozen_and_adapted(list(named), train)
        self.adapters = [Adapter(name, named[name], lora.rank, lora.scale, seed) for name in named if name in adapted]
        for name, parameter in named.items():
            parameter.stop_gradient = name in frozen

        self.outside = {name: named[name] for name in named if name in frozen or name in adapted}  # of the flat buffer
        trained: dict[str, Tensor] = {name: named[name] for name in named if name not in self.outside}
        for adapter in self.adapters:
            trained |= adapter.parameters
        group_of: dict[str, str] = {}
        for name, group in reversed(parameter_groups(train).items()):  # so that the first to match wins
            group_of |= dict.fromkeys(matching(trained, group.match, f"optimizer.groups, {name}"), name)
        self.flat = FlatParameters(trained, group_of, shards)

    def after_backward(self) -> None:
        for adapter in self.adapters:
            adapter.pass_gradient_on()

    def after_change(self) -> None:
        """Of the flat buffer's values."""
        for adapter in self.adapters:
            adapter.merge()
