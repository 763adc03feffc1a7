"""Where a run starts: afresh, or from a checkpoint whose settings still fit."""

import logging
import os
from dataclasses import dataclass, replace
from pathlib import Path

import paddle

from alphafold_paddle.arrays import Arrays
from alphafold_paddle.cluster.mailbox import RESTARTED
from alphafold_paddle.config.flags import Flags
from alphafold_paddle.config.model import POSITION_KEY, build_model_config, same_network
from alphafold_paddle.config.train import build_train_config
from alphafold_paddle.config.tree import Tree, leaves
from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.training.checkpoints.shelf import Shelf
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.progress import Progress
from alphafold_paddle.training.record import describe
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.weights.checkpoint import LORA_FILES, read_tensors, verify
from alphafold_paddle.weights.helixfold import from_unfused
from alphafold_paddle.weights.layout import Shapes

logger = logging.getLogger(__name__)

_COMPARED = ("model_config", "train_config", "dataset", "execution")


@dataclass(frozen=True)
class Origin:
    """A verified checkpoint."""

    path: Path
    state: Tree

    @property
    def seed(self) -> int:
        return int(self.state["seed"])


def flags_of_restart(flags: Flags) -> Flags:
    """A command that is run again after a failure goes on from its own work, wherever it first began."""
    shelf = Shelf(flags.model_dir)
    if os.environ.get(RESTARTED) and any(shelf.checkpoint(step).is_dir() for step in shelf.contents()):
        return replace(flags, resume="", reset=())
    return flags


def find_origin(flags: Flags) -> Origin | None:
    if flags.resume is None:
        return None
    path = Path(flags.resume).expanduser() if flags.resume else flags.model_dir
    if flags.resume and not path.is_dir():
        hint = "; bare weights go to --init_model" if path.is_file() else ""
        raise UserError(f"--resume: {path} is not a checkpoint's folder{hint}")
    if flags.resume and not Shelf(path).contents():
        return Origin(path, verify(path))
    if found := Shelf(path).newest_sound():
        return Origin(*found)
    if flags.resume:
        raise UserError(f"--resume: {path} holds no checkpoint")
    logger.info(f"--resume: {path} holds no checkpoint, so the run starts afresh")
    return None


def keep_global_batch(job: Job, origin: Origin, replicas: int) -> Job:
    """On another number of replicas, gradient merge makes up the difference if it can."""
    flags, saved = job.flags, origin.state["global_batch"]
    if replicas * flags.local_batch == saved or origin.state["progress"]["step"] < 0:  # or no batch has been drawn
        return job
    merge, rest = divmod(saved, replicas * flags.batch_size)
    if replicas != origin.state["replicas"] and not rest:
        logger.warning(f"Using gradient merge {merge}, to keep the checkpoint's global batch of {saved}")
        return replace(job, flags=replace(flags, gradient_merge_k_steps=merge))
    now = replicas * flags.local_batch
    logger.warning(f"The global batch changes from {saved} to {now}, and with it the order of the examples")
    return job


def restore(job: Job, trainer: Trainer, origin: Origin) -> Progress:
    """Give the trainer the checkpoint's buffers, but for what `--reset` leaves out."""
    flags, optimizer, state = job.flags, trainer.optimizer, origin.state
    _compare_settings(job, trainer, origin)
    _restore_weights(trainer, origin, keeps_adapters="optimizer" not in flags.reset)
    if "optimizer" not in flags.reset:
        for name in ("adam_first", "adam_second"):
            optimizer.load(name, trainer.flat.pack(_read_trained(origin, name, trainer.flat.shapes)))
        optimizer.updates = state["updates"]

    progress = saved = Progress(**state["progress"])
    if "step" in flags.reset:
        progress = Progress(step=flags.start_step - 1)
    # The schedule stands where the checkpoint left it, or at its beginning.
    position = 0 if "schedule" in flags.reset else saved.step + 1 + saved.schedule_offset
    progress.schedule_offset = position - (progress.step + 1)
    if "schedule" in flags.reset:
        progress.plateau_cuts, progress.plateau_waited, progress.plateau_best = 0, 0, None
    if progress.best_metric != flags.keep_best:
        progress.best_step = progress.best_score = None
    return progress


def _restore_weights(trainer: Trainer, origin: Origin, keeps_adapters: bool) -> None:
    """Adapters that are not kept start afresh on the merged weights."""
    trainables, flat = trainer.trainables, trainer.flat
    shapes = {name: parameter.shape for name, parameter in trainer.model.named_parameters()}
    factors = {name: flat.shapes[name] for adapter in trainables.adapters for name in adapter.parameters}
    bases = {adapter.base_name: adapter.base.shape for adapter in trainables.adapters}
    adapters = flat.unpack(flat.values.numpy()) if factors else {}
    for name in [name for name in ("weights", "ema") if name in trainer.optimizer.buffers]:
        source = name if f"{name}.safetensors" in origin.state["files"] else "weights"  # an EMA that was off starts now
        values = from_unfused(origin.path, read_tensors(origin.path, source), shapes)
        if factors and keeps_adapters:
            adapters = _read_trained(origin, LORA_FILES[source], factors | (bases if source == "weights" else {}))
        trainer.optimizer.load(name, flat.pack(adapters | values))
        if name == "weights":
            for key, parameter in trainables.outside.items():
                parameter.set_value(values[key])
            for adapter in trainables.adapters:
                base = adapters.get(adapter.base_name, values[adapter.name])
                adapter.base = paddle.to_tensor(base.reshape(adapter.base.shape))
    trainables.after_change()


def _read_trained(origin: Origin, name: str, shapes: Shapes) -> Arrays:
    """A file whose keys depend on what is frozen and adapted."""
    try:
        return from_unfused(origin.path, read_tensors(origin.path, name), shapes)
    except UserError as error:
        raise UserError(
            f"--resume: {origin.path} trained other parameters than this run does. Restore train.freeze and "
            f"train.lora, or give --resume {origin.path} --reset optimizer"
        ) from error


def _compare_settings(job: Job, trainer: Trainer, origin: Origin) -> None:
    """List what has changed. Parameters that no longer fit are refused when they are read."""
    saved = dict(origin.state)
    # Through today's defaults, so that a key which a later release adds is no change.
    saved["model_config"] = build_model_config(saved["model_config"], str(origin.path)).to_dict()
    saved["train_config"] = build_train_config(saved["train_config"], str(origin.path)).to_dict()
    before, after = (dict(leaves({key: x[key] for key in _COMPARED})) for x in (saved, describe(job, trainer)))
    position = before[f"model_config.{POSITION_KEY}"]
    if not same_network(position, job.config[POSITION_KEY]):
        raise UserError(
            f"--resume: {origin.path} has outer_product_mean_position {position!r}, and this run has "
            f"{job.config[POSITION_KEY]!r}, which is another network. Give --set {POSITION_KEY}={position}, "
            "or take the weights alone with --init_model"
        )
    if job.flags.seed not in (None, origin.seed) and "step" not in job.flags.reset:
        logger.warning(f"--seed {job.flags.seed} is ignored: the run goes on with its own seed, {origin.seed}")
    if "execution.dropout" not in before:
        before["execution.dropout"] = after["execution.dropout"]
        if not job.config.model.global_config.deterministic:
            logger.warning(
                f"{origin.path} is from a release that drew dropout masks in another way. The run goes on with new "
                "masks at the same rates, so its numbers will not be exactly those that the old release would give"
            )
    changes = [
        f"{key}: {before.get(key)} -> {after.get(key)}" for key in before | after if before.get(key) != after.get(key)
    ]
    if changes:
        logger.warning(f"Changed since {origin.path}: {listing(changes, 40)}")


def refuse_another_run(flags: Flags, origin: Origin | None, first_step: int) -> Path | None:
    """Raise if the model folder holds one. Returns the path in it that this run goes on from, if any."""
    shelf = Shelf(flags.model_dir)
    source = origin.path if origin else flags.init_model
    own = source is not None and source.resolve().parent == shelf.folder.resolve() and first_step > 0
    # HelixFold's restart from step 0 cannot be told from a fresh run but by the name of its weights.
    own = own or (origin is None and source is not None and source.resolve() == shelf.weights(0).resolve())
    contents = shelf.contents()
    if contents and not (own or flags.supersede):
        raise UserError(
            f"--model_dir {shelf.folder} holds another run ({listing((f'step_{step}' for step in contents), 3)}). "
            "Give --resume to go on with it, or choose another folder"
        )
    return source.resolve() if own and source else None


def make_room(flags: Flags, origin: Origin | None, first_step: int) -> None:
    """Refuse a folder that holds another run, and set aside this run's own later steps."""
    shelf, source = Shelf(flags.model_dir), refuse_another_run(flags, origin, first_step)
    shelf.sweep()
    # HelixFold's restart takes step n again, from step_n.pdparams: that file stays, so that the command still works.
    shelf.set_aside(
        step
        for step, paths in shelf.contents().items()
        if step >= first_step and all(path.resolve() != source for path in paths)
    )
