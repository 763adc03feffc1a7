"""Starting ranks on this machine alone."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path


@functools.cache
def private_network() -> list[str]:
    """Paddle's store listens on every interface, so ranks get a network of their own where that is allowed."""
    for options in ("-n", "-rn"):
        prefix = ["unshare", options, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        if shutil.which("unshare") and subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def launcher(ranks: int, log_dir: Path, *more: object) -> list[str]:
    words = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1", "--nproc_per_node", ranks]
    return [*map(str, [*words, "--log_dir", log_dir, *more])]


def launched(ranks: int, log_dir: Path, module: str, *arguments: object) -> list[str]:
    """The command that runs a module, alone or as several ranks."""
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return command if ranks == 1 else [*private_network(), *launcher(ranks, log_dir), *command]
