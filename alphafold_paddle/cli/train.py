"""Train or evaluate on a prepared dataset or one in HelixFold's layout, alone or under paddle.distributed.launch."""

import argparse
import dataclasses
from typing import Any

from alphafold_paddle.cli.parsing import add_flag as add
from alphafold_paddle.cli.parsing import at_least, device, optional_path, path, positive_number
from alphafold_paddle.cluster.place import take_place
from alphafold_paddle.config.flags import PRECISIONS, Flags
from alphafold_paddle.errors import UserError
from alphafold_paddle.runtime import start_paddle
from alphafold_paddle.training.job import read_job

_LEVELS = ("NOTSET", "DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def add_arguments(parser: argparse.ArgumentParser, **defaults: Any) -> None:
    """`defaults` take the place of those in `Flags`."""
    usual = {field.name: field.default for field in dataclasses.fields(Flags)}
    parser.set_defaults(**usual | {"set": [], "logging_level": "INFO"} | defaults)

    what = parser.add_argument_group("what to train")
    add(what, "--data_config", "the data JSON", path, "JSON")
    add(what, "--train_config", "the train JSON: crop, optimizer, EMA", optional_path, "JSON")
    add(what, "--model_name", "a preset, or a model config JSON", metavar="NAME")
    add(
        what,
        "--set",
        "override a model.*, data.* or train.* key",
        metavar="KEY=VALUE",
        action="extend",
        nargs="+",
    )
    add(what, "--init_model", "first weights: a .npz, a .pdparams or a checkpoint", optional_path, "FILE")
    what.add_argument("--init_from_ema", action="store_true", help="take a checkpoint's EMA as --init_model")
    what.add_argument("--skip_misshapen", action="store_true", help="initialise what --init_model has in another shape")
    add(what, "--resume", "go on from this checkpoint, or --model_dir's newest", metavar="PATH", nargs="?", const="")
    add(what, "--reset", "with --resume PATH, start these afresh", nargs="+", choices=("optimizer", "schedule", "step"))
    add(what, "--max_samples", "use only the first N chains of each set", at_least(1), "N")
    add(what, "--seed", "fixes the whole run; drawn and logged if absent", int, "N")
    instead = what.add_mutually_exclusive_group()
    instead.add_argument("--only_test", action="store_true", help="evaluate once, at --start_step, and train nothing")
    instead.add_argument(
        "--dry_run", action="store_true", help="check the job by a step and an evaluation; keep nothing"
    )

    length = parser.add_argument_group("how long (a step is one optimizer update)")
    add(length, "--start_step", "the first step; it advances the schedule and the data", at_least(0), "N")
    end = length.add_mutually_exclusive_group()
    add(end, "--train_step", "stop before this step", at_least(0), "N")
    add(end, "--train_epochs", "or after this many passes over the training clusters", positive_number, "X")
    add(length, "--max_minutes", "save and stop after this much time", positive_number, "X")
    add(length, "--step_timeout", "kill the job as hung if a step takes more than S seconds", positive_number, "S")
    add(length, "--batch_size", "examples a step for each data-parallel replica", at_least(1), "N")
    add(length, "--gradient_merge_k_steps", "multiplies --batch_size", at_least(1), "K")

    how = parser.add_argument_group("how to run")
    add(how, "--device", "auto, cpu, gpu or gpu:N", device)
    add(how, "--precision", "of the trunk", choices=PRECISIONS)
    add(how, "--amp_level", "16-bit products (O1), or activations too (O2)", str.upper, choices=("O1", "O2"))
    add(how, "--kernels", "auto takes the fused ones where they work", choices=("auto", "plain", "fused"))
    how.add_argument("--graphs", action="store_true", help="on GPUs, replay the step from CUDA graphs")
    add(how, "--threads", "CPU threads a rank; by default the cores are shared out", at_least(1), "N")
    add(how, "--num_workers", "processes a rank that prepare examples", at_least(0), "N")
    add(how, "--dap_degree", "ranks that shard an example's activations", int, "N")
    add(how, "--bp_degree", "2 runs the MSA and pair branches on two ranks", int, "N")
    add(how, "--stage_degree", "2 puts half of the Evoformer's blocks on a second rank", int, "N")
    how.add_argument(
        "--shard_optimizer", action="store_true", help="share Adam, the EMA and the update among the ranks"
    )
    add(how, "--drift_step", "steps between comparisons of the ranks' weights; saves compare too", at_least(0), "N")
    how.add_argument("--deterministic", action="store_true", help="repeat exactly, at some cost in speed on GPUs")
    how.add_argument("--dap_comm_sync", action="store_true", help="do not overlap DAP's exchanges with computing")
    how.add_argument("--distributed", action="store_true", help="optional: the launcher's ranks are found anyway")

    output = parser.add_argument_group("output (an interval of 0 turns it off)")
    add(output, "--model_dir", "for the checkpoints", path, "DIR")
    add(output, "--log_dir", "for metrics.jsonl, TensorBoard and predicted structures", path, "DIR")
    add(output, "--log_step", "steps between TensorBoard points, and between scores of the batch", at_least(0), "N")
    add(output, "--eval_step", "steps between evaluations; the last step has one too", at_least(0), "N")
    output.add_argument("--eval_first", action="store_true", help="also evaluate the first weights, before any step")
    add(output, "--tm_score_bin", "Zhang's TMscore, in place of the built-in scores", optional_path, "PATH")
    add(output, "--lddt_score_bin", "OpenStructure's lddt, in place of the built-in scores", optional_path, "PATH")
    add(output, "--save_step", "steps between saves; the last step has one too", at_least(0), "N")
    add(output, "--keep_last", "remove all but the newest N checkpoints, and the best", at_least(1), "N")
    add(output, "--keep_best", "save and keep the best step by, say, valid/lddt_ca/max", metavar="SPLIT/KEY/GOAL")
    output.add_argument("--supersede", action="store_true", help="move another run in --model_dir to a subfolder")
    output.add_argument("--paddlecloud", action="store_true", help="upload each save with $HADOOP_FS to $OUTPUT_PATH")
    add(output, "--wandb_project", "log to this project of Weights & Biases", metavar="NAME")
    add(output, "--wandb_name", "the run's name there; by default that of --log_dir", metavar="NAME")
    add(output, "--profile", "trace N steps, or 3, to --log_dir/trace", at_least(1), "N", nargs="?", const=3)
    add(output, "--logging_level", "of the console", str.upper, choices=_LEVELS)


def flags_of(args: argparse.Namespace) -> Flags:
    return Flags(**{field.name: getattr(args, field.name) for field in dataclasses.fields(Flags)})


def run(args: argparse.Namespace) -> None:
    take_place(args.logging_level, args.distributed)
    if args.data_config is None:
        raise UserError("--data_config is required. To train without data of your own, run `alphafold-paddle demo`")
    job = read_job(flags_of(args))
    start_paddle()
    from alphafold_paddle.training import loop

    loop.run(job)
