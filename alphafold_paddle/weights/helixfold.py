"""HelixFold's `.pdparams`, and the JSON record that we keep beside one."""

import functools
import json
from pathlib import Path

from ml_collections import ConfigDict

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.config.model import POSITION_KEY, POSITIONS
from alphafold_paddle.config.tree import Tree, read_json, require
from alphafold_paddle.errors import reading
from alphafold_paddle.formats.files import replacing
from alphafold_paddle.formats.pickles import read_pickle, write_pickle
from alphafold_paddle.weights.layout import FileLayout, Shapes, Slot, WeightsFile, as_float32, path_of, unpack_checked

RECORD_VERSION = 1

_LEAVES = {"weights": "weight", "scale": "weight", "offset": "bias"}
_QKV = ("query_w", "key_w", "value_w")
_NEVER_FUSED = ("msa_column_global_attention.attention", "template_embedding.attention")


def pdparams_layout(shapes: Shapes, fused: bool) -> FileLayout:
    """With `fused`, self-attention has one `qkv_w` [3, heads, head width, input width]."""
    layout: FileLayout = {}
    for name in shapes:
        *modules, leaf = path_of(name)
        prefix, owner = ".".join(["alphafold_iteration", *modules]), name.rpartition(".")[0]
        if fused and leaf in _QKV and not owner.endswith(_NEVER_FUSED):
            trio = tuple(f"{owner}.{part}" for part in _QKV)
            if len({tuple(shapes[member]) for member in trio}) == 1:
                layout[f"{prefix}.qkv_w"] = Slot(trio, stacked=True, transpose=(0, 2, 3, 1))
                continue
        layout[f"{prefix}.{_LEAVES.get(leaf, leaf)}"] = Slot((name,))
    return layout


def to_unfused(values: Arrays) -> Arrays:
    """From our names to HelixFold's unfused ones, which checkpoints use too."""
    layout = pdparams_layout({name: value.shape for name, value in values.items()}, fused=False)
    return {key: slot.pack(values) for key, slot in layout.items()}


def from_unfused(path: Path, arrays: Arrays, shapes: Shapes) -> Arrays:
    return unpack_checked(path, arrays, pdparams_layout(shapes, fused=False), shapes)


def read_pdparams(path: Path) -> WeightsFile:
    with reading(path, "the weights"):
        arrays = {
            key: as_float32(key, value[-1] if isinstance(value, tuple) else value)  # Paddle may write (name, array)
            for key, value in read_pickle(path).items()
            if not key.endswith("@@")  # Paddle's own notes
        }
    layout = functools.partial(pdparams_layout, fused=any(key.endswith(".qkv_w") for key in arrays))
    record = read_record(path)
    return WeightsFile(arrays, layout, record["outer_product_mean_position"] if record else None)


def write_pdparams(path: Path, values: Arrays, config: ConfigDict, step: int | None = None) -> None:
    """Write `values` with q, k and v fused, as HelixFold does by default, and the record beside them."""
    record = {
        "format_version": RECORD_VERSION,
        "step": step,
        "outer_product_mean_position": config[POSITION_KEY],
        "model_config": config.to_dict(),
    }
    layout = pdparams_layout({name: value.shape for name, value in values.items()}, fused=True)
    # Nested, so that a failure to write either leaves both earlier files as they were.
    with replacing(path, "the weights") as weights_file:
        write_pickle({key: slot.pack(values) for key, slot in layout.items()}, weights_file)
        weights_file.flush()
        with replacing(record_path(path), "the weights' record") as record_file:
            record_file.write(json.dumps(record, indent=1).encode())


def record_path(weights: Path) -> Path:
    return weights.with_name(weights.name + ".json")


def read_record(weights: Path) -> Tree | None:
    """What we wrote beside a `.pdparams`; None for one of HelixFold's own."""
    path = record_path(weights)
    if not path.exists():
        return None
    record = read_json(path, "the weights' record")
    version, position = record.get("format_version"), record.get("outer_product_mean_position")
    require(version == RECORD_VERSION, f"{path}: format_version", version, f"{RECORD_VERSION} for this release")
    require(position in POSITIONS, f"{path}: outer_product_mean_position", position, f"one of {POSITIONS}")
    require(isinstance(record.get("model_config"), dict), f"{path}: model_config", None, "a JSON object")
    return record
