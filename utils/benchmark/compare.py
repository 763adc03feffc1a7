"""Our times beside the peers', taken in turns in one sitting. Each contender is a process of its own."""

import argparse
import json
import os
import statistics
import subprocess
import sys
from typing import Any

# The peers' scripts ask for these: without them, page faults take half of their time.
_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "17179869184"}
_TORCH = ["peer_block.py", "--peer", "torch"]
# For each of our runs, its peers. JAX's block and step have no bf16.
_PEERS = {
    ("block",): [_TORCH, [*_TORCH, "--compile"], ["peer_block.py", "--peer", "jax"]],
    ("block", "--bf16"): [[*_TORCH, "--bf16"], [*_TORCH, "--bf16", "--compile"]],
    ("step",): [["peer_step.py"]],
    ("step", "--bf16"): [["peer_step.py"]],
}


def compare(args: argparse.Namespace) -> None:
    shared = ["--threads", str(args.threads), "--warmup", str(args.warmup), "--reps", str(args.reps)]
    contests = {ours: peers for ours, peers in _PEERS.items() if args.only in (None, ours[0])}
    results: dict[tuple[str, ...], list[dict[str, Any]]] = {}

    def run(name: tuple[str, ...], command: list[str], environment: dict[str, str]) -> None:
        done = subprocess.run([*command, *shared], env=os.environ | environment, capture_output=True, text=True)
        if done.returncode != 0:
            raise SystemExit(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
        print(line := done.stdout.splitlines()[-1], flush=True)
        results.setdefault(name, []).append(json.loads(line))

    for round_number in range(args.rounds):
        for ours, peers in contests.items():
            for script, *flags in peers:
                if len(results.get((script, *flags), ())) <= round_number:
                    run((script, *flags), [args.peer_python, "-B", str(args.peers / script), *flags], _MALLOC)
                run(ours, [sys.executable, "-m", "utils.benchmark", *ours], {})

    def median(name: tuple[str, ...], key: str) -> float:
        return float(statistics.median(result[key] for result in results[name]))

    print(f"{'':<14}{'ours s':>8}{'peer s':>8}{'speed':>7}{'ours MiB':>10}{'peer MiB':>10}{'memory':>8}")
    for ours, peers in contests.items():
        seconds, memory = median(ours, "median_s"), median(ours, "peak_rss_mib")
        fastest, leanest = (min(median(tuple(peer), key) for peer in peers) for key in ("median_s", "peak_rss_mib"))
        print(
            f"{' '.join(ours):<14}{seconds:>8.2f}{fastest:>8.2f}{fastest / seconds:>6.2f}x"
            f"{memory:>10.0f}{leanest:>10.0f}{memory / leanest:>8.2f}"
        )
