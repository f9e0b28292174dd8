"""Two jobs as engineers bring them: a robot arm judged by success, and driving against the clock.

    python benchmarks/own_problem.py

Each run is one `agilerl train` with a cold compile, timed from outside. It leaves a file in
`--results`, and is not run again while that is there.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measuring import write_result

from agilerl.training.fitness import Trajectory

_JOBS = {
    "arm": "SAC FetchReach-v4 --steps 50000 --fitness is_success --target 0.9",
    "driving": "DQN highway-fast-v0 --seconds 600 --fitness own_problem:uncrashed",
}


def uncrashed(episode: Trajectory) -> float:
    return float(not episode.info["crashed"])


def _command(scratch: str, *words: str) -> dict[str, object]:
    variables = os.environ | {"AGILERL_CACHE": scratch}
    command = [sys.executable, "-m", "agilerl", *words, "--json"]
    return json.loads(subprocess.check_output(command, env=variables, cwd=Path(__file__).parent))


def measure_job(job: str, seed: int) -> dict[str, object]:
    with tempfile.TemporaryDirectory() as scratch:
        out, started = f"{scratch}/run", time.perf_counter()
        run = _command(scratch, "train", *_JOBS[job].split(), f"--seed={seed}", f"--out={out}")
        seconds = round(time.perf_counter() - started, 1)
        again = _command(scratch, "eval", out, "--episodes=100", "--seed=1")
    kept = {key: run[key] for key in ("steps", "score", "score_episodes", "parts", "verdict")}
    return kept | {"seconds": seconds, "again": again["mean"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--job", action="append", choices=_JOBS, help="default: all")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results/own")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    print(
        "| Job | Seed | Steps | Seconds | Score | On 100 further episodes |",
        "|---" * 6 + "|",
        sep="\n",
    )
    for job in options.job or _JOBS:
        for seed in options.seeds:
            if not (file := options.results / f"{job}_{seed}.json").exists():
                write_result(file, measure_job(job, seed))
            run = json.loads(file.read_text())
            cells = (
                f"{run['steps']:,} | {run['seconds']:.0f} | {run['score']:.2f} | {run['again']:.2f}"
            )
            print(f"| {job} | {seed} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
