"""The settings of one run that belong to no config file. `cli.train` gives each a flag and its help."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

PRECISIONS = ("fp32", "tf32", "bf16", "fp16")


@dataclass(frozen=True, kw_only=True)
class Flags:
    data_config: Path | None = None
    train_config: Path | None = None
    model_name: str = "initial"
    set: Sequence[str] = ()
    init_model: Path | None = None
    init_from_ema: bool = False
    skip_misshapen: bool = False
    resume: str | None = None  # a path, or empty for the newest checkpoint in `model_dir`
    reset: Sequence[str] = ()  # what not to take from the checkpoint: optimizer, schedule, step
    max_samples: int | None = None
    only_test: bool = False
    dry_run: bool = False
    seed: int | None = None

    start_step: int = 0
    train_step: int = 1000
    train_epochs: float | None = None  # takes the place of `train_step`
    max_minutes: float | None = None
    step_timeout: float | None = None  # seconds
    batch_size: int = 1
    gradient_merge_k_steps: int = 1

    device: str = "auto"
    precision: str = "fp32"
    amp_level: str = "O1"
    kernels: str = "auto"
    graphs: bool = False
    threads: int | None = None
    num_workers: int = 2
    dap_degree: int = 1
    bp_degree: int = 1
    stage_degree: int = 1
    shard_optimizer: bool = False
    dap_comm_sync: bool = False
    drift_step: int = 100
    deterministic: bool = False

    model_dir: Path = Path("debug_models")
    log_dir: Path = Path("debug_log")
    log_step: int = 20
    eval_step: int = 200
    eval_first: bool = False
    tm_score_bin: Path | None = None
    lddt_score_bin: Path | None = None
    save_step: int = 200
    keep_last: int | None = None
    keep_best: str | None = None  # split/key/min or split/key/max
    supersede: bool = False  # set another run's checkpoints aside, and do not refuse their folder
    paddlecloud: bool = False
    wandb_project: str | None = None
    wandb_name: str | None = None
    profile: int | None = None  # steps to trace

    @property
    def tensorboard_dir(self) -> Path:
        return self.log_dir / "tensorboard_log_dir"

    @property
    def local_batch(self) -> int:
        """The examples that one replica of the model takes in a step."""
        return self.batch_size * self.gradient_merge_k_steps
