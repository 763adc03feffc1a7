"""Any weights file as named arrays. Paddle is not needed."""

import functools
from pathlib import Path

from alphafold_paddle.errors import UserError
from alphafold_paddle.weights.checkpoint import read_tensors, verify
from alphafold_paddle.weights.deepmind import read_npz
from alphafold_paddle.weights.helixfold import pdparams_layout, read_pdparams
from alphafold_paddle.weights.layout import WeightsFile

_READERS = {".npz": read_npz, ".pdparams": read_pdparams}


def read_weights(path: Path, ema: bool = False) -> WeightsFile:
    """A `.npz`, a `.pdparams`, or the live or averaged weights of a checkpoint."""
    if path.is_dir():
        return _read_checkpoint(path, "ema" if ema else "weights")
    if ema:
        raise UserError(f"{path} holds no EMA: only a checkpoint's folder does")
    if path.suffix not in _READERS:
        raise UserError(f"{path}: weights must be a DeepMind .npz, a HelixFold .pdparams or a checkpoint's folder")
    return _READERS[path.suffix](path)


def _read_checkpoint(folder: Path, name: str) -> WeightsFile:
    state = verify(folder)
    if f"{name}.safetensors" not in state["files"]:
        raise UserError(f"{folder} holds no EMA: its run had train.ema.decay 0")
    position = state["model_config"]["model"]["global_config"]["outer_product_mean_position"]
    return WeightsFile(read_tensors(folder, name), functools.partial(pdparams_layout, fused=False), position)
