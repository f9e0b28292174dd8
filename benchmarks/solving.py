"""Time and steps until a task is solved, with no tuning: evolution against its alternatives.

    python benchmarks/solving.py --peer PATH/TO/python

The contestants are `ours`, a population of 8 (`eight`), the same with no selection (`none`), one
Stable-Baselines3 run with the RL Zoo's settings (`zoo`), and Stable-Baselines3 with Optuna
(`optuna`). Each has both cores to itself. Its time runs from the start of its process, so imports
and compiling count.

Each result is appended to a file, and is not measured again. Delete the file after changing the
code or the machine. `nox -s solving` builds the peer's environment first. Run nothing beside it.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import learning
from measuring import column, median
from solving_settings import BUDGETS, WRONG_DEFAULTS

Result = dict[str, Any]
THRESHOLDS = learning.THRESHOLDS | WRONG_DEFAULTS
_LEAST_TRIALS = 16
"""Where the defaults are wrong, the search is not cut off before it has finished so many."""
SEEDS = {"ours": 5, "eight": 5, "none": 5, "zoo": 3, "optuna": 3}
OPTIONS: dict[str, Result] = {"ours": {}, "eight": {"population": 8}, "none": {"selection": "none"}}


def ours(algorithm: str, task: str, seed: int, **options: object) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        options |= {"target": THRESHOLDS[task], "seed": seed}
        command = [sys.executable, "-m", "agilerl", "train", algorithm, task, "--quiet"]
        command += [f"--{name}={value}" for name, value in options.items()]
        variables, started = os.environ | {"AGILERL_CACHE": scratch}, time.time()
        subprocess.check_output([*command, f"--out={scratch}/run"], env=variables)
        journal = Path(scratch, "run", "journal.jsonl")
        start, *_, last, result = map(json.loads, journal.read_bytes().splitlines())
        # Its last row was written after the final scoring, which no contestant is charged for.
        seconds = journal.stat().st_mtime - started - (result["seconds"] - last["seconds"])
    settings = start["settings"]
    search = {"values": settings["algorithm"], "ranges": settings["mutation"]["rl_hp_selection"]}
    found = {key: last[key] for key in ("steps", "evaluation_steps")} | {"seconds": seconds}
    found |= {key: result[key] for key in ("solved", "score")}
    return found | {"search": search | {"lanes": settings["environment"]["num_envs"]}}


def peer(key: Result, own: list[Result], options: argparse.Namespace) -> Result:
    limit, started = options.cutoff * median(own, "seconds"), time.time()
    contest = {name: key[name] for name in ("algorithm", "task", "seed")}
    contest |= {"target": THRESHOLDS[key["task"]], "deadline": started + limit}
    contest["least_trials"] = _LEAST_TRIALS * (key["task"] in WRONG_DEFAULTS)
    threads = options.zoo_threads if key["contestant"] == "zoo" else 1
    job = key | {"contest": contest, "ours": own[0]["search"], "threads": threads}
    script = Path(__file__).with_name("solving_peer.py")
    found = json.loads(subprocess.check_output([options.peer, script, json.dumps(job)]))
    counts = dict(zip(("steps", "evaluation_steps", "trials"), found.pop("counts"), strict=True))
    end = found.pop("solved_at")
    return found | counts | {"solved": bool(end), "seconds": (end or time.time()) - started}


def among(results: list[Result], **wanted: Any) -> list[Result]:
    return [result for result in results if wanted.items() <= result.items()]


def bounded(results: list[Result]) -> bool:
    """Whether their median is only a lower bound, since a run at or below it was cut off."""
    ranked = sorted(results, key=lambda result: result["seconds"])
    return not all(result["solved"] for result in ranked[: len(ranked) // 2 + 1])


def summarise(results: list[Result]) -> None:
    heads = ["Case", "Contestant", "Solved", "Seconds", "Training steps, k", "Evaluation's share"]
    heads += ["Score", "Time over ours", "Steps over ours"]
    print(f"| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    ratios: dict[str, list[tuple[float, float, bool]]] = {}
    for algorithm, task in BUDGETS:
        case = among(results, algorithm=algorithm, task=task)
        own = among(case, contestant="ours")
        for name in (name for name in SEEDS if own and among(case, contestant=name)):
            runs = among(case, contestant=name)
            shares = (r["evaluation_steps"] / (r["steps"] + r["evaluation_steps"]) for r in runs)
            cells = [f"{algorithm}, {task}" * (name == "ours"), name]
            cells += [
                f"{sum(run['solved'] for run in runs)} of {len(runs)}",
                column(runs, "seconds"),
            ]
            cells += [column(runs, "steps", 1000), f"{statistics.median(shares):.0%}"]
            slower, longer = (median(runs, key) / median(own, key) for key in ("seconds", "steps"))
            both = [f"{'>' * bounded(runs)}{x:.2f}" * (name != "ours") for x in (slower, longer)]
            print(f"| {' | '.join([*cells, column(runs, 'score'), *both])} |")
            ratios.setdefault(name, []).append((slower, longer, bounded(runs)))
    for name in (name for name in ratios if name != "ours"):
        times, steps, bounds = zip(*ratios[name], strict=True)
        means = [f"{'>' * any(bounds)}{statistics.geometric_mean(x):.2f}" for x in (times, steps)]
        print(
            f"\n{name}, over {len(times)} cases: {means[0]} times our time, {means[1]} our steps."
        )


def plot(results: list[Result], path: Path) -> None:
    """A dot for each run. One that was cut off is an arrow."""
    from matplotlib.figure import Figure

    figure = Figure((10, 5), layout="constrained")
    both, cases = figure.subplots(1, 2, sharey=True), list(BUDGETS)
    for axes, key, label in zip(
        both, ("seconds", "steps"), ("Seconds", "Training steps"), strict=True
    ):
        for place, name in enumerate(SEEDS):
            for solved, marker in ((True, "o"), (False, ">")):
                if runs := among(results, contestant=name, solved=solved):
                    rows = [cases.index((run["algorithm"], run["task"])) for run in runs]
                    x, y = [run[key] for run in runs], [row + 0.15 * (place - 2) for row in rows]
                    entry = name if solved else f"{name}, cut off"
                    axes.scatter(x, y, 22, f"C{place}", marker=marker, alpha=0.7, label=entry)
        axes.set(xscale="log", xlabel=f"{label} until solved", ylim=(len(cases) - 0.5, -0.5))
        axes.set_yticks(range(len(cases)), map(", ".join, cases))
        axes.set_yticks([row + 0.5 for row in range(len(cases))], minor=True)
        axes.grid(axis="y", which="minor")
    figure.legend(*both[0].get_legend_handles_labels(), loc="outside upper center", ncols=6)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", help="an interpreter with Stable-Baselines3 and Optuna")
    parser.add_argument("--contestant", action="append", choices=SEEDS, help="all, unless given")
    parser.add_argument("--algorithm", action="append", choices=["DQN", "PPO", "TD3"])
    parser.add_argument("--task", action="append", choices=THRESHOLDS)
    parser.add_argument("--seeds", type=int, nargs="*", help="0 to 4, and for a peer 0 to 2")
    parser.add_argument("--cutoff", type=float, default=12, help="a peer's, in our median times")
    parser.add_argument("--zoo-threads", type=int, default=1)
    parser.add_argument("--results", type=Path, default=Path(".nox/solving.jsonl"))
    parser.add_argument("--plot", type=Path, help="a picture to write; it needs matplotlib")
    options = parser.parse_args()
    names = [name for name in SEEDS if name in (options.contestant or SEEDS)]
    if {"zoo", "optuna"} & set(names) and not options.peer:
        parser.error("zoo and optuna need --peer")
    options.results.parent.mkdir(parents=True, exist_ok=True)
    options.results.touch()
    results = list(map(json.loads, options.results.read_bytes().splitlines()))
    seeds = {name: range(SEEDS[name]) if options.seeds is None else options.seeds for name in names}
    keys: list[Result] = [
        {"contestant": name, "algorithm": algorithm, "task": task, "seed": seed}
        for name in names
        for seed in seeds[name]
        for algorithm, task in BUDGETS
        if algorithm in (options.algorithm or [algorithm]) and task in (options.task or [task])
        if name in ("ours", "optuna") or task not in WRONG_DEFAULTS
    ]
    for key in (key for key in keys if not among(results, **key)):
        name, algorithm, task, seed = key.values()
        if name in OPTIONS:
            found = ours(algorithm, task, seed, **OPTIONS[name])
        elif own := among(results, contestant="ours", algorithm=algorithm, task=task):
            found = peer(key, own, options)
        else:
            parser.error(f"A peer is cut off by our time, so run ours on {task} first.")
        results.append(key | found)
        with options.results.open("a", encoding="utf-8") as file:
            print(json.dumps(results[-1]), file=file)
        print(*key.values(), found["solved"], f"{found['seconds']:.0f} s", file=sys.stderr)
    summarise(results)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
