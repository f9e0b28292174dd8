"""What the benchmarks share: running a workload in a process of its own, and writing a spread."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Runs = list[dict[str, Any]]
_QUIET = {"WANDB_MODE": "offline", "HF_HUB_DISABLE_TELEMETRY": "1"}


def measure(name: str, python: str, cache: str = "", /, **options: object) -> dict[str, Any]:
    """What `NAME_workload.py` prints. `cache` is the folder for our compiled code."""
    script = Path(__file__).with_name(f"{name}_workload.py")
    arguments = [f"--{key}={value}" for key, value in options.items() if value is not None]
    variables = os.environ | _QUIET | ({"AGILERL_CACHE": cache} if cache else {})
    done = subprocess.run(
        [python, script, *arguments], capture_output=True, text=True, env=variables
    )
    if done.returncode:
        raise ChildProcessError(
            f"it exited with {done.returncode} on {' '.join(arguments)}\n{done.stderr[-2000:]}"
        )
    result = json.loads(done.stdout)
    if "transitions" in result:
        result["microseconds"] = 1e6 * result["seconds"] / result["transitions"]
    print(json.dumps(options | result, default=str), file=sys.stderr, flush=True)
    return result


def write_result(file: Path, data: object) -> None:
    """Whole or not at all, since a file that is there is not measured again."""
    partial = file.with_suffix(".partial")
    partial.write_text(json.dumps(data) + "\n")
    partial.replace(file)


def ours(workload: str, warm: bool = True, **same: object) -> dict[str, dict[str, Any]]:
    """Our run with an empty compile cache, and then with what that left in it."""
    with tempfile.TemporaryDirectory() as cache:
        sides = ("ours, cold", "ours, warm")[: 1 + warm]
        return {side: measure(workload, sys.executable, cache, **same) for side in sides}


def by_side(turns: Iterable[dict[str, dict[str, Any]]]) -> dict[str, Runs]:
    sides: dict[str, Runs] = {}
    for turn in turns:
        for side, run in turn.items():
            sides.setdefault(side, []).append(run)
    return sides


def in_turns(workload: str, options: Namespace, **same: object) -> dict[str, Runs]:
    """For each seed, every AgileRL on every count of threads, and then ours."""
    turns = []
    for seed in options.seeds:
        for python, threads in itertools.product(options.peer, options.threads):
            result = measure(workload, python, threads=threads, seed=seed, **same)
            turns.append({f"AgileRL {result['version']}, {threads}": result})
        turns.append(ours(workload, options.warm, seed=seed, **same))
    return by_side(turns)


def speed_up(sides: dict[str, Runs], side: str) -> str:
    """Over the fastest peer. Each run is against the one next to it, since a machine drifts."""
    peers = [runs for name, runs in sides.items() if not name.startswith("ours")]
    fastest = min(peers, key=lambda runs: median(runs, "microseconds"))
    pairs = zip(fastest, sides[side], strict=True)
    return span((peer["microseconds"] / run["microseconds"] for peer, run in pairs), ".2f")


def median(runs: Runs, key: str) -> float:
    return statistics.median(run[key] for run in runs)


def span(values: Iterable[float], style: str = ",.0f") -> str:
    """The median, then the range."""
    if not (values := list(values)):
        return ""
    low, high = f"{min(values):{style}}", f"{max(values):{style}}"
    return f"{statistics.median(values):{style}}" + (f" ({low} to {high})" if low != high else "")


def column(runs: Runs, key: str, unit: float = 1) -> str:
    return span(run[key] / unit for run in runs if run[key] is not None)
