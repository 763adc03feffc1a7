"""The built-in TM-score and GDT beside Zhang's TMscore, on a noisy model of a random 400-residue chain."""

import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from alphafold_paddle.chemistry import atoms
from alphafold_paddle.formats.pdb_writer import write_pdb
from alphafold_paddle.formats.structure import Structure
from alphafold_paddle.metrics.comparison import compare_files
from alphafold_paddle.metrics.programs import Scorers
from alphafold_paddle.metrics.superposition import superposition_scores


def measure(n_res: int, reps: int) -> dict[str, object]:
    """Each time includes reading both files."""
    if (program := shutil.which("TMscore")) is None:
        raise SystemExit("score needs TMscore on PATH; Debian has it in tm-align")
    rng = np.random.default_rng(0)
    aatype, trace = rng.integers(20, size=n_res), np.zeros((n_res, 1, 3))
    for index in range(1, n_res):  # a walk that is drawn to its start, and so is about as dense as a protein
        direction = rng.normal(size=3) - 0.025 * trace[index - 1, 0]
        trace[index] = trace[index - 1] + 3.8 * direction / np.linalg.norm(direction)
    true = trace + rng.normal(size=(n_res, 37, 3)) * (np.arange(37) != atoms.CA)[:, None]
    drift = np.cumsum(0.3 * rng.normal(size=trace.shape), 0)

    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, name) for name in ("model.pdb", "native.pdb")]
        for file, positions in zip(files, (true + drift, true), strict=True):
            write_pdb(file, aatype, np.arange(n_res), positions, atoms.ATOM37_MASK[aatype])

        def ours() -> dict[str, float]:
            model, native = (Structure(file).chain("A").positions[:, atoms.CA] for file in files)
            return superposition_scores(model, native, n_res)

        def theirs() -> dict[str, float]:
            return Scorers(tm_score=Path(program)).score(*files)

        runs = {"ours_s": ours, "TMscore_s": theirs, "with_lddt_s": lambda: compare_files(files[0], files[1])}
        seconds = {name: _median_seconds(run, reps) for name, run in runs.items()}
        return {"workload": "score", "n_res": n_res, **seconds, "ours": ours(), "TMscore": theirs()}


def _median_seconds(run: Callable[[], object], reps: int) -> float:
    seconds = []
    for _ in range(reps):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return round(statistics.median(seconds), 3)
