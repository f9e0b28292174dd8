"""Returns on real tasks with no tuning, against published ones and Stable-Baselines3's time.

    python benchmarks/real.py --peer PATH/TO/python

Each run is `agilerl train ALGORITHM TASK --steps N --population 1 --seed S` with a cold compile,
timed from the start of its process to the end of its final score. It leaves a file in `--results`,
and is not run again while that is there. So an interrupted benchmark goes on where it was.

`nox -s real` builds both environments first. Run nothing beside it.
"""

import argparse
import itertools
import json
import os
import queue
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypedDict

from measuring import measure, write_result
from real_cases import GROUPS, Case
from real_plot import Curve, plot

from agilerl.runs.folder import RunFolder
from agilerl.training.api import evaluate, load

_LAST_EPISODES = 20


class Result(TypedDict):
    score: float
    """The champion's, on 100 fresh episodes."""
    last_score: float
    """That of the policy at the last step, which is what is published."""
    training_return: float | None
    """Of the last generation's episodes, with their exploration."""
    seconds: float
    cores: int
    evaluation_steps: int
    curve: Curve


class Run(NamedTuple):
    group: str
    case: Case
    seed: int

    def file(self, folder: Path) -> Path:
        task = re.sub(r"\W+", "-", self.case.task)
        return folder / f"{self.group}_{self.case.algorithm}_{task}_{self.seed}.json"


def train(run: Run, population: str, cores: Sequence[int]) -> Result:
    case = run.case
    with tempfile.TemporaryDirectory() as scratch:
        options: dict[str, object] = {"steps": case.steps, "seed": run.seed, "out": "run"}
        options |= {} if population == "default" else {"population": population}
        command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-m", "agilerl"]
        command += ["train", case.algorithm, case.task, "--quiet"]
        command += [f"--{name}={value}" for name, value in options.items()]
        command += [f"--set={key}={json.dumps(value)}" for key, value in case.settings.items()]
        variables, started = os.environ | {"AGILERL_CACHE": scratch}, time.perf_counter()
        subprocess.run(command, env=variables, cwd=scratch, check=True, stdout=subprocess.DEVNULL)
        seconds, folder = time.perf_counter() - started, RunFolder(Path(scratch, "run"))
        _, *rows, result = map(json.loads, folder.journal.path.read_bytes().splitlines())
        is_last = rows[-1]["champion"]["generation"] == len(rows)
        last_score = result["score"] if is_last else _last_score(folder, case.task)
    best = [max(row["members"], key=lambda member: member["fitness"]) for row in rows]
    return Result(
        score=result["score"],
        last_score=last_score,
        training_return=best[-1]["metrics"].get("training_return"),
        seconds=round(seconds, 1),
        cores=len(cores),
        evaluation_steps=result["evaluation_steps"],
        curve=Curve(
            steps=[row["steps"] for row in rows],
            seconds=[row["seconds"] for row in rows],
            returns=[round(member["fitness"], 3) for member in best],
        ),
    )


def _last_score(folder: RunFolder, task: str) -> float:
    checkpoint = folder.read_checkpoint()
    assert checkpoint
    agent = load(folder.path)
    agent.load_state_dict(max(checkpoint["members"], key=lambda member: member["fitness"][-1]))
    return evaluate(agent, task, episodes=_LAST_EPISODES, seed=1).mean


def train_all(runs: Sequence[Run], options: argparse.Namespace) -> None:
    cores, free = sorted(os.sched_getaffinity(0)), queue.SimpleQueue[list[int]]()
    for job in range(options.jobs):
        free.put(cores[job :: options.jobs])

    def one(run: Run) -> None:
        if not (file := run.file(options.results)).exists():
            own = free.get()
            try:
                result = train(run, options.population, own)
            finally:
                free.put(own)
            write_result(file, result)
            print(f"{file.stem}: {result['score']:.5g} in {result['seconds']:.0f} s", flush=True)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(one, runs))


def _peer_file(group: str, folder: Path) -> Path:
    return folder / f"{group}_stable-baselines3.json"


def time_peer(group: str, options: argparse.Namespace) -> None:
    """Its microseconds for a step of each task. The first task decides its number of threads."""
    if GROUPS[group].time_share and not (file := _peer_file(group, options.results)).exists():
        times, candidates = {}, [1, 2]
        for case in GROUPS[group].cases:
            which = {"algorithm": case.algorithm, "task": case.task}
            trials = {n: measure("real", options.peer, threads=n, **which) for n in candidates}
            candidates = [min(trials, key=lambda n: trials[n]["microseconds"])]
            times[case.task] = round(trials[candidates[0]]["microseconds"])
        write_result(file, times)


def results_of(group: str, options: argparse.Namespace) -> Iterator[tuple[Case, list[Result]]]:
    for case in GROUPS[group].cases:
        files = (Run(group, case, seed).file(options.results) for seed in _seeds(group, options))
        if results := [json.loads(file.read_text()) for file in files if file.exists()]:
            yield case, results


def _seeds(group: str, options: argparse.Namespace) -> Sequence[int]:
    return options.seeds or GROUPS[group].seeds


def table(name: str, options: argparse.Namespace) -> Iterator[str]:
    group, peer = GROUPS[name], _peer_file(name, options.results)
    times, ratios = json.loads(peer.read_text()) if peer.exists() else {}, []
    for case, results in results_of(name, options):
        scores, seconds = [r["score"] for r in results], [r["seconds"] for r in results]
        mean, last = statistics.fmean(scores), statistics.fmean(r["last_score"] for r in results)
        cells = [case.algorithm, case.task, f"{case.steps:,}", _brief(mean)]
        cells += [", ".join(map(_brief, scores)), _brief(last)]
        if case.reference:
            ratios.append(max(mean / case.reference, 1e-9))
        cells += [_brief(case.reference), f"{ratios[-1]:.2f}"] if case.reference else ["", ""]
        theirs, own = times.get(case.task, 0) * case.steps / 1e6, statistics.median(seconds)
        yield _row([*cells, f"{own:,.0f}", f"1/{theirs / own:.1f}" if theirs else ""])
    if len(ratios) == len(group.cases) and group.time_share:
        overall = f"**{statistics.geometric_mean(ratios):.2f}** (aim {group.aim:g})"
        yield _row(["", "All", *[""] * 5, overall, "", f"aim 1/{group.time_share}"])


def _brief(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--peer", help="an interpreter with Stable-Baselines3 and the tasks")
    parser.add_argument("--group", action="append", choices=GROUPS, help="default: all")
    parser.add_argument("--algorithm", action="append", help="default: all of each group's")
    parser.add_argument("--task", action="append", help="default: all of each group's")
    parser.add_argument("--seeds", type=int, nargs="+", help="default: each group's own")
    parser.add_argument("--population", default="1", help="a number, or `default`")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, which divide the cores")
    parser.add_argument("--results", type=Path, help="default: results/real-POPULATION, here")
    parser.add_argument(
        "--plots", type=Path, help="a folder for them; default: that of the results"
    )
    parser.add_argument("--report", action="store_true", help="only show the results so far")
    options = parser.parse_args()
    if not 1 <= options.jobs <= len(os.sched_getaffinity(0)):
        parser.error("--jobs must be from 1 to the number of cores")
    options.results = (
        options.results or Path(__file__).parent / f"results/real-{options.population}"
    )
    options.results.mkdir(parents=True, exist_ok=True)
    groups = options.group or list(GROUPS)

    if not options.report:
        for name in groups if options.peer else ():
            time_peer(name, options)
        runs = [
            Run(name, case, seed)
            for name in groups
            for case, seed in itertools.product(GROUPS[name].cases, _seeds(name, options))
            if case.task in (options.task or [case.task])
            and case.algorithm in (options.algorithm or [case.algorithm])
        ]
        train_all(sorted(runs, key=lambda run: run.seed), options)

    heading = ["Algorithm", "Task", "Steps", "Return", "By seed", "Last policy", "Reference"]
    print(_row([*heading, "Ratio", "Seconds", "Of SB3's time"]), "|---" * 10 + "|", sep="\n")
    for name in groups:
        print(*table(name, options), sep="\n")
        curves = [(case, [r["curve"] for r in found]) for case, found in results_of(name, options)]
        if curves:
            plot(curves, (options.plots or options.results) / f"real-{name}.png")


if __name__ == "__main__":
    main()
