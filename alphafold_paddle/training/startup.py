"""From a job to a trainer: the device, the ranks, the kernels, the seed and the first weights."""

import logging
import math
import secrets
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

from alphafold_paddle import __version__, runtime
from alphafold_paddle.config.flags import Flags
from alphafold_paddle.errors import UserError, writing
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.ops.select import select_ops
from alphafold_paddle.training.checkpoints.resume import Origin, find_origin, keep_global_batch, make_room, restore
from alphafold_paddle.training.checkpoints.shelf import Shelf
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.loggers.rewind import rewind_logs
from alphafold_paddle.training.progress import Progress
from alphafold_paddle.training.record import write_run_record
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.weights.loading import initialize, load_weights, save_weights
from ppfleetx_ext.scg import Mesh, init_mesh

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Start:
    job: Job  # with the gradient merge that a resumed run needs
    trainer: Trainer
    progress: Progress
    origin: Origin | None

    @property
    def resumes_step(self) -> bool:
        return self.origin is not None and "step" not in self.job.flags.reset


def start(job: Job) -> Start:
    flags = job.flags
    if flags.threads:
        runtime.set_threads(flags.threads)
    device, warning = runtime.select_device(flags.device)
    if warning:
        logger.warning(warning)
    mesh = init_mesh(flags.dap_degree, flags.bp_degree)
    _on_first_rank(mesh, lambda: _require_writable(flags.log_dir, "--log_dir"))
    if flags.save_step and not flags.only_test:
        _on_first_rank(mesh, lambda: _require_writable(flags.model_dir, "--model_dir"))
    ops, obstacle = select_ops(flags.kernels, Precision.from_flags(flags.precision, flags.amp_level))
    if obstacle:
        logger.warning(f"Using the plain kernels, not the fused ones: {obstacle}")

    model, origin = AlphaFold(job.config), _on_first_rank(mesh, lambda: find_origin(flags))
    if origin is None:
        seed = _on_first_rank(mesh, lambda: secrets.randbelow(2**31) if flags.seed is None else flags.seed)
        _give_first_weights(model, flags, seed)
        trainer, progress = Trainer(model, job.train, ops, mesh, seed), Progress(step=flags.start_step - 1)
    else:
        job = keep_global_batch(job, origin, mesh.dp.size)
        seed = flags.seed if "step" in flags.reset and flags.seed is not None else origin.seed
        trainer = Trainer(model, job.train, ops, mesh, seed)
        progress = restore(job, trainer, origin)
    begun = Start(job, trainer, progress, origin)
    for line in _summary(begun, device):
        logger.info(line)
    return begun


def prepare_folders(begun: Start, redo_evaluation: bool) -> None:
    """Make the model and log folders those of a run that has just finished `progress.step`."""
    job, trainer, step = begun.job, begun.trainer, begun.progress.step

    def prepare() -> None:
        if job.flags.save_step:
            make_room(job.flags, begun.origin, step + 1)
            shelf = Shelf(job.flags.model_dir)
            # The earlier run may have ended between the two.
            if begun.resumes_step and shelf.checkpoint(step).is_dir() and not shelf.weights(step).exists():
                save_weights(trainer.model, shelf.weights(step), step)
        rewind_logs(job.flags.log_dir, step + 1, step if redo_evaluation else step + 1)
        write_run_record(job, trainer, step + 1)

    _on_first_rank(trainer.mesh, prepare)


def _on_first_rank(mesh: Mesh, work: Callable[[], T]) -> T:
    """Every rank gets the result, or the user's mistake."""
    try:
        outcome = work() if mesh.world.rank == 0 else None
    except UserError as error:
        mesh.world.all_gather_objects(UserError(str(error)))
        raise
    if isinstance(shared := mesh.world.all_gather_objects(outcome)[0], UserError):
        raise shared
    return cast(T, shared)


def _give_first_weights(model: AlphaFold, flags: Flags, seed: int) -> None:
    if flags.init_model is not None:
        load_weights(model, flags.init_model, seed, ema=flags.init_from_ema, skip_misshapen=flags.skip_misshapen)
        return
    initialize(model, seed)
    if flags.only_test:
        logger.warning("--only_test without --init_model or a checkpoint evaluates random weights")


def _require_writable(folder: Path, flag: str) -> None:
    """Found out now, and not at the first save."""
    with writing(folder, f"to {flag}"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def _summary(begun: Start, device: str) -> list[str]:
    job, trainer, origin = begun.job, begun.trainer, begun.origin
    flags, mesh, model = job.flags, trainer.mesh, trainer.model
    source = origin.path if origin else flags.init_model or "the initialisers"
    parameters = sum(math.prod(parameter.shape) for parameter in model.parameters())
    threads = f" with {runtime.num_threads()} threads a rank" if device == "cpu" else ""
    lines = [
        f"alphafold-paddle {__version__} on {device}{threads}: "
        f"{trainer.ops.precision.value}, {trainer.ops.name} kernels",
        f"Model: {flags.model_name}, {parameters:,} parameters from {source}, "
        f"outer product mean at {model.outer_product_mean_position!r}",
        f"Layout: {mesh}, rank {mesh.world.rank} of {mesh.world.size}; "
        f"global batch {mesh.dp.size * flags.local_batch} = dp {mesh.dp.size} x batch_size {flags.batch_size} "
        f"x gradient merge {flags.gradient_merge_k_steps}",
        f"Seed: {trainer.seed}"
        + (" (drawn; give it as --seed to repeat this run)" if flags.seed is None and not origin else ""),
        f"Data: {'; '.join(map(str, job.dataset.sources))}",
    ]
    if job.dataset.distill:
        lines[-1] += f"; {job.train.distill_prob:.0%} distillation"
    if flags.gradient_merge_k_steps > 1:
        lines.append("With gradient merge, the step flags count optimizer updates; HelixFold's count batches")
    return lines
