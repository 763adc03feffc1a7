"""What the commands' parsers share: both spellings of a flag, short errors, and checked values."""

import argparse
import datetime
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from alphafold_paddle.errors import UserError, did_you_mean


class Parser(argparse.ArgumentParser):
    """Flags are declared with underscores, as HelixFold's are. Hyphens work too."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._subparsers is not None:
            return super().parse_known_args(args, namespace)
        end = args.index("--") if "--" in args else len(args)  # what follows is another program's
        respelt = [re.sub(r"(?<=^--)[\w-]+", lambda name: name[0].replace("-", "_"), word) for word in args[:end]]
        for word in respelt:
            flag = word.partition("=")[0]
            if re.fullmatch(r"--\w+", flag) and flag not in self._option_string_actions:
                self.error(f"unknown flag {flag}{did_you_mean(flag, self._option_string_actions)}")
        return super().parse_known_args([*respelt, *args[end:]], namespace)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`")


def add_flag(group: Any, flag: str, text: str, kind: Any = str, metavar: str | None = None, **options: Any) -> None:
    """A flag whose default the parser has been given already. The help shows it, if there is one."""
    shown = "" if group.get_default(flag[2:]) in (None, [], ()) else " (default: %(default)s)"
    group.add_argument(flag, type=kind, metavar=metavar, help=text.replace("%", "%%") + shown, **options)


def at_least(least: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not re.fullmatch(r"\s*[-+]?\d+\s*", text) or int(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at least {least}")
        return int(text)

    return whole_number


def positive_number(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not above 0")
    return float(text)


def size(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")
    return float(text)


def date(text: str) -> str:
    try:
        return datetime.date.fromisoformat(text).isoformat()
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a date such as 2018-04-30") from None


def path(text: str) -> Path:
    return Path(text).expanduser()


def optional_path(text: str) -> Path | None:
    """HelixFold's scripts pass an empty text for none."""
    return path(text) if text else None


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|gpu(:\d+)?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not auto, cpu, gpu or gpu:N")
    return text
