"""The train config: HelixFold's train JSON, and the keys that we add."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from alphafold_paddle.config.tree import Tree, leaves, merge, read_json, require

_PROBABILITIES = {"unclamped_fape_prob", "distill_prob"}
_BELOW_ONE = {"optimizer.beta1", "optimizer.beta2", "ema.decay"}
_POSITIVE = {"crop_size", "optimizer.epsilon", "optimizer.decay.gamma"}


def _defaults() -> Tree:
    return {
        "crop_size": 256,
        "recycling": "uniform",  # or "fixed": always model.num_recycle
        "unclamped_fape": True,
        "unclamped_fape_prob": 0.1,
        "loss_rescale_with_n_res": False,
        "subsample_templates": False,
        "distill_prob": 0.75,
        "max_failed_examples": 100,
        "max_skipped_steps": 10,
        "optimizer": {
            "lr": 1e-3,
            "warmup_steps": 1000,
            "decay": {"step_size": 0, "gamma": 1.0},  # a step size of 0: no decay
            "beta1": 0.9,
            "beta2": 0.999,
            "epsilon": 1e-6,
            "grad_clip": 0.1,  # 0: no clipping
            "clip_per_example": False,
        },
        "ema": {"decay": 0.999, "ramp": True},  # a decay of 0: no EMA
    }


def load_train_config(path: Path | None, overrides: Mapping[str, Any] | None = None) -> ConfigDict:
    """The defaults, then the JSON file if there is one, then dotted `overrides`; checked and locked."""
    tree = _defaults()
    if path is not None:
        merge(tree, read_json(path, "the train config"), str(path))
    merge(tree, overrides or {}, "--set", "train.")
    for key, value in leaves(tree):
        if key == "recycling":
            holds, rule = value in ("uniform", "fixed"), "uniform or fixed"
        elif key in _PROBABILITIES:
            holds, rule = 0 <= value <= 1, "between 0 and 1"
        elif key in _BELOW_ONE:
            holds, rule = 0 <= value < 1, "at least 0 and below 1"
        elif key in _POSITIVE:
            holds, rule = value > 0, "above 0"
        else:
            holds, rule = value >= 0, "at least 0"
        require(holds, f"train.{key}", value, rule)
    return ConfigDict(tree).lock()
