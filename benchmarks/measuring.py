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


def in_turns(workload: str, options: Namespace, **same: object) -> dict[str, Runs]:
    """For each seed, every AgileRL on every count of threads, and then ours."""
    sides: dict[str, Runs] = {}
    for seed in options.seeds:
        for python, threads in itertools.product(options.peer, options.threads):
            result = measure(workload, python, threads=threads, seed=seed, **same)
            sides.setdefault(f"AgileRL {result['version']}, {threads}", []).append(result)
        with tempfile.TemporaryDirectory() as cache:
            for side in ("ours, cold", "ours, warm")[: 1 + options.warm]:
                result = measure(workload, sys.executable, cache, seed=seed, **same)
                sides.setdefault(side, []).append(result)
    return sides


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
