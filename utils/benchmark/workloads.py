"""The workloads, built of the product's own parts. Each is a function that runs once and returns its loss."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import paddle
from ml_collections import ConfigDict

from alphafold_paddle.arrays import Array
from alphafold_paddle.chemistry import atoms
from alphafold_paddle.config.flags import Flags
from alphafold_paddle.config.model import load_model_config
from alphafold_paddle.config.train import load_train_config
from alphafold_paddle.config.tree import Tree
from alphafold_paddle.data.examples import Example
from alphafold_paddle.data.features import draw_choices, make_features
from alphafold_paddle.data.labels import make_labels
from alphafold_paddle.data.sampler import DynamicFeatures
from alphafold_paddle.formats.feature_pickle import RawFeatures, Templates
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.model.context import Context, GridMask
from alphafold_paddle.model.evoformer import EvoformerBlock
from alphafold_paddle.model.inference import confidence_scores, for_confidence, infer_until_settled
from alphafold_paddle.model.layers import initial_values
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.randomness import Key
from alphafold_paddle.training.flat import FlatParameters
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.weights.loading import initialize
from ppfleetx_ext.scg import Mesh


def block(ops: Ops, n_seq: int, n_res: int) -> Callable[[], float]:
    """With gradients for the weights and both inputs."""
    trunk = load_model_config("model_1").model.embeddings_and_evoformer
    layer = EvoformerBlock(trunk.evoformer, trunk.msa_channel, trunk.pair_channel, "origin", is_extra=False)
    parameters = dict(layer.named_parameters())
    for name, value in initial_values(parameters, seed=0, zero_init=False).items():
        parameters[name].set_value(value)
    flat, steps = FlatParameters(parameters), itertools.count()

    paddle.seed(0)
    shapes = [n_seq, n_res, trunk.msa_channel], [n_res, n_res, trunk.pair_channel]
    inputs = [paddle.randn(shape).astype(ops.precision.activations) for shape in shapes]
    masks = [GridMask(paddle.ones(shape[:2]), Context()) for shape in shapes]

    def run() -> float:
        flat.gradient.zero_()
        leaves = [x.detach() for x in inputs]
        for leaf in leaves:
            leaf.stop_gradient = False
        outputs = layer(*leaves, *masks, Context(ops, dropout=Key(0).at(next(steps))))
        # As in the peers' script, the loss is the sum of the outputs' mean squares.
        with paddle.no_grad():
            loss = sum(float(ops.l2_norm(x.flatten()).numpy()) ** 2 / math.prod(x.shape) for x in outputs)
            grads = [ops.gate(x, factor=paddle.full(x.shape[:2], 2 / math.prod(x.shape))) for x in outputs]
        paddle.autograd.backward(list(outputs), grads)
        return loss

    return run


def step(
    ops: Ops, n_seq: int, n_res: int, blocks: int, n_extra: int, n_templ: int, recycles: int
) -> Callable[[], float]:
    """The templates' rows come on top of `n_seq`. No row, residue or template is padding."""
    model = random_model("model_1", n_seq, blocks, n_extra, n_templ)
    trainer, steps = Trainer(model, load_train_config(None), ops, Mesh(), 0, Flags()), itertools.count()
    example = random_example(model.config, n_res, n_seq + n_extra, n_templ, recycles)
    return lambda: trainer.step(next(steps), iter([example]), 1, lr=1e-4).terms["loss"]


def predict(
    ops: Ops, n_seq: int, n_res: int, blocks: int, n_extra: int, n_templ: int, recycles: int
) -> Callable[[], float]:
    """As the command runs the model. It returns pTM."""
    model = random_model("model_1_ptm", n_seq, blocks, n_extra, n_templ)
    passes = random_example(model.config, n_res, n_seq + n_extra, n_templ, recycles).features
    ctx = Context(ops, chunk_size=model.config.model.global_config.subbatch_size)

    def run() -> float:
        outputs = for_confidence(infer_until_settled(model, ([features] for features in passes), ctx, 0)[0])
        return float(confidence_scores(outputs, passes[-1])["ptm"])

    return run


def random_model(
    preset: str, n_seq: int, blocks: int, n_extra: int, n_templ: int, more: Tree | None = None
) -> AlphaFold:
    overrides = {
        "model.embeddings_and_evoformer.evoformer_num_block": blocks,
        "model.global_config.zero_init": False,
        "model.heads.structure_module.structural_violation_loss_weight": 0,
        "data.eval.max_msa_clusters": n_seq + n_templ,
        "data.eval.max_templates": n_templ,
        "data.common.max_extra_msa": n_extra,
    }
    initialize(model := AlphaFold(load_model_config(preset, overrides | (more or {}))), seed=0)
    return model


def random_example(config: ConfigDict, n_res: int, depth: int, n_templ: int, recycles: int) -> Example:
    """A random sequence on a random walk, through the product's feature pipeline."""
    rng = np.random.default_rng(0)

    def walk(*leading: int) -> Array:
        trace = np.cumsum(2.2 * rng.normal(size=(*leading, n_res, 1, 3)), -3)
        return trace + rng.normal(size=(*leading, n_res, 37, 3))

    msa, hits = rng.integers(20, size=(depth, n_res), dtype=np.uint8), rng.integers(20, size=(n_templ, n_res))
    aatype, deletions = msa[0].astype(np.int32), rng.poisson(0.1, msa.shape)
    templates = Templates(hits, walk(n_templ), atoms.ATOM37_MASK[hits], np.ones((n_templ, 1)))
    raw = RawFeatures(aatype, np.arange(n_res), np.zeros(n_res, np.float32), msa, deletions, templates)
    features = make_features(raw, draw_choices(raw, config, Key(0), recycles), config)
    labels = make_labels(aatype, walk(), atoms.ATOM37_MASK[aatype], resolution=2.0)
    return Example("random", 0, 0, features, labels, DynamicFeatures(recycles, True), [])
