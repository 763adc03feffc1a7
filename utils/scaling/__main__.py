"""Measure the layouts on this machine's CPU, with real ranks. Each mode prints lines of JSON.

planner   a step's activation memory and exchanged bytes at three sizes, beside the planner's
memory    activation memory on a rank under DAP-2 and DAP-4, as shares of one rank's
speed     DP-2, DAP-2 and BP-2 with a core for each rank, over one core
table     the planner's best layouts from 1 to 2,048 H100s, in Markdown; it measures nothing

`memory` and `speed` take 8 Evoformer blocks at 128 x 256, with recompute: alone, and in a whole step.
"""

import argparse
import json
import subprocess
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from utils.ranks import launched
from utils.scaling.trial import Trial

_SIZES = (Trial(64, 32, 128, 2, 4), Trial(128, 64, 512, 4, 4, recycles=1), Trial(192, 124, 1024, 4, 2))
_LAYOUTS: dict[str, dict[str, Any]] = {
    "serial": {},
    "dap2": {"ranks": 2, "dap": 2},
    "dap4": {"ranks": 4, "dap": 4},
    "bp2": {"ranks": 2, "bp": 2},
    "dp2": {"ranks": 2},
    "stage2": {"ranks": 2, "stage": 2},
}
_GLOBAL_BATCH = 128


def _run(trial: Trial) -> dict[str, dict[str, float]]:
    """For each workload, the largest figures among the ranks."""
    with tempfile.TemporaryDirectory() as folder:
        words = json.dumps(asdict(trial)), (out := Path(folder, "result.json"))
        result = subprocess.run(launched(trial.ranks, Path(folder), "utils.scaling.rank", *words), capture_output=True)
        if result.returncode:
            raise SystemExit((result.stdout + result.stderr).decode()[-3000:])
        return json.loads(out.read_text())


def _show(**line: object) -> None:
    print(json.dumps(line), flush=True)


def planner(args: argparse.Namespace) -> None:
    for size in _SIZES:
        for name in args.layouts or ("serial", "dap2", "bp2"):
            found = _run(replace(size, **_LAYOUTS[name], **args.how, workloads=("step",)))["step"]
            error = round(found["planned_memory"] / found["memory"] - 1, 3)
            memory = {f"{key}_mib": round(found[key] / 2**20) for key in ("memory", "planned_memory")}
            volumes = {key: found[key] for key in ("bytes", "planned_bytes")}
            _show(n_res=size.n_res, layout=name, **memory, error=error, **volumes)


def compare(args: argparse.Namespace) -> None:
    is_timed = args.mode == "speed"
    trial, key = Trial(256, 124, 1024, 4, 8, **args.how, timed=is_timed), "seconds" if is_timed else "memory"
    serial = _run(trial)
    _show(layout="serial", **{workload: found[key] for workload, found in serial.items()})
    for name in args.layouts or (("dp2", "dap2", "bp2") if is_timed else ("dap2", "dap4")):
        shares = {work: x[key] / serial[work][key] for work, x in _run(replace(trial, **_LAYOUTS[name])).items()}
        what = "share_of_memory" if not is_timed else "efficiency" if name == "dp2" else "speed_up"
        _show(layout=name, figure=what, **{work: round(1 / x if is_timed else x, 3) for work, x in shares.items()})


def _best_layouts(cards: int, *more: str) -> dict[int, dict[str, Any]]:
    """For each degree of BP."""
    flags = ["--precision", "bf16", "--amp_level", "O2", "--train_config", "gpu_configs/initial.json", "--json", *more]
    command = launched(1, Path(), "alphafold_paddle", "plan", "--cards", cards, "--global_batch", _GLOBAL_BATCH)
    layouts = json.loads(subprocess.check_output([*command, *flags]))["layouts"]
    return {layout["bp_degree"]: layout for layout in reversed(layouts) if layout["stage_degree"] == 1}


def table(args: argparse.Namespace) -> None:
    print("| H100s | Layout | Examples a replica | Recompute | Memory a rank | A step | Without graphs | With BP |")
    print("|---" * 8 + "|")
    for cards in (1, 8, 64, 128, 256, 512, 1024, 2048):
        by_bp, eager = _best_layouts(cards, "--graphs"), _best_layouts(cards)[1]
        best = by_bp[1]
        cells = [f"{cards:,}", f"dp{best['dp_degree']} x dap{best['dap_degree']}", best["batch_size"]]
        cells.append({0: "none", 1: "every block"}.get(best["recompute_every"], "every second"))
        cells.append(f"{best['peak_memory_bytes'] / 2**30:.0f} GiB")
        cells += [f"{x['estimated_step_seconds']:,.2f} s" if x else "" for x in (best, eager, by_bp.get(2))]
        print(f"| {' | '.join(map(str, cells))} |")


def main() -> None:
    modes = {"planner": planner, "memory": compare, "speed": compare, "table": table}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=modes)
    parser.add_argument("--layouts", nargs="+", choices=_LAYOUTS, help="in place of the mode's own")
    parser.add_argument("--bf16", action="store_true", help="at O2")
    parser.add_argument("--kernels", choices=("fused", "plain"), default="fused")
    parser.add_argument("--recompute", type=int, default=1, metavar="K", help="every K-th block; 0 for none")
    args = parser.parse_args()
    args.how = {name: getattr(args, name) for name in ("bf16", "kernels", "recompute")}
    modes[args.mode](args)


if __name__ == "__main__":
    main()
