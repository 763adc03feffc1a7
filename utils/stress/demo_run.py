"""The demo as a process of its own, seen from outside."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class DemoRun:
    folder: Path

    @property
    def models(self) -> Path:
        return self.folder / "models"

    def start(self, *flags: object) -> subprocess.Popen[bytes]:
        """In a process group of its own, with its workers."""
        self.folder.mkdir(exist_ok=True)
        command = [sys.executable, "-m", "alphafold_paddle", "demo", "--out", self.folder, *flags]
        with (self.folder / "output.txt").open("ab") as output:
            return subprocess.Popen([*map(str, command)], stdout=output, stderr=output, start_new_session=True)

    def finish(self, *flags: object) -> None:
        if self.start(*flags).wait() != 0:
            raise self.failure()

    def failure(self) -> SystemExit:
        return SystemExit(f"the run ended by itself:\n{self.output()[-2000:]}")

    def output(self) -> str:
        return (self.folder / "output.txt").read_text()

    def lines(self) -> list[str]:
        """The whole lines of `metrics.jsonl`."""
        path = self.folder / "log/metrics.jsonl"
        return path.read_text().split("\n")[:-1] if path.exists() else []

    def steps_done(self) -> int:
        return sum('"split": "train"' in line for line in self.lines())
