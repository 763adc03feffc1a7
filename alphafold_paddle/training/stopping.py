"""Stopping on request. A signal only sets a flag; the ranks agree on it at points where all of them can leave."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from alphafold_paddle.errors import Stopped
from alphafold_paddle.signals import STOP_SIGNALS
from ppfleetx_ext.transport import Group


class StopRequests:
    def __init__(self, world: Group, deadline: float | None) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        self.world, self.deadline = world, deadline
        self._reason: str | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """The launcher repeats its signal, so a second one changes nothing."""

        def note(number: int, frame: object) -> None:
            self._reason = signal.Signals(number).name

        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, note) for number in STOP_SIGNALS if in_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                # After a stop the repeats may still be coming. Paddle's own handler shows as None.
                signal.signal(number, signal.SIG_IGN if self._reason else handler or signal.SIG_DFL)

    def check(self) -> None:
        """Raise on every rank if any has been asked to stop. All ranks must call it together."""
        late = self.deadline is not None and time.monotonic() >= self.deadline
        for reason in self.world.all_gather_objects(self._reason or ("--max_minutes" if late else None)):
            if reason:
                raise Stopped(reason)
