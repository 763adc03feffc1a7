"""`--profile`: a trace of a few steps from each rank, for Perfetto or chrome://tracing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from paddle import profiler

from alphafold_paddle.config.flags import Flags
from alphafold_paddle.errors import writing
from alphafold_paddle.ops.upload import on_gpu

logger = logging.getLogger(__name__)

_WARM_UP = 2  # steps, which compile kernels and start workers


class Tracer:
    def __init__(self, flags: Flags, steps: range, rank: int) -> None:
        self.path = flags.log_dir / "trace" / f"rank{rank}.json"
        self.steps = steps[: _WARM_UP + flags.profile][-flags.profile :] if flags.profile else range(0)
        self._profiler: profiler.Profiler | None = None

    @contextmanager
    def around(self, step: int) -> Iterator[None]:
        if step not in self.steps:
            yield
            return
        if self._profiler is None:
            targets = [profiler.ProfilerTarget.CPU, *[profiler.ProfilerTarget.GPU] * on_gpu()]
            self._profiler = profiler.Profiler(targets=targets, on_trace_ready=lambda _: None)
            self._profiler.start()
        with profiler.RecordEvent(f"step {step}"):
            yield
        if step == self.steps[-1]:
            self.close()

    def close(self) -> None:
        if (running := self._profiler) is None:
            return
        self._profiler = None
        running.stop()
        with writing(self.path, "the trace"):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.touch()  # Paddle would only log that it cannot
            running.export(str(self.path), "json")
        logger.info(f"Wrote a trace from step {self.steps[0]} on to {self.path}")
