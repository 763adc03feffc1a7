"""The step-driven loop."""

import itertools
import logging
from contextlib import closing

from alphafold_paddle.data.examples import ExampleMaker
from alphafold_paddle.data.loader import load_examples
from alphafold_paddle.data.sampler import LoopedSampler
from alphafold_paddle.errors import UserError
from alphafold_paddle.training.evaluation import Evaluator
from alphafold_paddle.training.faults import FaultCounter
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.loggers import Logger, open_loggers
from alphafold_paddle.training.startup import start
from alphafold_paddle.training.step import Trainer
from alphafold_paddle.weights.loading import save_weights
from ppfleetx_ext.meeting import RankLost
from ppfleetx_ext.scg import LayoutError
from ppfleetx_ext.transport import leave_world

logger = logging.getLogger(__name__)


def run(job: Job) -> Trainer:
    """Train, or with `only_test` evaluate, as one of the launcher's ranks or alone."""
    try:
        trainer = start(job)
        if job.flags.only_test:
            with open_loggers(job.flags, trainer.mesh, steps=None) as log:
                _evaluate(job, trainer, job.flags.start_step, log)
        else:
            _train(job, trainer)
        leave_world(trainer.mesh.world)
    except (LayoutError, RankLost) as error:
        raise UserError(str(error)) from error
    return trainer


def _train(job: Job, trainer: Trainer) -> None:
    flags, mesh, count = job.flags, trainer.mesh, job.flags.local_batch
    assert job.dataset.train is not None
    sampler = LoopedSampler(
        job.dataset.train, job.dataset.distill, job.train.distill_prob, trainer.seed, mesh.dp.size * count
    )
    end = flags.train_step if flags.train_epochs is None else sampler.steps_for_epochs(flags.train_epochs)
    steps, slots = range(flags.start_step, end), range(mesh.dp.rank * count, (mesh.dp.rank + 1) * count)
    if not steps:
        logger.warning(f"Nothing to do: the run starts at step {flags.start_step}, and ends before step {end}")
        return
    logger.info(f"Training steps {steps[0]} to {steps[-1]}")

    def is_due(step: int, interval: int) -> bool:
        return interval > 0 and (step % interval == 0 or step == steps[-1])

    places = itertools.chain.from_iterable(zip(itertools.repeat(step), slots) for step in steps)
    examples = load_examples(ExampleMaker(sampler, job.config, job.train), places, flags.num_workers)
    faults = FaultCounter(job.train)
    with closing(examples), open_loggers(flags, mesh, steps) as log:
        for step in steps:
            result = trainer.step(step, examples, count)
            log.step(result)
            # Saved before anything that may stop the run.
            if is_due(step, flags.save_step) and mesh.world.rank == 0:
                save_weights(trainer.model, path := flags.model_dir / f"step_{step}.pdparams", step)
                logger.info(f"Saved {path}")
            faults.note(result)
            if is_due(step, flags.eval_step):
                _evaluate(job, trainer, step, log)
    logger.info(
        f"Finished. Steps: {len(steps)}, skipped: {faults.skipped_steps}, unreadable chains: {len(faults.failed)}. "
        f"The metrics are in {flags.log_dir / 'metrics.jsonl'}"
    )


def _evaluate(job: Job, trainer: Trainer, step: int, log: Logger) -> None:
    for result in Evaluator(job, trainer)(step):
        log.evaluation(result)
