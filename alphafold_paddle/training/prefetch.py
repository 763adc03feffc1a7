"""An example's way to the device. For a GPU, a thread packs and pins the next while this one is trained on."""

import dataclasses
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from alphafold_paddle.data.examples import Example
from alphafold_paddle.gpu import current_gpu
from alphafold_paddle.losses.labels import Labels
from alphafold_paddle.model.inputs import Inputs
from alphafold_paddle.randomness import Key
from alphafold_paddle.training.device_batch import PackedBatch

Tensors = tuple[list[Inputs], Labels]


@dataclasses.dataclass(frozen=True)
class PackedExample(Example):
    packed: PackedBatch


def _data_alone(example: Example) -> PackedBatch:
    return PackedBatch.of(example, {}, 1, Key(0))


def on_device(example: Example) -> Tensors:
    """Its inputs and labels, for use outside a training step."""
    batch = (example.packed if isinstance(example, PackedExample) else _data_alone(example)).to_device()
    return batch.passes, batch.labels


def pinned_ahead(
    examples: Generator[Example, None, None], pack: Callable[[Example], PackedBatch] | None = None
) -> Generator[Example, None, None]:
    """`pack` is the trainer's. Without it the examples only come ahead, and the step packs them."""

    def pack_next() -> Example | None:
        example = next(examples, None)
        return PackedExample(**vars(example), packed=pack(example)) if example and pack else example

    # CUDA gives a new thread the first card, on which every rank would then open a context.
    gpu = current_gpu()
    with closing(examples), ThreadPoolExecutor(1, initializer=gpu.activate if gpu else None) as thread:
        pending = thread.submit(pack_next)
        while example := pending.result():
            pending = thread.submit(pack_next)
            yield example
