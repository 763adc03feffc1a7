"""Predicting and scoring the validation and test chains, with the live weights and with their average."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import paddle

from alphafold_paddle.arrays import Array, Arrays
from alphafold_paddle.chemistry import atoms
from alphafold_paddle.data.dataset import Entry, Source
from alphafold_paddle.data.features import draw_choices, evaluation_key, make_features
from alphafold_paddle.data.labels import make_labels
from alphafold_paddle.data.truth import Truth, read_inputs, read_truth
from alphafold_paddle.errors import UserError
from alphafold_paddle.formats.feature_pickle import RawFeatures
from alphafold_paddle.formats.pdb_writer import write_pdb
from alphafold_paddle.losses.labels import Labels
from alphafold_paddle.losses.total import loss_terms
from alphafold_paddle.metrics.scores import accuracy
from alphafold_paddle.metrics.violations import count_violations
from alphafold_paddle.model.inference import confidence_scores, for_confidence, infer, largest_chunk
from alphafold_paddle.model.inputs import Inputs
from alphafold_paddle.training.causes import if_it_fits
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.ranks import require_same_chain
from alphafold_paddle.training.results import ChainResult, EvaluationResult, structure_file, structures_folder
from alphafold_paddle.training.step import Trainer


@dataclass(frozen=True)
class _Prediction:
    positions: Array  # [N_res, 37, 3]
    plddt: Array  # [N_res]
    scores: dict[str, float]  # those that need the model: its confidence and its loss


@dataclass(frozen=True)
class Evaluator:
    job: Job
    trainer: Trainer
    check_stop: Callable[[], None] = lambda: None  # all ranks call it together, between chains

    def __call__(self, step: int) -> Iterator[EvaluationResult]:
        if self.trainer.graphs:
            self.trainer.graphs.release()
        yield from self._all_sets(step, "")
        if self.trainer.optimizer.average is not None:
            with self.trainer.averaged_weights():
                yield from self._all_sets(step, "-ema")

    def _all_sets(self, step: int, weights: str) -> Iterator[EvaluationResult]:
        for split, source in self.job.dataset.evaluated(weights).items():
            folder = self.job.flags.log_dir / structures_folder(split, step)
            yield EvaluationResult(split, step, self._one_set(source, folder, write_truth=split == "valid"))

    def _one_set(self, source: Source, folder: Path, write_truth: bool) -> list[ChainResult]:
        """The first chain of each cluster. They are dealt to the replicas, whose ranks work on one together."""
        mesh, entries = self.trainer.mesh, list(dict.fromkeys(members[0] for members in source.clusters))
        mine = []
        for first in range(0, len(entries), mesh.dp.size):
            self.check_stop()
            if first + mesh.dp.rank < len(entries):
                mine.append(self._one_chain(entries[first + mesh.dp.rank], folder, write_truth))
        dealt = [replica[0] for replica in mesh.by_replica(mesh.world.all_gather_objects(mine))]
        return [dealt[index % mesh.dp.size][index // mesh.dp.size] for index in range(len(entries))]

    def _one_chain(self, entry: Entry, folder: Path, write_truth: bool) -> ChainResult:
        """Only the replica's first rank scores it."""
        mesh, config, start = self.trainer.mesh, self.job.config, time.perf_counter()
        try:
            raw, truth = self._read(entry)
        except UserError as error:
            require_same_chain(None, mesh)
            return ChainResult(entry.name, {}, str(error))
        require_same_chain(entry.name, mesh)
        passes = make_features(raw, draw_choices(raw, config, evaluation_key(), config.model.num_recycle), config)
        read, length = time.perf_counter(), len(raw.aatype)

        advice = f"evaluating {entry.name}: set MAX_EVAL_SIZE below its {length} residues"
        prediction = if_it_fits(lambda: self._predict(passes, truth), mesh, advice)
        result = ChainResult(entry.name, {}, None, length, len(raw.msa), read - start, time.perf_counter() - read)
        if prediction is None:
            return replace(result, skipped_because=f"its {length} residues do not fit in memory")
        if not np.isfinite(prediction.positions).all():
            return replace(result, skipped_because="the prediction is not finite")
        if not mesh.leads_replica:
            return result
        if not self.job.flags.dry_run:
            _write_pair(folder, entry.name, raw, prediction, truth if write_truth else None)
        try:
            return replace(result, scores=self._score(raw, prediction, truth))
        except ValueError as error:
            return replace(result, skipped_because=f"against {entry.structure}, {error}")

    def _read(self, entry: Entry) -> tuple[RawFeatures, Truth]:
        raw = read_inputs(entry)
        if len(raw.aatype) > self.job.max_eval_size:
            raise UserError(f"it has {len(raw.aatype)} residues, and MAX_EVAL_SIZE is {self.job.max_eval_size}")
        return raw, read_truth(entry, raw.sequence)

    def _predict(self, passes: list[Arrays], truth: Truth) -> _Prediction | None:
        """The whole chain, with every recycle; None if it would not fit in memory."""
        model, ops, mesh, last = self.trainer.model, self.trainer.ops, self.trainer.mesh, passes[-1]
        if (chunk := largest_chunk(model, last, ops, mesh, with_loss=True)) is None:
            return None
        outputs = infer(model, passes, ops, self.trainer.layout, chunk)
        labels = make_labels(last["aatype"], truth.positions, truth.mask, truth.resolution)
        with paddle.no_grad():
            inputs, heads = Inputs.from_features(last), model.config.model.heads
            loss = loss_terms(outputs, inputs, Labels.from_arrays(labels, last, True), heads)["total"]
        confidence = confidence_scores(for_confidence(outputs), last)
        scores = {key: float(confidence[key].mean()) for key in ("plddt", "ptm") if key in confidence}
        positions = outputs["structure_module/final_atom_positions"].numpy()
        return _Prediction(positions, confidence["plddt"], scores | {"loss": float(loss.numpy())})

    def _score(self, raw: RawFeatures, prediction: _Prediction, truth: Truth) -> dict[str, float]:
        exists = atoms.ATOM37_MASK[raw.aatype]
        predicted = np.where(exists[..., None] > 0, prediction.positions, np.nan)
        # An unknown residue has no atoms to predict.
        scores = accuracy(predicted, truth.positions, truth.mask * exists, raw.aatype) | prediction.scores
        scores |= count_violations(raw.aatype, raw.residue_index, prediction.positions, exists)
        if self.job.scorers:
            with tempfile.TemporaryDirectory() as folder:
                scores |= self.job.scorers.score(*_write_pair(Path(folder), "chain", raw, prediction, truth))
        return scores


def _write_pair(folder: Path, name: str, raw: RawFeatures, prediction: _Prediction, truth: Truth | None) -> list[Path]:
    paths, residues = [folder / structure_file(kind, name) for kind in ("pred", "exp")], (raw.aatype, raw.residue_index)
    write_pdb(paths[0], *residues, prediction.positions, atoms.ATOM37_MASK[raw.aatype], prediction.plddt)
    if truth:
        write_pdb(paths[1], *residues, truth.positions, truth.mask)
    return paths
