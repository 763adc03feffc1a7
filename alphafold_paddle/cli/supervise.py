"""Run a training command, and restart it from its newest checkpoint when it fails."""

import argparse

from alphafold_paddle.cli.parsing import at_least
from alphafold_paddle.cluster.supervisor import Supervisor
from alphafold_paddle.terminal import start_logging


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add(flag: str, default: int, metavar: str, text: str) -> None:
        parser.add_argument(
            flag, type=at_least(0), default=default, metavar=metavar, help=f"{text} (default: {default})"
        )

    add("--max_restarts", 3, "N", "then give up")
    add("--pause", 10, "SECONDS", "before a restart")
    add("--join_timeout", 900, "SECONDS", "how long a restart waits for the other nodes")
    parser.add_argument("words", nargs="+", metavar="COMMAND", help="after `--`: train.py, the launcher or srun")


def run(args: argparse.Namespace) -> None:
    start_logging("INFO")
    Supervisor(args.words, args.max_restarts, args.pause, args.join_timeout).run()
