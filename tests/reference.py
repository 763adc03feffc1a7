"""The reference data beside the checkout, and the weights that its numbers were made with."""

import functools
import json
import math
import os
import zlib
from pathlib import Path

import numpy as np
import pytest

from alphafold_paddle.config.model import load_model_config

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"


def shared(*parts):
    path = SHARED.joinpath(*parts)
    if not path.exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the reference data {path} is absent")
    return path


def read_json(*parts):
    return json.loads(shared(*parts).read_text())


def arrays(*parts):
    with np.load(shared("reference/cases", *parts)) as file:
        return dict(file)


def case_config(case, **overrides):
    info = read_json("reference/cases", case, "case.json")
    path = shared("reference/configs", info["config"] + ".json")
    return load_model_config(path, info["config_overrides"] | overrides)


def synthetic_array(name, shape, seed):
    """The reference's recipe: no array is zero, so that no gradient hides behind an initialiser."""
    leaf = name.split("//")[1]
    stacked = any(s in name for s in ("/evoformer_iteration/", "/extra_msa_stack/", "/__layer_stack_no_state/"))
    dims = shape[1:] if stacked else shape
    fan_in = math.prod(dims[:-1]) if leaf == "output_w" else dims[0]
    mean, std = {
        "scale": (1.0, 0.1),
        "offset": (0.0, 0.1),
        "bias": (0.0, 0.1),
        "output_b": (0.0, 0.1),
        "gating_b": (0.5, 0.3),
        "trainable_point_weights": (0.0, 0.5),
    }.get(leaf, (0.0, 1.0 / math.sqrt(fan_in)))
    if stacked and any(s in name for s in ("output_w", "output_b", "/transition2/", "/output_projection/")):
        std *= 0.7 / math.sqrt(shape[0])
    std *= 4.0 if "/preprocess_1d//weights" in name else 0.12 if "/affine_update/" in name else 1
    rng = np.random.RandomState([zlib.crc32(name.encode()), seed])
    return (mean + std * rng.standard_normal(shape)).astype(np.float32)


@functools.lru_cache(maxsize=2)
def synthetic_weights(params, seed=0):
    shapes = read_json("reference/params", params + ".json")
    return {name: synthetic_array(name, shape, seed) for name, shape in shapes.items()}


def relative_error(actual, expected):
    return np.linalg.norm(np.ravel(actual - expected)) / np.linalg.norm(np.ravel(expected))
