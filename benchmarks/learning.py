"""Do the defaults solve the classic tasks, and does each champion hold its score?

Runs `agilerl train DQN TASK --target X --seed N` and then `agilerl eval`, as a user would. Exits
with 1 if a run is unsolved, or if its champion falls three standard errors short of its claim.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

THRESHOLDS = {"LunarLander-v3": 200, "MountainCar-v0": -110, "Acrobot-v1": -100, "CartPole-v1": 475}


def agilerl(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "agilerl", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command))


def trial(task: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        target = THRESHOLDS[task]
        run = agilerl(
            "train", "DQN", task, "--target", target, "--seed", seed, "--out", out, "--quiet"
        )
        fresh = agilerl("eval", out, "--episodes", 100, "--seed", 1)
        rows = map(json.loads, Path(out, "journal.jsonl").read_text(encoding="utf-8").splitlines())
        changes = [m["mutation"] for row in rows for m in row.get("members", []) if m["mutation"]]
    kinds = [change["kind"] for change in changes if not change.get("skipped")]
    error = math.hypot(run["score_std"], fresh["std"]) / 10
    run |= {
        "task": task,
        "fresh": fresh["mean"],
        "holds": fresh["mean"] >= run["score"] - 3 * error,
    }
    run |= {kind: kinds.count(kind) for kind in ("rl_hp_mut", "arch_mut")}
    print(json.dumps(run), file=sys.stderr, flush=True)
    return run


def span(runs: list[dict[str, Any]], key: str, unit: float = 1) -> str:
    values = [run[key] / unit for run in runs]
    return f"{statistics.median(values):,.0f} ({min(values):,.0f} to {max(values):,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--task", action="append", choices=THRESHOLDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--parallel", type=int, default=1, help="above 1, times mean little")
    options = parser.parse_args()
    tasks = options.task or list(THRESHOLDS)
    with ThreadPoolExecutor(options.parallel) as pool:
        jobs = [pool.submit(trial, task, seed) for task in tasks for seed in options.seeds]
    results = [job.result() for job in jobs]

    print("| Task | Solved | Training steps, k | Evaluation steps, k | Seconds | Score | Again |")
    print("|---|---|---|---|---|---|---|")
    for task in tasks:
        runs = [run for run in results if run["task"] == task]
        cells = [f"{task} ({THRESHOLDS[task]})", f"{sum(r['solved'] for r in runs)} of {len(runs)}"]
        cells += [span(runs, key, 1000) for key in ("steps", "evaluation_steps")]
        cells += [span(runs, key) for key in ("seconds", "score", "fresh")]
        print(f"| {' | '.join(cells)} |")
    sys.exit(not all(run["solved"] and run["holds"] for run in results))


if __name__ == "__main__":
    main()
