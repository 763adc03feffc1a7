"""From a job to a trainer: the device, the ranks, the kernels, the seed and the first weights."""

import logging
import math
import secrets
import tempfile
from pathlib import Path

from alphafold_paddle import __version__, runtime
from alphafold_paddle.errors import writing
from alphafold_paddle.model.alphafold import AlphaFold
from alphafold_paddle.ops.precision import Precision
from alphafold_paddle.ops.select import select_ops
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.weights.loading import initialize, load_weights
from ppfleetx_ext.scg import Mesh, init_mesh

logger = logging.getLogger(__name__)


def start(job: Job) -> Trainer:
    flags = job.flags
    if flags.threads:
        runtime.set_threads(flags.threads)
    device, warning = runtime.select_device(flags.device)
    if warning:
        logger.warning(warning)
    mesh = init_mesh(flags.dap_degree, flags.bp_degree)
    if mesh.world.rank == 0:
        _require_writable(flags.log_dir, "--log_dir")
        if flags.save_step and not flags.only_test:
            _require_writable(flags.model_dir, "--model_dir")

    ops, obstacle = select_ops(flags.kernels, Precision.from_flags(flags.precision, flags.amp_level))
    if obstacle:
        logger.warning(f"Using the plain kernels, not the fused ones: {obstacle}")
    model, seed = AlphaFold(job.config), _shared_seed(flags.seed, mesh)
    if flags.init_model is not None:
        load_weights(model, flags.init_model, seed)
    else:
        initialize(model, seed)
        if flags.only_test:
            logger.warning("--only_test without --init_model evaluates random weights")

    trainer = Trainer(model, job.train, ops, mesh, seed)
    for line in _summary(job, trainer, device):
        logger.info(line)
    return trainer


def _require_writable(folder: Path, flag: str) -> None:
    """Found out now, and not at the first save."""
    with writing(folder, f"to {flag}"):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()


def _shared_seed(given: int | None, mesh: Mesh) -> int:
    return mesh.world.all_gather_objects(secrets.randbelow(2**31) if given is None else given)[0]


def _summary(job: Job, trainer: Trainer, device: str) -> list[str]:
    flags, mesh, model = job.flags, trainer.mesh, trainer.model
    parameters = sum(math.prod(parameter.shape) for parameter in model.parameters())
    threads = f" with {runtime.num_threads()} threads a rank" if device == "cpu" else ""
    lines = [
        f"alphafold-paddle {__version__} on {device}{threads}: "
        f"{trainer.ops.precision.value}, {trainer.ops.name} kernels",
        f"Model: {flags.model_name}, {parameters:,} parameters from {flags.init_model or 'the initialisers'}, "
        f"outer product mean at {model.outer_product_mean_position!r}",
        f"Layout: {mesh}, rank {mesh.world.rank} of {mesh.world.size}; "
        f"global batch {mesh.dp.size * flags.local_batch} = dp {mesh.dp.size} x batch_size {flags.batch_size} "
        f"x gradient merge {flags.gradient_merge_k_steps}",
        f"Seed: {trainer.seed}" + (" (drawn; give it as --seed to repeat this run)" if flags.seed is None else ""),
        f"Data: {'; '.join(map(str, job.dataset.sources))}",
    ]
    if job.dataset.distill:
        lines[-1] += f"; {job.train.distill_prob:.0%} distillation"
    if flags.gradient_merge_k_steps > 1:
        lines.append("With gradient merge, the step flags count optimizer updates; HelixFold's count batches")
    return lines
