"""Making examples ahead of the loop, in worker processes that never import Paddle."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from alphafold_paddle.data.examples import Example, ExampleMaker
from alphafold_paddle.errors import UserError
from alphafold_paddle.signals import STOP_SIGNALS

_AHEAD = 2  # examples in flight for each worker
_maker: ExampleMaker  # a worker's own copy


def load_examples(
    maker: ExampleMaker, places: Iterable[tuple[int, int]], num_workers: int
) -> Generator[Example, None, None]:
    """The example of each (step, slot), in order. Close the generator to stop the workers."""
    if num_workers == 0:
        yield from itertools.starmap(maker, places)
        return
    # Not forked: a fork would inherit the trainer's CUDA context, threads and sockets.
    context = multiprocessing.get_context("spawn")
    pool = ProcessPoolExecutor(num_workers, context, initializer=_start_worker, initargs=(maker,))
    others, broken = set(multiprocessing.active_children()), False
    try:
        submitted = (_submit(pool, step, slot) for step, slot in places)
        pending = deque(itertools.islice(submitted, _AHEAD * num_workers))
        while pending:
            example = pending.popleft().result()
            pending.extend(itertools.islice(submitted, 1))
            yield example
    except BrokenProcessPool as error:
        broken = True
        raise UserError("a data worker was killed; if memory ran out, lower --num_workers") from error
    finally:
        if broken:  # the pool would ask the others to end with a signal that they ignore
            for worker in set(multiprocessing.active_children()) - others:
                worker.kill()
        pool.shutdown(cancel_futures=True)


def _submit(pool: ProcessPoolExecutor, step: int, slot: int) -> Future[Example]:
    """A worker that this starts inherits the blocked signals: stopping is the trainer's to handle."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        return pool.submit(_make, step, slot)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(maker: ExampleMaker) -> None:
    global _maker
    _maker = maker
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _make(step: int, slot: int) -> Example:
    return _maker(step, slot)
