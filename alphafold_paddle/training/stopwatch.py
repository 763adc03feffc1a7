"""Where a step's time goes, by the host's clock."""

import time

PHASES = ("reader", "forward", "backward", "gradsync", "update")


class Stopwatch:
    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Charge `phase` with the time since the last lap."""
        before, self._last = self._last, time.perf_counter()
        self.seconds[phase] += self._last - before
