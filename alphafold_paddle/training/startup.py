"""From a job to a trainer: the device, the ranks, the kernels, the seed and the first weights."""

import logging
import math
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from alphafold_paddle import __version__, runtime
from alphafold_paddle.config.flags import Flags
from alphafold_paddle.errors import writing
from alphafold_paddle.formats.files import claimed
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.ops.upload import on_gpu
from alphafold_paddle.planning.memory import peak_memory
from alphafold_paddle.planning.setup import Setup, Weights
from alphafold_paddle.training.causes import memory_advice
from alphafold_paddle.training.checkpoints.resume import (
    Origin,
    find_origin,
    flags_of_restart,
    keep_global_batch,
    make_room,
    restore,
)
from alphafold_paddle.training.checkpoints.shelf import Shelf
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.loggers.rewind import rewind_logs
from alphafold_paddle.training.progress import Progress
from alphafold_paddle.training.ranks import agree_on_ops, on_first_rank
from alphafold_paddle.training.record import write_run_record
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.weights.loading import initialize, load_weights, save_weights
from ppfleetx_ext.lifeline import lifeline
from ppfleetx_ext.scg import Mesh, init_mesh

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    job: Job  # with the gradient merge that a resumed run needs
    trainer: Trainer
    progress: Progress
    origin: Origin | None

    @property
    def resumes_step(self) -> bool:
        return self.origin is not None and "step" not in self.job.flags.reset


@contextmanager
def started(job: Job) -> Iterator[Start]:
    """Within the block, the model folder is this run's, and the loss of a rank ends the others."""
    flags = job.flags
    if flags.threads:
        runtime.set_threads(flags.threads)
    if flags.deterministic:
        runtime.make_deterministic()
    device, warning = runtime.select_device(flags.device)
    if warning:
        logger.warning(warning)
    mesh = init_mesh(flags.dap_degree, flags.bp_degree, flags.stage_degree)
    with lifeline(mesh.world), ExitStack() as claims:
        on_first_rank(mesh, lambda: _claim_folders(flags, claims))
        begun = _start(job, mesh)
        for line in _summary(begun, device):
            logger.info(line)
        if not flags.only_test:
            _warn_if_too_large(begun)
        yield begun


def _start(job: Job, mesh: Mesh) -> Start:
    restart = on_first_rank(mesh, lambda: flags_of_restart(job.flags))
    flags = replace(job.flags, resume=restart.resume, reset=restart.reset)
    job = replace(job, flags=flags)
    ops = agree_on_ops(mesh, flags.kernels, Precision.from_flags(flags.precision, flags.amp_level))

    model, origin = AlphaFold(job.config), on_first_rank(mesh, lambda: find_origin(flags))
    if origin is None:
        seed = on_first_rank(mesh, lambda: _first_seed(flags))
        _give_first_weights(model, flags, seed)
    else:
        job = keep_global_batch(job, origin, mesh.dp.size)
        seed = flags.seed if "step" in flags.reset and flags.seed is not None else origin.seed
    trainer = Trainer(model, job.train, ops, mesh, seed, job.flags)
    trainer.loss.extra_terms = job.loss_terms
    progress = restore(job, trainer, origin) if origin else Progress(step=flags.start_step - 1)
    return Start(job, trainer, progress, origin)


def _first_seed(flags: Flags) -> int:
    if flags.seed is not None:
        return flags.seed
    return 0 if flags.deterministic else secrets.randbelow(2**31)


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

    on_first_rank(trainer.mesh, prepare)


def _give_first_weights(model: AlphaFold, flags: Flags, seed: int) -> None:
    if flags.init_model is not None:
        load_weights(model, flags.init_model, seed, ema=flags.init_from_ema, skip_misshapen=flags.skip_misshapen)
        return
    initialize(model, seed)
    if flags.only_test:
        logger.warning("--only_test without --init_model or a checkpoint evaluates random weights")


def _claim_folders(flags: Flags, claims: ExitStack) -> None:
    """That one cannot be written is found out now, and not at the first save."""
    saves = flags.save_step and not flags.only_test
    for flag, folder in ({"--log_dir": flags.log_dir} | ({"--model_dir": flags.model_dir} if saves else {})).items():
        with writing(folder, f"to {flag}"):
            if not flags.dry_run:
                folder.mkdir(parents=True, exist_ok=True)
            nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
            tempfile.TemporaryFile(dir=nearest).close()
    if saves and not flags.dry_run:
        claims.enter_context(claimed(flags.model_dir, "--model_dir"))


def _warn_if_too_large(begun: Start) -> None:
    job, trainer = begun.job, begun.trainer
    weights, degrees = Weights.of(trainer.model, job.train), trainer.mesh.degrees
    memory = peak_memory(Setup.of(job.flags, job.config, job.train, weights, degrees, trainer.ops.name, on_gpu()))
    if memory.activations > (free := runtime.free_device_bytes()):
        logger.warning(
            f"This may not fit: a step needs about {memory.activations / 2**30:,.1f} GiB more on a rank, and "
            f"{free / 2**30:,.1f} GiB are free. `alphafold-paddle plan` compares layouts; or {memory_advice(job)}"
        )


def _summary(begun: Start, device: str) -> list[str]:
    job, trainer, origin = begun.job, begun.trainer, begun.origin
    flags, mesh, model = job.flags, trainer.mesh, trainer.model
    source = origin.path if origin else flags.init_model or "the initialisers"
    parameters = sum(math.prod(parameter.shape) for parameter in model.parameters())
    threads = f" with {runtime.num_threads()} threads a rank" if device == "cpu" else ""
    drawn = flags.seed is None and not (origin or flags.deterministic)
    lines = [
        f"alphafold-paddle {__version__} on {device}{threads}: "
        f"{trainer.ops.precision.value}, {trainer.ops.name} kernels" + ", CUDA graphs" * flags.graphs,
        f"Model: {flags.model_name}, {parameters:,} parameters from {source}, "
        f"outer product mean at {model.outer_product_mean_position!r}",
        f"Layout: {mesh}, rank {mesh.world.rank} of {mesh.world.size}; "
        f"global batch {mesh.dp.size * flags.local_batch} = dp {mesh.dp.size} x batch_size {flags.batch_size} "
        f"x gradient merge {flags.gradient_merge_k_steps}",
        f"Seed: {trainer.seed}" + (" (drawn; give it as --seed to repeat this run)" if drawn else ""),
        f"Data: {'; '.join(map(str, job.dataset.sources))}",
    ]
    if job.dataset.distill:
        lines[-1] += f"; {job.train.distill_prob:.0%} distillation"
    if trainer.trainables.outside:
        trained, adapted = sum(map(math.prod, trainer.flat.shapes.values())), len(trainer.trainables.adapters)
        lines.append(f"Training {trained:,} parameters" + f", with LoRA on {adapted} projections" * bool(adapted))
    if flags.gradient_merge_k_steps > 1:
        lines.append("With gradient merge, the step flags count optimizer updates; HelixFold's count batches")
    return lines
