"""An example's way to the device. For a GPU, a thread pins the next while this one is trained on."""

import dataclasses
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any

import paddle
from paddle import Tensor

from alphafold_paddle.data.examples import Example
from alphafold_paddle.losses.labels import Labels
from alphafold_paddle.model.inputs import Inputs, Move
from alphafold_paddle.ops.upload import pin, send, upload

Tensors = tuple[list[Inputs], Labels]


@dataclasses.dataclass(frozen=True)
class _Pinned(Example):
    tensors: Tensors


def on_device(example: Example) -> Tensors:
    if isinstance(example, _Pinned):
        passes, labels = example.tensors
        return [*map(_sent, passes)], _sent(labels)
    return _tensors(example, upload)


def pinned_ahead(examples: Generator[Example, None, None]) -> Generator[Example, None, None]:
    device = paddle.get_device()

    def take_device() -> None:
        """CUDA gives a new thread the first card, on which every rank would then open a context."""
        paddle.set_device(device)
        paddle.zeros([1])

    def pin_next() -> Example | None:
        example = next(examples, None)
        return example and _Pinned(**vars(example), tensors=_tensors(example, pin))

    with closing(examples), ThreadPoolExecutor(1, initializer=take_device) as thread:
        pending = thread.submit(pin_next)
        while example := pending.result():
            pending = thread.submit(pin_next)
            yield example


def _tensors(example: Example, move: Move) -> Tensors:
    passes = [Inputs.from_features(features, move) for features in example.features]
    return passes, Labels.from_arrays(example.labels, example.features[-1], example.dynamic.use_clamped_fape, move)


def _sent(x: Any) -> Any:
    if dataclasses.is_dataclass(x):
        return type(x)(**{name: _sent(value) for name, value in vars(x).items()})  # type: ignore[misc]
    return send(x) if isinstance(x, Tensor) else x
