"""The Python interface: load a model, predict, compute the losses, and train. NumPy in and out."""

import functools
import logging
import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.cli import train as train_command
from alphafold_paddle.cli.parsing import Parser
from alphafold_paddle.cluster.place import take_place
from alphafold_paddle.config.model import load_model_config
from alphafold_paddle.data.dataset import own_source
from alphafold_paddle.data.own import Chains
from alphafold_paddle.data.torsions import TEMPLATE_ATOM_KEYS, template_torsion_features
from alphafold_paddle.errors import UserError
from alphafold_paddle.losses.labels import Labels
from alphafold_paddle.losses.total import Term, loss_terms
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.model.inference import confidence_scores, infer
from alphafold_paddle.model.inputs import Inputs
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.ops.select import select_ops
from alphafold_paddle.signals import restoring_handlers
from alphafold_paddle.training import loop
from alphafold_paddle.training.job import read_job
from alphafold_paddle.weights.loading import assign_file
from alphafold_paddle.weights.reading import config_for, read_weights
from ppfleetx_ext.layout import Layout

logger = logging.getLogger(__name__)
_warn_once = functools.cache(logger.warning)

# Features that are one number for the whole example, and so need no recycling axis.
_SCALARS = ("num_iter_recycling", "use_clamped_fape")


def load_model(path: str | os.PathLike[str], config: str | os.PathLike[str] | ConfigDict | None = None) -> AlphaFold:
    """A model with the weights of a `.npz`, a `.pdparams`, a `.safetensors` or a checkpoint, on the current device.

    `config` is a preset's name or a JSON file. Weights that we wrote record their own, and need none.
    """
    file = read_weights(path := Path(path))
    if not isinstance(config, ConfigDict):
        config = config_for(path, file, None) if config is None else load_model_config(config)
    if config is None:
        raise UserError(f"{path} records no model config, so it needs a config: a preset or a JSON")
    model = AlphaFold(config)
    assign_file(model, path, file)
    return model


def predict(
    model: AlphaFold, features: Mapping[str, Any], num_recycle: int | None = None, *, kernels: str = "auto"
) -> Arrays:
    """The structure, the heads' logits, the representations and the confidence scores.

    Each feature has a leading axis with an entry for each pass. `num_recycle` is the number of passes after
    the first; by default the feature `num_iter_recycling`, or else the model's.
    """
    passes = _passes(model, features, num_recycle)
    outputs = {key: value.numpy() for key, value in infer(model, passes, _ops(kernels), Layout()).items()}
    return outputs | confidence_scores(outputs, passes[-1])


def compute_losses(
    model: AlphaFold,
    features: Mapping[str, Any],
    labels: Mapping[str, Any],
    num_recycle: int | None = None,
    *,
    kernels: str = "auto",
) -> dict[str, float]:
    """Each unweighted term and `total`. `use_clamped_fape`, in either dictionary, is 1 if absent."""
    passes = _passes(model, features, num_recycle)
    clamped = bool(np.ravel({**features, **labels}.get("use_clamped_fape", 1))[0])
    truth = Labels.from_arrays({key: np.asarray(value) for key, value in labels.items()}, passes[-1], clamped)
    outputs = infer(model, passes, _ops(kernels), Layout())
    terms = loss_terms(outputs, Inputs.from_features(passes[-1]), truth, model.config.model.heads)
    return {name: float(value.numpy()) for name, value in terms.items()}


def train(
    *,
    dataset: Chains | None = None,
    valid_dataset: Chains | None = None,
    loss_terms: Mapping[str, tuple[float, Term]] | None = None,
    **flags: Any,
) -> AlphaFold:
    """Run `train` with its flags as keywords, alone or under the launcher, and return the model.

    A dataset is any sequence of dictionaries; see `data.own.OwnChain`. `loss_terms` maps a name to a weight and a
    function of the outputs, the inputs and the labels, which returns a scalar tensor.
    """
    words = []
    for name, value in flags.items():  # through the command's own parser, and so its checks
        values = value if isinstance(value, list | tuple) else [] if isinstance(value, bool) else [value]
        words += [] if value is None or value is False or value in ([], ()) else [f"--{name}", *map(str, values)]
    # Workers would import the caller's program again, and need a dataset that can be pickled.
    train_command.add_arguments(parser := Parser(prog="alphafold-paddle train"), num_workers=0)
    args = parser.parse_args(words)
    take_place(args.logging_level, args.distributed)
    sets = {"train": dataset, "valid": valid_dataset}
    own = {name: own_source(name, chains) for name, chains in sets.items() if chains is not None}
    job = read_job(train_command.flags_of(args), own)
    with restoring_handlers():
        return loop.run(replace(job, loss_terms=loss_terms or {})).model


def _ops(kernels: str) -> Ops:
    ops, obstacle = select_ops(kernels)
    if obstacle:
        _warn_once(f"Using the plain kernels, not the fused ones: {obstacle}")
    return ops


def _passes(model: AlphaFold, features: Mapping[str, Any], num_recycle: int | None) -> list[Arrays]:
    """Split the features along their recycling axis, and add the templates' torsion angles."""
    if num_recycle is None:
        num_recycle = int(np.ravel(features.get("num_iter_recycling", model.config.model.num_recycle))[0])
    if np.ndim(features.get("aatype", ())) != 2:
        raise UserError("the features need aatype of shape [passes, residues], and that leading axis on the others")
    arrays = {key: np.asarray(value) for key, value in features.items() if key not in _SCALARS and np.ndim(value)}
    available = len(arrays["aatype"])
    if num_recycle < 0 or 1 < available <= num_recycle:
        raise UserError(f"num_recycle is {num_recycle}, but the features have samples for 0 to {available - 1}")

    # A single sample serves every pass.
    passes = [{key: value[min(i, len(value) - 1)] for key, value in arrays.items()} for i in range(num_recycle + 1)]
    if not model.config.model.embeddings_and_evoformer.template.enabled:
        return [{key: value for key, value in one.items() if not key.startswith("template")} for one in passes]
    if missing := [key for key in TEMPLATE_ATOM_KEYS if key not in arrays]:
        raise UserError(f"this model uses templates, but the features lack {', '.join(missing)}")
    return [one | template_torsion_features(one) for one in passes]
