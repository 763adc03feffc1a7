"""Stopping on request. A request only sets a flag; the ranks agree on it at points where all of them can leave."""

import time

from alphafold_paddle.cluster import mailbox
from alphafold_paddle.errors import Stopped
from alphafold_paddle.signals import StopSignals
from ppfleetx_ext.transport import Group


class StopRequests(StopSignals):
    def __init__(self, world: Group, deadline: float | None) -> None:
        """`deadline` is on the clock of `time.monotonic`."""
        super().__init__()
        self.world, self.deadline = world, deadline

    def check(self) -> None:
        """Raise on every rank if any has been asked to stop. All ranks must call it together."""
        for reason in self.world.share_texts(self._own_reason()).values():
            raise Stopped(reason)

    def _own_reason(self) -> str | None:
        if mailbox.STOP in mailbox.Mailbox.of_this_process():
            return "the supervisor"
        late = self.deadline is not None and time.monotonic() >= self.deadline
        return self.received or ("--max_minutes" if late else None)
