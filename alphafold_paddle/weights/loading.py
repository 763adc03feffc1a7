"""Giving a model its weights, from a file or from a seed, and saving them."""

import logging
from pathlib import Path

import numpy as np
from paddle import Tensor

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.config.model import same_network
from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.model.alphafold import OPTIONAL_HEADS, AlphaFold, build_head
from alphafold_paddle.model.layers import initial_values
from alphafold_paddle.weights.deepmind import read_npz
from alphafold_paddle.weights.helixfold import read_pdparams, write_pdparams
from alphafold_paddle.weights.layout import FileLayout, Shapes, WeightsFile

logger = logging.getLogger(__name__)

_READERS = {".npz": read_npz, ".pdparams": read_pdparams}


def read_weights(path: Path) -> WeightsFile:
    if path.suffix not in _READERS:
        raise UserError(f"{path}: weights must be a DeepMind .npz or a HelixFold .pdparams")
    return _READERS[path.suffix](path)


def assign(model: AlphaFold, values: Arrays) -> None:
    for name, parameter in model.named_parameters():
        parameter.set_value(np.ascontiguousarray(values[name]))


def initialize(model: AlphaFold, seed: int) -> None:
    assign(model, _fresh(model, dict(model.named_parameters()), seed))


def load_weights(model: AlphaFold, path: Path, seed: int = 0) -> None:
    """The file must hold exactly the model's parameters, but for the optional heads, which are listed."""
    file, parameters = read_weights(path), dict(model.named_parameters())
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
    _check(path, arrays, layout, shapes)

    loaded = {name: value for key, slot in layout.items() for name, value in slot.unpack(arrays[key])}
    assign(model, loaded | _fresh(model, new, seed))
    if file.position and not same_network(file.position, model.outer_product_mean_position):
        notes.append(
            f"{path} was trained with outer_product_mean_position {file.position!r}, and this model has "
            f"{model.outer_product_mean_position!r}: it is another network, and will need training to recover"
        )
    for note in notes:
        logger.warning(note)


def save_weights(model: AlphaFold, path: Path, step: int | None = None) -> None:
    """Write a `.pdparams`. HelixFold expects all six heads, so those that the model lacks go in untrained."""
    # Cloned, since `numpy` would copy the whole flat buffer behind each parameter.
    values = {name: parameter.detach().clone().numpy() for name, parameter in model.named_parameters()}
    for head in OPTIONAL_HEADS:
        if head not in model.heads:
            values |= _fresh(model, dict(build_head(head, model.config).named_parameters(f"{head}_head")), 0)
    write_pdparams(path, values, model.config, step)


def _fresh(model: AlphaFold, parameters: dict[str, Tensor], seed: int) -> Arrays:
    return initial_values(parameters, seed, model.config.model.global_config.zero_init)


def _check(path: Path, arrays: Arrays, layout: FileLayout, shapes: Shapes) -> None:
    wanted = {key: slot.shape(shapes) for key, slot in layout.items()}
    faults = {
        "missing": [key for key in wanted if key not in arrays],
        "extra": [key for key in arrays if key not in wanted],
        "misshapen": [
            f"{key} is {list(arrays[key].shape)}, not {shape}"
            for key, shape in wanted.items()
            if key in arrays and list(arrays[key].shape) != shape
        ],
    }
    if lines := [f"\n  {len(keys)} {fault}: {listing(keys, 5)}" for fault, keys in faults.items() if keys]:
        raise UserError(f"{path} does not fit the model:{''.join(lines)}")
