"""Whether a run's memory grows: with recompute, a worker, saves and evaluations."""

import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from utils.stress.demo_run import DemoRun

_PARTS, _TOLERANCE = 10, 0.02


def measure(folder: Path, steps: int) -> dict[str, Any]:
    """The median of each tenth of the run. The first, in which the heap finds its size, is not judged."""
    run, parts = DemoRun(folder), [list[float]() for _ in range(_PARTS)]
    every = ("--eval_step", steps // _PARTS, "--save_step", steps // _PARTS)
    process = run.start("--train_step", steps, *every, "--set", "model.global_config.use_remat=true")
    try:
        while process.poll() is None:
            with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
                if 0 < (done := run.steps_done()) < steps:
                    parts[done * _PARTS // steps].append(_resident_mib(process.pid))
            time.sleep(0.25)
    finally:
        process.kill()
    if process.wait() != 0:
        raise run.failure()
    mib = [round(median(part), 1) for part in parts]
    return {"steps": steps, "resident_mib": mib, "passed": mib[-1] <= mib[1] * (1 + _TOLERANCE)}


def _resident_mib(pid: int) -> float:
    """With its children."""
    own = Path(f"/proc/{pid}/status").read_text().partition("VmRSS:")[2].split() or ["0"]
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return int(own[0]) / 1024 + sum(_resident_mib(int(child)) for child in children)
