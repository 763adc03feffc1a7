"""Keeping a step that was not finite, so that it can be run again and looked into."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from alphafold_paddle.data.examples import Example, ExampleMaker
from alphafold_paddle.errors import UserError, writing
from alphafold_paddle.training.checkpoints.saver import Snapshot, host_copies
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.progress import Progress
from alphafold_paddle.training.ranks import on_first_rank
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.weights.checkpoint import write_checkpoint


def save_for_replay(job: Job, trainer: Trainer, progress: Progress, maker: ExampleMaker) -> str:
    """Keep the batch of `progress.step`, which was skipped. Returns a sentence that says where it is."""
    step, buffers = progress.step, host_copies(trainer.optimizer, trainer.mesh.world.rank == 0)

    def save() -> Path:
        with writing(job.flags.log_dir, "the batch to"):
            folder = Path(tempfile.mkdtemp(prefix=f"replay_{step}_", dir=job.flags.log_dir))
            folder.chmod(job.flags.log_dir.stat().st_mode)
            # An example is a function of its place, so one rank can make every rank's again.
            for slot in range(maker.sampler.global_batch):
                np.savez_compressed(folder / f"example_{slot}.npz", **_arrays(maker(step, slot)))
        # A skipped step changes no buffer, so this is also the state that it began with.
        before = replace(progress, step=step - 1, skipped_steps=progress.skipped_steps - 1, skipped_in_a_row=0)
        write_checkpoint(folder / "checkpoint", Snapshot(job, trainer, before, buffers).checkpoint())
        return folder

    try:
        folder = on_first_rank(trainer.mesh, save)
    except UserError as error:
        return f"The batch could not be saved: {error}"
    return f"The batch is saved in {folder}; to take the step again, add --dry_run --resume {folder / 'checkpoint'}"


def _arrays(example: Example) -> dict[str, Any]:
    """As `compute_losses` takes them, under `features/` and `labels/`."""
    features = {key: np.stack([one[key] for one in example.features]) for key in example.features[-1]}
    features["num_iter_recycling"] = np.array(example.dynamic.num_iter_recycling)
    labels = example.labels | {"use_clamped_fape": np.array(example.dynamic.use_clamped_fape)}
    groups = {"features": features, "labels": labels}
    named = {f"{group}/{key}": value for group, arrays in groups.items() for key, value in arrays.items()}
    return {"name": np.array(example.name), **named}
