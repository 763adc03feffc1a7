"""`--dry_run`: find out in minutes what would stop a run after hours in a queue. Nothing is written."""

import logging
import math
from contextlib import closing, suppress

from alphafold_paddle.data.dataset import Source
from alphafold_paddle.data.truth import LowConfidence, read_inputs, read_truth
from alphafold_paddle.errors import UserError, listing
from alphafold_paddle.training.batches import Batches
from alphafold_paddle.training.causes import memory_advice
from alphafold_paddle.training.checkpoints.resume import refuse_another_run
from alphafold_paddle.training.evaluation import Evaluator
from alphafold_paddle.training.loggers import open_loggers
from alphafold_paddle.training.ranks import on_first_rank
from alphafold_paddle.training.schedules import next_loss_scale, next_rates
from alphafold_paddle.training.startup import Start

logger = logging.getLogger(__name__)

_SAMPLE = 100  # chains read of each training set


def dry_run(begun: Start) -> None:
    job, trainer, progress, step = begun.job, begun.trainer, begun.progress, begun.progress.step + 1
    # A checkpoint from elsewhere may be replayed with the flags, and so the folder, of the run that failed.
    if job.flags.save_step and not job.flags.resume:
        on_first_rank(trainer.mesh, lambda: refuse_another_run(job.flags, begun.origin, step))
    for source in (job.dataset.train, job.dataset.distill):
        if source and trainer.mesh.world.rank == 0:
            _read_sample(source)

    with open_loggers(job, trainer, steps=None) as log:
        with closing(Batches(job, trainer).load([step])) as examples:
            lr, scale = next_rates(job.train, progress), next_loss_scale(job.train, progress, job.flags.precision)
            log.step(result := trainer.step(step, examples, job.flags.local_batch, lr, scale))
        if result.too_large:
            raise UserError(f"memory ran out for {listing(result.too_large)}: {memory_advice(job)}")
        if result.skipped and not result.overflowed:
            for example in result.examples:
                logger.info(f"{example.name}: {example.terms}")
            culprits = listing(result.not_finite) or "the batch as a whole"
            raise UserError(f"at step {step}, the loss or gradient of {culprits} is not finite")
        for evaluation in Evaluator(job, trainer)(step):
            log.evaluation(evaluation)
    logger.info("The dry run passed, and kept nothing")


def _read_sample(source: Source) -> None:
    entries = list(dict.fromkeys(entry for members in source.clusters for entry in members))
    sample, failed = entries[:: math.ceil(len(entries) / _SAMPLE)], 0
    for entry in sample:
        try:
            with suppress(LowConfidence):
                read_truth(entry, read_inputs(entry).sequence, source.distillation)
        except UserError as error:
            logger.warning(f"{source.name}: {entry.name} would be replaced: {error}")
            failed += 1
    logger.info(f"{source.name}: read {len(sample)} of {len(entries)} chains, of which {failed} failed")
