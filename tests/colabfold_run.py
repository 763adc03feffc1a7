"""Two passes of model_1_ptm in alphafold-colabfold. Arguments: the weights, the features, and a file for the atoms."""

import sys

import haiku as hk
import jax
import numpy as np
from alphafold.model import config, modules

settings = config.model_config("model_1_ptm").model
with settings.unlocked():
    settings.global_config.bfloat16 = False
    settings.global_config.deterministic = True
    settings.embeddings_and_evoformer.evoformer.triangle_multiplication_incoming.fuse_projection_weights = False
    settings.embeddings_and_evoformer.evoformer.triangle_multiplication_outgoing.fuse_projection_weights = False
    stack = settings.embeddings_and_evoformer.template.template_pair_stack
    stack.triangle_multiplication_incoming.fuse_projection_weights = False
    stack.triangle_multiplication_outgoing.fuse_projection_weights = False

weights = {}
for key, array in np.load(sys.argv[1]).items():
    module, _, leaf = key.removeprefix("alphafold/").partition("//")
    weights.setdefault(module, {})[leaf] = array
features = {key: value for key, value in np.load(sys.argv[2]).items() if value.ndim}
length = features["aatype"].shape[1]


@hk.transform
def one_pass(batch, previous):
    return modules.AlphaFoldIteration(settings, settings.global_config)(batch, previous, is_training=False)


shapes = {"prev_pos": (37, 3), "prev_msa_first_row": (256,), "prev_pair": (length, 128)}
previous, run = {key: np.zeros((length, *shape), np.float32) for key, shape in shapes.items()}, jax.jit(one_pass.apply)
for index in range(2):
    outputs = run(weights, jax.random.PRNGKey(0), {key: x[index : index + 1] for key, x in features.items()}, previous)
    previous = {f"prev_{key}": outputs["representations"][key] for key in ("msa_first_row", "pair")}
    previous["prev_pos"] = outputs["structure_module"]["final_atom_positions"]
np.save(sys.argv[3], previous["prev_pos"])
