"""One `.safetensors` file: HelixFold's unfused names, with the model's config in its metadata."""

import functools
import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from ml_collections import ConfigDict

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.config.model import POSITIONS
from alphafold_paddle.errors import reading
from alphafold_paddle.formats.files import replacing
from alphafold_paddle.weights.helixfold import pdparams_layout, to_unfused
from alphafold_paddle.weights.layout import WeightsFile, as_float32

FORMAT_VERSION = 1
_KEY = "alphafold_paddle"


def read_safetensors(path: Path) -> WeightsFile:
    with reading(path, "the weights"), safetensors.safe_open(path, "numpy") as file:
        facts = json.loads((file.metadata() or {}).get(_KEY, "{}"))
        if facts.get("format_version", FORMAT_VERSION) != FORMAT_VERSION:
            raise ValueError(f"it has format_version {facts['format_version']}: upgrade alphafold-paddle")
        position, config = facts.get("outer_product_mean_position"), facts.get("model_config")
        if position not in (None, *POSITIONS) or not isinstance(config, dict | None):
            raise ValueError("its metadata is damaged")
        arrays = {key: as_float32(key, file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
    return WeightsFile(arrays, functools.partial(pdparams_layout, fused=False), position, config, facts.get("step"))


def write_safetensors(
    path: Path, values: Arrays, config: ConfigDict | None, position: str | None, step: int | None
) -> None:
    facts = {"format_version": FORMAT_VERSION, "step": step, "outer_product_mean_position": position}
    metadata = {_KEY: json.dumps(facts | {"model_config": config.to_dict() if config else None})}
    arrays = {key: np.ascontiguousarray(value) for key, value in to_unfused(values).items()}
    with replacing(path, "the weights") as file:
        file.write(safetensors.numpy.save(arrays, metadata))
