"""Predicting and scoring the validation and test chains, with the live weights and with their average."""

import gc
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import paddle

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.chemistry import atoms
from alphafold_paddle.data.dataset import Entry, Source
from alphafold_paddle.data.features import draw_choices, make_features
from alphafold_paddle.data.truth import Truth, read_inputs, read_truth
from alphafold_paddle.errors import UserError
from alphafold_paddle.formats.feature_pickle import RawFeatures
from alphafold_paddle.formats.pdb_writer import write_pdb
from alphafold_paddle.host_memory import free_bytes
from alphafold_paddle.metrics.confidence import plddt
from alphafold_paddle.metrics.lddt import lddt_ca
from alphafold_paddle.model.inference import infer, inference_bytes
from alphafold_paddle.randomness import Key
from alphafold_paddle.training.causes import is_out_of_memory
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.ranks import require_same_chain
from alphafold_paddle.training.results import ChainResult, EvaluationResult
from alphafold_paddle.training.step import Trainer
from ppfleetx_ext.layout import Layout

# Not the run's seed: every evaluation of every run sees the same MSA samples, so their scores compare.
_KEY = Key(0).at("evaluation")
_OUTPUTS = ("structure_module/final_atom_positions", "predicted_lddt/logits")
_PATIENCE = 30  # seconds that a rank without memory waits to hear the same of its partners


@dataclass(frozen=True)
class Evaluator:
    job: Job
    trainer: Trainer
    check_stop: Callable[[], None] = lambda: None  # all ranks call it together, between chains

    def __call__(self, step: int) -> Iterator[EvaluationResult]:
        yield from self._all_sets(step, "")
        if self.trainer.optimizer.average is not None:
            with self.trainer.optimizer.averaged_weights():
                yield from self._all_sets(step, "-ema")

    def _all_sets(self, step: int, weights: str) -> Iterator[EvaluationResult]:
        dataset, log_dir = self.job.dataset, self.job.flags.log_dir
        if dataset.valid:
            folder = log_dir / f"valid_pdbs{weights}" / str(step)
            yield EvaluationResult(f"valid{weights}", step, self._one_set(dataset.valid, folder, not weights))
        for name, source in dataset.test.items():
            folder = log_dir / f"test_pdbs{weights}-{name}" / str(step)
            yield EvaluationResult(f"test{weights}-{name}", step, self._one_set(source, folder, False))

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
        try:
            raw, truth = self._read(entry)
        except UserError as error:
            require_same_chain(None, self.trainer.mesh)
            return ChainResult(entry.name, {}, str(error))
        require_same_chain(entry.name, self.trainer.mesh)

        if (outputs := self._predict(entry.name, raw)) is None:
            return ChainResult(entry.name, {}, f"its {len(raw.aatype)} residues do not fit in memory")
        positions = outputs["structure_module/final_atom_positions"]
        if not np.isfinite(positions).all():
            return ChainResult(entry.name, {}, "the prediction is not finite")
        if self.trainer.mesh.leads_replica and not self.job.flags.dry_run:
            stem, residues = entry.name.replace("/", "_"), (raw.aatype, raw.residue_index)
            confidence = plddt(outputs["predicted_lddt/logits"])
            write_pdb(folder / f"pred-{stem}.pdb", *residues, positions, atoms.ATOM37_MASK[raw.aatype], confidence)
            if write_truth:
                write_pdb(folder / f"exp-{stem}.pdb", *residues, truth.positions, truth.mask)
        try:
            score = lddt_ca(positions[:, atoms.CA], truth.positions[:, atoms.CA], truth.mask[:, atoms.CA])
        except ValueError as error:
            return ChainResult(entry.name, {}, f"in {entry.structure}, {error}")
        return ChainResult(entry.name, {"lddt_ca": score})

    def _read(self, entry: Entry) -> tuple[RawFeatures, Truth]:
        raw = read_inputs(entry)
        if len(raw.aatype) > self.job.max_eval_size:
            raise UserError(f"it has {len(raw.aatype)} residues, and MAX_EVAL_SIZE is {self.job.max_eval_size}")
        return raw, read_truth(entry, raw.sequence)

    def _predict(self, name: str, raw: RawFeatures) -> Arrays | None:
        """The whole chain, with every recycle; None if it does not fit in memory."""
        config, trainer, mesh = self.job.config, self.trainer, self.trainer.mesh
        passes = make_features(raw, draw_choices(raw, config, _KEY, config.model.num_recycle), config)
        if not self._may_fit(passes[-1]):
            return None
        try:
            outputs = infer(trainer.model, passes, trainer.ops, Layout(mesh))
            return {key: outputs[key].numpy() for key in _OUTPUTS}
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        gc.collect()
        if not mesh.replica_also_gave_up(_PATIENCE):
            raise UserError(
                f"memory ran out on some of the ranks that evaluate {name} together: set MAX_EVAL_SIZE below its "
                f"{len(raw.aatype)} residues, or lower model.global_config.subbatch_size"
            )
        return None

    def _may_fit(self, features: Arrays) -> bool:
        """A GPU says when it is full. On a CPU the process would be killed, so there we look first."""
        trainer, mesh = self.trainer, self.trainer.mesh
        if paddle.get_device() != "cpu":
            return True
        fits = inference_bytes(trainer.model, features, trainer.ops, mesh.dap.size) <= free_bytes()
        for group in (mesh.bp, mesh.dap):
            fits = all(group.all_gather_objects(fits))
        return fits
