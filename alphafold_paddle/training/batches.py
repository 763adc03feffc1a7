"""This replica's examples, step after step."""

from collections.abc import Generator, Iterable

from alphafold_paddle.data.examples import Example, ExampleMaker
from alphafold_paddle.data.loader import load_examples
from alphafold_paddle.data.sampler import LoopedSampler
from alphafold_paddle.ops.upload import on_gpu
from alphafold_paddle.training.job import Job
from alphafold_paddle.training.prefetch import pinned_ahead
from alphafold_paddle.training.step import Trainer


class Batches:
    def __init__(self, job: Job, trainer: Trainer) -> None:
        self.flags, dataset, replicas = job.flags, job.dataset, trainer.mesh.dp
        assert dataset.train is not None
        count = self.flags.local_batch
        sampler = LoopedSampler(
            dataset.train, dataset.distill, job.train.distill_prob, trainer.seed, replicas.size * count
        )
        self.maker = ExampleMaker(sampler, job.config, job.train)
        self.pack = trainer.pack
        self.slots = range(replicas.rank * count, (replicas.rank + 1) * count)

    @property
    def end(self) -> int:
        """The step before which the run ends."""
        epochs = self.flags.train_epochs
        return self.flags.train_step if epochs is None else self.maker.sampler.steps_for_epochs(epochs)

    def load(self, steps: Iterable[int]) -> Generator[Example, None, None]:
        """Close the generator to stop the workers."""
        places = ((step, slot) for step in steps for slot in self.slots)
        examples = load_examples(self.maker, places, self.flags.num_workers)
        return pinned_ahead(examples, self.pack) if on_gpu() else examples
