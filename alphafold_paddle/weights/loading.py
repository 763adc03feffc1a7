"""Giving a model its weights, from a file or from a seed, and saving them."""

import logging
from pathlib import Path

import numpy as np
from paddle import Tensor

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.config.model import OPTIONAL_HEADS, same_network
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.model.layers import initial_values
from alphafold_paddle.weights.helixfold import write_pdparams
from alphafold_paddle.weights.layout import WeightsFile, unpack_checked
from alphafold_paddle.weights.reading import read_weights

logger = logging.getLogger(__name__)


def assign(model: AlphaFold, values: Arrays) -> None:
    for name, parameter in model.named_parameters():
        parameter.set_value(np.ascontiguousarray(values[name]))


def initialize(model: AlphaFold, seed: int) -> None:
    assign(model, _fresh(model, dict(model.named_parameters()), seed))


def load_weights(
    model: AlphaFold, path: Path, seed: int = 0, *, ema: bool = False, skip_misshapen: bool = False
) -> None:
    assign_file(model, path, read_weights(path, ema), seed, skip_misshapen)


def assign_file(model: AlphaFold, path: Path, file: WeightsFile, seed: int = 0, skip_misshapen: bool = False) -> None:
    """The file must hold exactly the model's parameters, but for the optional heads, which are listed."""
    parameters = dict(model.named_parameters())
    shapes = {name: parameter.shape for name, parameter in parameters.items()}
    layout, arrays = file.layout(shapes), dict(file.arrays)
    new: dict[str, Tensor] = {}
    notes = []
    for head in OPTIONAL_HEADS:
        ours, theirs = ([key for key in keys if f"{head}_head" in key] for keys in (layout, arrays))
        if theirs and not ours:
            notes.append(f"Left out of {path}, as the model has no {head} head: {', '.join(theirs)}")
            for key in theirs:
                del arrays[key]
        elif ours and not theirs:
            notes.append(f"Initialised, as {path} has no {head} head: {', '.join(ours)}")
            new |= {name: parameters[name] for key in ours for name in layout.pop(key).names}
    if skip_misshapen:
        keys = [key for key, slot in layout.items() if key in arrays and list(arrays[key].shape) != slot.shape(shapes)]
        notes += [f"Initialised, as {path} has them in another shape: {', '.join(keys)}"] * bool(keys)
        for key in keys:
            del arrays[key]
            new |= {name: parameters[name] for name in layout.pop(key).names}

    loaded = unpack_checked(path, arrays, layout, shapes)
    assign(model, loaded | _fresh(model, new, seed))
    if file.position and not same_network(file.position, model.outer_product_mean_position):
        notes.append(
            f"{path} was trained with outer_product_mean_position {file.position!r}, and this model has "
            f"{model.outer_product_mean_position!r}: it is another network, and will need training to recover"
        )
    for note in notes:
        logger.warning(note)


def save_weights(model: AlphaFold, path: Path, step: int | None = None, values: Arrays | None = None) -> None:
    """Write a `.pdparams`. `values` take the place of the model's parameters; with them, any thread may save."""
    # Cloned, since `numpy` would copy the whole flat buffer behind each parameter.
    values = values or {name: p.detach().clone().numpy() for name, p in model.named_parameters()}
    write_pdparams(path, values, model.config, step)


def _fresh(model: AlphaFold, parameters: dict[str, Tensor], seed: int) -> Arrays:
    return initial_values(parameters, seed, model.config.model.global_config.zero_init)
