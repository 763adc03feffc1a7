"""Running the model on each target, alone or as one of several ranks."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from alphafold_paddle import runtime
from alphafold_paddle.arrays import Arrays
from alphafold_paddle.config.prediction import Prediction
from alphafold_paddle.config.tree import parse_overrides
from alphafold_paddle.data.features import draw_choices, evaluation_key, make_features
from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.formats.feature_pickle import RawFeatures
from alphafold_paddle.metrics.confidence import bin_centres
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.model.context import Context
from alphafold_paddle.model.inference import confidence_scores, for_confidence, infer_until_settled, largest_chunk
from alphafold_paddle.ops.plain import Ops
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.prediction.results import Model, can_draw, write_results
from alphafold_paddle.prediction.targets import Target
from alphafold_paddle.training.causes import if_it_fits
from alphafold_paddle.training.ranks import agree_on_ops, require_same_chain
from alphafold_paddle.weights.loading import assign_file
from alphafold_paddle.weights.reading import config_for, has_ema, read_weights
from ppfleetx_ext.degrees import LayoutError
from ppfleetx_ext.layout import Layout
from ppfleetx_ext.lifeline import lifeline
from ppfleetx_ext.scg import Mesh, init_mesh

logger = logging.getLogger(__name__)

_TOO_LONG = "do not fit in memory: use --precision bf16, or spread them over ranks with --dap_degree"


def predict_targets(targets: list[Target], settings: Prediction) -> None:
    """Targets are dealt to the replicas. One that fails stops no other, and all are named at the end."""
    if warning := runtime.select_device(settings.device)[1]:
        logger.warning(warning)
    try:
        mesh = init_mesh(settings.dap_degree)
    except LayoutError as error:
        raise UserError(str(error)) from error
    with lifeline(mesh.world):
        ops = agree_on_ops(mesh, settings.kernels, Precision.from_flags(settings.precision, settings.amp_level))
        if not can_draw():
            logger.info("Without matplotlib, no pictures are drawn")
        predictor, failures = _Predictor(_load_model(settings), ops, mesh, settings), {}
        for target in targets[mesh.dp.rank :: mesh.dp.size]:
            if problem := predictor.run(target):
                logger.warning(f"{target.name} is not predicted: {problem}")
                failures[target.name] = problem
        failures = {name: why for found in mesh.world.all_gather_objects(failures) for name, why in found.items()}
    if failures:
        cases = listing((f"{name}: {why}" for name, why in failures.items()), 3)
        raise UserError(f"{len(failures)} of {len(targets)} inputs could not be predicted. {cases}")


def _load_model(settings: Prediction) -> AlphaFold:
    path, (overrides, for_training) = settings.weights, parse_overrides(settings.set)
    if for_training:
        raise UserError(f"--set train.{next(iter(for_training))} means nothing in a prediction")
    file = read_weights(path, ema := not settings.live and has_ema(path))
    if (config := config_for(path, file, settings.model_name, overrides)) is None:
        raise UserError(f"{path} records no model config: give --model_name")
    assign_file(model := AlphaFold(config), path, file)
    logger.info(f"Predicting with the {'averaged ' * ema}weights of {path}")
    return model


@dataclass(frozen=True)
class _Predictor:
    model: AlphaFold
    ops: Ops
    mesh: Mesh
    settings: Prediction

    def run(self, target: Target) -> str | None:
        """Returns what went wrong, if anything did."""
        try:
            raw = target.read()
        except UserError as error:
            require_same_chain(None, self.mesh)
            return str(error)
        require_same_chain(target.name, self.mesh)
        models = []
        for seed in range(self.settings.seed, self.settings.seed + self.settings.num_seeds):
            work = functools.partial(self._fold, raw, seed)
            if (model := if_it_fits(work, self.mesh, f"predicting {target.name}")) is None:
                return f"its {len(raw.aatype)} residues {_TOO_LONG}"
            if not np.isfinite(model.positions).all():
                return f"with the seed {seed}, the prediction is not finite"
            models.append(model)
        models.sort(key=lambda model: -model.plddt.mean())
        if self.mesh.leads_replica:
            write_results(folder := self.settings.out / target.name, raw, models)
            best, inputs = models[0], f"{len(raw.msa)} MSA rows, {len(raw.templates.aatype)} templates"
            scores = f"pLDDT {best.plddt.mean():.1f}" + (f", pTM {best.ptm:.3f}" if best.ptm else "")
            logger.info(f"{folder}: {len(raw.aatype)} residues, {inputs}, {best.num_recycle} recycles; {scores}")
        return None

    def _fold(self, raw: RawFeatures, seed: int) -> Model | None:
        features = next(self._ensembles(raw, seed))[0]
        if (chunk := largest_chunk(self.model, features, self.ops, self.mesh)) is None:
            return None
        ctx, tolerance = Context(self.ops, Layout(self.mesh), chunk_size=chunk), self.settings.recycle_tolerance
        outputs, count = infer_until_settled(self.model, self._ensembles(raw, seed), ctx, tolerance)
        kept, positions = for_confidence(outputs), outputs["structure_module/final_atom_positions"].numpy()
        outputs.clear()
        scores, ptm, max_pae = confidence_scores(kept, features), None, None
        if "ptm" in scores:
            ptm, max_pae = float(scores["ptm"]), float(bin_centres(kept["predicted_aligned_error/breaks"])[-1])
        return Model(seed, count, positions, scores["plddt"], scores.get("pae"), max_pae, ptm)

    def _ensembles(self, raw: RawFeatures, seed: int) -> Iterator[list[Arrays]]:
        """Each pass's features, made when it begins. With seed 0 the first sample is the one that evaluation takes."""
        config, key, asked = self.model.config, evaluation_key(seed), self.settings.num_recycle
        recycles = config.model.num_recycle if asked is None else asked
        keys = [key, *(key.at("ensemble", index) for index in range(1, self.settings.num_ensemble))]
        members = [draw_choices(raw, config, member, recycles) for member in keys]
        for index in range(recycles + 1):
            samples = (replace(choices, msa_samples=[choices.msa_samples[index]]) for choices in members)
            yield [make_features(raw, choices, config)[0] for choices in samples]
