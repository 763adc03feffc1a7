"""`--step_timeout`: how long each part of a run may take, and what is left behind when one takes longer."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from alphafold_paddle.training.startup import Start
from ppfleetx_ext.time_limit import TimeLimit, time_limit

LONGER = 5  # times a step's limit, for what may rightly take longer than a step


class StepTimeout:
    """Without the flag, its methods do nothing."""

    def __init__(self, begun: Start, limit: TimeLimit | None) -> None:
        self.flags, self.world, self.progress = begun.job.flags, begun.trainer.mesh.world, begun.progress
        self.limit = limit

    def begin(self, what: str, factor: float = LONGER) -> None:
        """Start the clock anew. All ranks must call it together."""
        if self.limit:
            self.world.share_texts(None)  # so that waiting for a slower rank counts toward the part that it is in
            self.begin_alone(what, factor)

    def begin_alone(self, what: str, factor: float = LONGER) -> None:
        if not (self.limit and self.flags.step_timeout):
            return
        seconds, times = factor * self.flags.step_timeout, "" if factor == 1 else f"{factor:g} x "
        status = {self.flags.log_dir / "status.json": json.dumps({"status": "failed", "step": self.progress.step})}
        self.limit.set(
            seconds,
            f"alphafold-paddle: failed: {what} took more than {seconds:g} s ({times}--step_timeout).",
            {} if self.flags.only_test else status,
        )

    def end(self) -> None:
        """Stop the clock. All ranks must call it together."""
        self.begin("the end of the run", math.inf)


@contextmanager
def step_timeout(begun: Start) -> Iterator[StepTimeout]:
    with time_limit(begun.trainer.mesh) if begun.job.flags.step_timeout else nullcontext() as limit:
        yield StepTimeout(begun, limit)
