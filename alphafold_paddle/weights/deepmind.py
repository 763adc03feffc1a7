"""DeepMind's `.npz`: Haiku's module paths as keys, and the blocks of a stack along a leading axis."""

import zipfile
from pathlib import Path

import numpy as np

from alphafold_paddle.errors import reading
from alphafold_paddle.weights.layout import FileLayout, Shapes, Slot, WeightsFile, as_float32, path_of


def npz_layout(shapes: Shapes) -> FileLayout:
    """The parameters must come in the model's order, which has the blocks in theirs."""
    layout: FileLayout = {}
    for name in shapes:
        *modules, leaf = path_of(name)
        path = "/".join(part for part in modules if not part.isdigit())
        path = path.replace("template_pair_stack", "template_pair_stack/__layer_stack_no_state")
        key = f"alphafold/alphafold_iteration/{path}//{leaf}"
        earlier = layout[key].names if key in layout else ()
        layout[key] = Slot((*earlier, name), stacked=any(part.isdigit() for part in modules))
    return layout


def read_npz(path: Path) -> WeightsFile:
    with reading(path, "the weights"), path.open("rb") as file:
        if not zipfile.is_zipfile(file):
            raise ValueError("it is not an npz archive, or it is cut short")
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            return WeightsFile({key: as_float32(key, archive[key]) for key in archive}, npz_layout, "origin")
