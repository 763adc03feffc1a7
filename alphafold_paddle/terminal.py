"""The console that log lines and the progress bar share."""

import logging

from rich.console import Console

console = Console()


class _Handler(logging.Handler):
    """Prints above the progress bar. Names from users' files stay plain text, and lines are never wrapped."""

    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        console.out(self.format(record), style=style, highlight=False)


def start_logging(level: str) -> None:
    """Send the package's log to standard output, in HelixFold's format."""
    handler = _Handler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("alphafold_paddle")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(max(logging.getLevelName(level), 1))  # NOTSET would defer to the root logger
