"""What a run is asked to do: its flags, and the configs and data that they name. Paddle is not needed yet."""

import importlib.util
import logging
import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from alphafold_paddle.config.data import load_data_config
from alphafold_paddle.config.flags import Flags
from alphafold_paddle.config.model import OPTIONAL_HEADS, POSITION_KEY, load_model_config
from alphafold_paddle.config.train import load_train_config, loss_weight_stages
from alphafold_paddle.config.tree import parse_overrides
from alphafold_paddle.data.dataset import Dataset, Source, open_dataset
from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.metrics.programs import Scorers
from alphafold_paddle.training.checkpoints.upload import Remote
from alphafold_paddle.training.results import SCORES
from alphafold_paddle.training.schedules import plateau_metric

logger = logging.getLogger(__name__)

_DEFAULT_MAX_EVAL_SIZE = 1400


@dataclass(frozen=True)
class Job:
    flags: Flags
    config: ConfigDict  # the model's
    train: ConfigDict
    dataset: Dataset
    max_eval_size: int  # longer chains are not evaluated
    remote: Remote | None = None  # where saves are uploaded
    scorers: Scorers = field(default_factory=Scorers)
    loss_terms: Mapping[str, Any] = field(default_factory=dict)  # the user's own: see `losses.total.Loss`


def read_job(flags: Flags, own: Mapping[str, Source] | None = None) -> Job:
    """Read everything that the flags name. All that is wrong with it is reported together.

    `own` sets, `train` or `valid`, take the place of the data config's.
    """
    problems = _Problems()
    model_overrides: dict = {}
    train_overrides: dict = {}
    with problems:
        model_overrides, train_overrides = parse_overrides(flags.set)
    with problems:
        config = load_model_config(flags.model_name, model_overrides)
    with problems:
        train = load_train_config(flags.train_config, train_overrides)
    with problems:
        dataset = _read_dataset(flags, own or {})
    with problems:
        max_eval_size = _max_eval_size()
    with problems:
        _check_starting_point(flags)
    with problems:
        remote = Remote.from_environment() if flags.paddlecloud else None
    with problems:
        _check_wandb(flags)
    problems.report()
    _check_metrics(flags, dataset, train)
    _check_loss_weights(train, config.model.heads)

    if flags.bp_degree == 2 and config[POSITION_KEY] != "end":
        logger.warning(
            f"--bp_degree 2 sets outer_product_mean_position to 'end' (it was {config[POSITION_KEY]!r}), "
            "so that the two branches are independent. That is another network than DeepMind's"
        )
        config.model.global_config.outer_product_mean_position = "end"
    for source in dataset.sources:
        for line in source.describe_dropped():
            logger.warning(f"Left out of {source.name}: {line}")
    return Job(flags, config, train, dataset, max_eval_size, remote, _scorers(flags))


def _read_dataset(flags: Flags, own: Mapping[str, Source]) -> Dataset:
    dataset, origin = Dataset(None, None, None, {}), flags.data_config or "the dataset"
    if flags.data_config is not None:
        config = load_data_config(flags.data_config)
        unread = dict.fromkeys([*own, *(("train", "distill") if flags.only_test else ())])
        dataset = open_dataset(replace(config, **unread), flags.max_samples)  # type: ignore[arg-type]
    dataset = replace(dataset, train=own.get("train", dataset.train), valid=own.get("valid", dataset.valid))
    if flags.only_test and not (dataset.valid or dataset.test):
        raise UserError(f"--only_test: {origin} has neither a 'valid' nor a 'test' set")
    if not flags.only_test and dataset.train is None:
        raise UserError(f"{origin} has no 'train' set")
    return dataset


def _check_starting_point(flags: Flags) -> None:
    # With --resume the weights are needed only if there turns out to be no checkpoint.
    if flags.init_model is not None and flags.resume is None and not flags.init_model.exists():
        raise UserError(f"--init_model: there is no file {flags.init_model}")
    if (flags.init_from_ema or flags.skip_misshapen) and flags.init_model is None:
        raise UserError("--init_from_ema and --skip_misshapen need --init_model")
    if flags.reset and not flags.resume:
        raise UserError("--reset needs --resume PATH: with the newest checkpoint, each restart would reset again")


def _check_wandb(flags: Flags) -> None:
    if flags.wandb_name and not flags.wandb_project:
        raise UserError("--wandb_name needs --wandb_project")
    if flags.wandb_project and importlib.util.find_spec("wandb") is None:
        raise UserError("--wandb_project needs the package: python -m pip install wandb")


def _check_metrics(flags: Flags, dataset: Dataset, train: ConfigDict) -> None:
    splits = [*dataset.evaluated(""), *(dataset.evaluated("-ema") if train.ema.decay else ())]
    known = [f"{split}/{key}/{goal}" for split in splits for key in SCORES for goal in ("max", "min")]
    if flags.keep_best is not None and not flags.save_step:
        raise UserError("--keep_best needs saving turned on")
    for name, metric in (("--keep_best", flags.keep_best), ("train.optimizer.plateau.metric", plateau_metric(train))):
        if metric is not None and not (known and flags.eval_step):
            raise UserError(f"{name} needs a validation or test set, and evaluation turned on")
        if metric is not None and metric not in known:
            raise UserError(
                f"{name} is {metric}, but must be SPLIT/KEY/GOAL, where the split is one of {listing(splits)}; "
                f"the key one of {listing(SCORES, 20)}; and the goal min or max"
            )


def _check_loss_weights(train: ConfigDict, heads: ConfigDict) -> None:
    for _, later in loss_weight_stages(train, heads):
        for name in OPTIONAL_HEADS:
            if later[name].weight > 0 and not heads[name].weight:
                raise UserError(
                    f"train.loss_weights turns on {name}, a head that the model lacks. Give it a weight in the "
                    "model config, and set that to 0 from step 0"
                )


def _scorers(flags: Flags) -> Scorers:
    """HelixFold's scripts always name both programs, whether or not they were ever downloaded."""

    def find(flag: str, given: Path | None) -> Path | None:
        found = given and (shutil.which(given.absolute()) or shutil.which(given))
        if given and not found:
            logger.warning(f"{flag}: there is no program {given}, so the built-in scores are used")
        return Path(found).absolute() if found else None

    return Scorers(find("--tm_score_bin", flags.tm_score_bin), find("--lddt_score_bin", flags.lddt_score_bin))


def _max_eval_size() -> int:
    text = os.environ.get("MAX_EVAL_SIZE") or str(_DEFAULT_MAX_EVAL_SIZE)
    if not text.strip().isdecimal():
        raise UserError(f"MAX_EVAL_SIZE is {text!r}, but must be a number of residues")
    return int(text)


class _Problems:
    """Each `with` block may raise a UserError; they are kept, so that one attempt shows them all."""

    def __init__(self) -> None:
        self.messages: list[str] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, UserError):
            self.messages.append(str(error))
        return isinstance(error, UserError)

    def report(self) -> None:
        if len(self.messages) > 1:
            raise UserError("\n- ".join([f"{len(self.messages)} things are wrong:", *self.messages]))
        if self.messages:
            raise UserError(self.messages[0])
