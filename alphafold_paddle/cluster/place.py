"""What a command does first, in case it is one of several ranks."""

import logging
import os
import signal

from alphafold_paddle.cluster import mailbox, slurm
from alphafold_paddle.signals import end_with_parent
from alphafold_paddle.terminal import start_logging

logger = logging.getLogger(__name__)


def take_place(logging_level: str, distributed: bool, to_stderr: bool = False) -> None:
    """Among the ranks of a launcher or of Slurm, if there are any; and start the log."""
    mailbox.Mailbox.of_this_process().post(mailbox.STARTED)
    if "POD_NAME" in os.environ and "PADDLE_LOCAL_SIZE" in os.environ:
        end_with_parent(signal.SIGKILL)  # a launcher that is killed would leave its ranks running
    place = slurm.paddle_variables(os.environ, distributed)
    os.environ.update(place)
    # Slurm's tasks share one log, and all ranks would write the same lines.
    start_logging(logging_level if place.get("PADDLE_TRAINER_ID", "0") == "0" else "ERROR", to_stderr)
    if place:
        logger.info(f"Slurm started {place['PADDLE_TRAINERS_NUM']} ranks, which meet at {place['PADDLE_MASTER']}")
        slurm.require_address(place["PADDLE_MASTER"].rpartition(":")[0])
