"""Python's garbage collector, on a schedule. Left alone it stops each rank at another moment, and all wait."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_FULL_EVERY = 100  # steps


@contextmanager
def collecting_on_schedule() -> Iterator[Callable[[int], None]]:
    """Gives a function to call after each step. Within the block, nothing else collects."""

    def collect(step: int) -> None:
        gc.collect(1 if (step + 1) % _FULL_EVERY else 2)

    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield collect
    finally:
        if was_enabled:
            gc.enable()
