"""MADDPG and IPPO on simple_spread_v4, here and in the original AgileRL, in turns.

    python benchmarks/teams.py --peer PATH/TO/python

`nox -s teams` builds the peer's environment first. Run nothing else meanwhile.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from types import ModuleType
from typing import Any

import teams_workload
from throughput import Runs, span

TARGETS = {"MADDPG": 4, "IPPO": 2}


def measure(workload: ModuleType, python: str, cache: str, **options: object) -> dict[str, Any]:
    arguments = [f"--{name}={value}" for name, value in options.items()]
    done = subprocess.run(
        [python, str(workload.__file__), *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "AGILERL_CACHE": cache, "WANDB_MODE": "offline"},
    )
    if done.returncode:
        raise ChildProcessError(done.stderr[-2000:])
    result = json.loads(done.stdout)
    print(json.dumps({**options, **result}, default=str), file=sys.stderr, flush=True)
    return result


def compare(algorithm: str, options: argparse.Namespace) -> dict[str, Runs]:
    sides: dict[str, Runs] = {}
    for seed in options.seeds:
        same = {"algorithm": algorithm, "generations": options.generations, "seed": seed}
        for python in options.peer:
            for threads in options.threads:
                result = measure(teams_workload, python, "", threads=threads, **same)
                sides.setdefault(f"AgileRL {result['version']}, {threads}", []).append(result)
        with tempfile.TemporaryDirectory() as cache:
            for side in ("ours, cold", "ours, warm")[: 1 + options.warm]:
                sides.setdefault(side, []).append(
                    measure(teams_workload, sys.executable, cache, **same)
                )
    return sides


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", action="append", required=True, help="a peer's interpreter")
    parser.add_argument("--algorithms", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="to try a peer on")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--generations", type=int, default=4)
    parser.add_argument("--warm", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    print(
        "| Algorithm | Side, threads | Transitions | Updates | µs per transition | Return "
        f"| Speed-up | Target |\n{'|---' * 8}|"
    )
    for algorithm in options.algorithms:
        sides = compare(algorithm, options)
        for run in (run for runs in sides.values() for run in runs):
            run["microseconds"] = 1e6 * run["seconds"] / run["transitions"]
        times = {k: statistics.median(r["microseconds"] for r in v) for k, v in sides.items()}
        fastest = min(time for side, time in times.items() if not side.startswith("ours"))
        for side, runs in sides.items():
            cells = [
                span([run[k] for run in runs]) for k in ("transitions", "updates", "microseconds")
            ]
            cells += [span([run["return"] for run in runs], ".1f"), f"{fastest / times[side]:.1f}"]
            print(
                f"| {algorithm} | {side} | {' | '.join(cells)} | {TARGETS[algorithm]} |", flush=True
            )


if __name__ == "__main__":
    main()
