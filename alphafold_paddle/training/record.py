"""What a run was started with, kept in each checkpoint and in the log folder; and how it ended."""

import json
import platform
import sys
import time
from dataclasses import asdict
from importlib import metadata
from pathlib import Path

import paddle

from alphafold_paddle import __version__
from alphafold_paddle.config.tree import Tree
from alphafold_paddle.errors import writing
from alphafold_paddle.formats.files import replacing
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.step import Trainer


def describe(job: Job, trainer: Trainer) -> Tree:
    replicas = trainer.mesh.dp.size
    return {
        "seed": trainer.seed,
        "global_batch": replicas * job.flags.local_batch,
        "replicas": replicas,
        "model_config": job.config.to_dict(),
        "train_config": job.train.to_dict(),
        "dataset": {source.name: source.fingerprint for source in job.dataset.sources},
        "execution": {
            "layout": str(trainer.mesh),
            "precision": trainer.ops.precision.value,
            "kernels": trainer.ops.name,
            "dropout": "hash",  # how masks are drawn
        },
    }


def write_run_record(job: Job, trainer: Trainer, first_step: int) -> None:
    """A line in `runs.jsonl` for each start of the run."""
    versions = {"alphafold-paddle": __version__, "python": platform.python_version(), "paddle": paddle.__version__}
    versions |= {name: metadata.version(name) for name in ("numpy", "gemmi")}
    line = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "first_step": first_step,
        "command": sys.argv,
        "versions": versions,
        "flags": asdict(job.flags),
        **describe(job, trainer),
    }
    with writing(path := job.flags.log_dir / "runs.jsonl", "the run's record"), path.open("a") as file:
        file.write(json.dumps(line, default=str) + "\n")


def write_status(log_dir: Path, status: str, step: int) -> None:
    """For scripts, since the launcher hides the ranks' exit statuses. `step` is the last that was finished."""
    with replacing(log_dir / "status.json", "the run's status") as file:
        file.write(json.dumps({"status": status, "step": step}).encode())
