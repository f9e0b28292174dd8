"""Do the defaults solve the classic tasks, and does each champion hold its score?

Runs `agilerl train ALGORITHM TASK --target X --seed N` and then `agilerl eval`, as a user would.
Exits with 1 if a run is unsolved, or its champion falls three standard errors short of its claim.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from measuring import column

THRESHOLDS = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "MountainCar-v0": -110,
    "LunarLander-v3": 200,
    "Pendulum-v1": -200,
    "LunarLanderContinuous-v3": 200,
}
# Budgets in steps. None is the algorithm's default.
CASES: dict[str, dict[str, int | None]] = {
    "DQN": dict.fromkeys(["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "LunarLander-v3"]),
    "PPO": {
        "CartPole-v1": 600_000,
        "Acrobot-v1": None,
        "LunarLander-v3": None,
        "Pendulum-v1": None,
    },
    "Rainbow": {"CartPole-v1": 200_000, "LunarLander-v3": None},
    "DDPG": {"Pendulum-v1": 100_000},
    "TD3": {"Pendulum-v1": 100_000, "LunarLanderContinuous-v3": None},
    "SAC": {"Pendulum-v1": 100_000, "LunarLanderContinuous-v3": None},
}


def agilerl(*arguments: object) -> dict[str, Any]:
    command = [sys.executable, "-m", "agilerl", *map(str, arguments), "--json"]
    return json.loads(subprocess.check_output(command))


def trial(algorithm: str, task: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        options = ["--target", THRESHOLDS[task], "--seed", seed, "--out", out, "--quiet"]
        options += ["--steps", steps] if (steps := CASES[algorithm][task]) else []
        run = agilerl("train", algorithm, task, *options)
        fresh = agilerl("eval", out, "--episodes", 100, "--seed", 1)
        rows = map(json.loads, Path(out, "journal.jsonl").read_text(encoding="utf-8").splitlines())
        changes = [m["mutation"] for row in rows for m in row.get("members", []) if m["mutation"]]
    kinds = [change["kind"] for change in changes if not change.get("skipped")]
    error = math.hypot(run["score_std"], fresh["std"]) / 10
    run |= {
        "algorithm": algorithm,
        "task": task,
        "fresh": fresh["mean"],
        "holds": fresh["mean"] >= run["score"] - 3 * error,
    }
    run |= {kind: kinds.count(kind) for kind in ("rl_hp_mut", "arch_mut")}
    print(json.dumps(run), file=sys.stderr, flush=True)
    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", action="append", choices=CASES)
    parser.add_argument("--task", action="append", choices=THRESHOLDS)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_argument("--parallel", type=int, default=1, help="above 1, times mean little")
    options = parser.parse_args()
    cases = [(name, task) for name in options.algorithm or CASES for task in CASES[name]]
    cases = [case for case in cases if case[1] in (options.task or THRESHOLDS)]
    with ThreadPoolExecutor(options.parallel) as pool:
        jobs = [pool.submit(trial, *case, seed) for case in cases for seed in options.seeds]
    results = [job.result() for job in jobs]

    heads = ["Algorithm", "Task", "Solved", "Training steps, k", "Evaluation steps, k", "Seconds"]
    print(f"| {' | '.join(heads)} | Score | Again |\n{'|---' * 8}|")
    for name, task in cases:
        runs = [run for run in results if (run["algorithm"], run["task"]) == (name, task)]
        solved = sum(run["solved"] for run in runs)
        cells = [name, f"{task} ({THRESHOLDS[task]})", f"{solved} of {len(runs)}"]
        cells += [column(runs, key, 1000) for key in ("steps", "evaluation_steps")]
        cells += [column(runs, key) for key in ("seconds", "score", "fresh")]
        print(f"| {' | '.join(cells)} |")
    sys.exit(not all(run["solved"] and run["holds"] for run in results))


if __name__ == "__main__":
    main()
