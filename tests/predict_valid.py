"""Print a validation chain's lDDT-CA from a checkpoint alone. Arguments: the checkpoint, the data JSON, the chain."""

import sys
from pathlib import Path

import numpy as np

import alphafold_paddle as afp
from alphafold_paddle.config.data import load_data_config
from alphafold_paddle.data.dataset import open_dataset
from alphafold_paddle.data.features import draw_choices, make_features
from alphafold_paddle.data.truth import read_inputs, read_truth
from alphafold_paddle.metrics.lddt import lddt_ca
from alphafold_paddle.randomness import Key

model, valid = afp.load_model(sys.argv[1]), open_dataset(load_data_config(Path(sys.argv[2]))).valid
entry = next(members[0] for members in valid.clusters if members[0].name == sys.argv[3])
raw, config = read_inputs(entry), model.config
passes = make_features(raw, draw_choices(raw, config, Key(0).at("evaluation"), config.model.num_recycle), config)
outputs = afp.predict(model, {key: np.stack([one[key] for one in passes]) for key in passes[0]})
truth = read_truth(entry, raw.sequence)
print(lddt_ca(outputs["structure_module/final_atom_positions"][:, 1], truth.positions[:, 1], truth.mask[:, 1]))
