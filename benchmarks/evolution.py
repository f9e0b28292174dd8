"""Does evolution pay? The default run against one agent, no selection, random draws and a sweep.

    python benchmarks/evolution.py

Each run has one core and a cold compile. Its seconds leave out imports and the final score. It
leaves a file in `--results`, and is not run again while that is there. So an interrupted benchmark
goes on where it was. `nox -s evolution` builds the environment first. Run nothing beside it.
"""

import argparse
import json
import os
import queue
import re
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from evolution_cases import CASES, CONTESTANTS, Case
from evolution_report import Result, Task, plot, tables
from measuring import measure, write_result

_EPISODES = 100


class Job(NamedTuple):
    file: str
    options: dict[str, object]
    """For the workload."""
    twin: str | None = None
    """A default run's file. If that run had no challengers, it is this one bit for bit."""

    def result(self, folder: Path) -> Result | None:
        for file in (folder / name for name in (self.file, self.twin) if name):
            if file.exists():
                result: Result = json.loads(file.read_text())
                return result if file.name == self.file or result["alone"] else None
        return None


def _plain(text: str) -> str:
    return re.sub(r"\W+", "-", text)


def random_job(case: Case) -> Job:
    return Job(f"random_{_plain(case.task)}.json", {"task": case.task})


def jobs_of(case: Case, name: str, seed: int) -> list[Job]:
    contestant, stem = CONTESTANTS[name], f"{name}_{case.algorithm}_{_plain(case.task)}_{seed}"
    if contestant.only_wrong_defaults and not case.wrong_defaults:
        return []
    options = {"algorithm": case.algorithm, "task": case.task, "seed": seed}
    options |= {"population": contestant.population, "selection": contestant.selection}
    options["steps"] = round(case.steps * contestant.steps)
    draws = [Job(f"{stem}_{n}.json", options | {"draw": n}) for n in range(contestant.draws)]
    twin = jobs_of(case, "default", seed)[0].file if name == "single" else None
    return draws or [Job(f"{stem}.json", options, twin)]


def run_all(jobs: Sequence[Job], options: argparse.Namespace) -> None:
    free = queue.SimpleQueue[int]()
    for core in sorted(os.sched_getaffinity(0))[: options.jobs]:
        free.put(core)

    def one(job: Job) -> None:
        if not job.result(options.results):
            core, file = free.get(), options.results / job.file
            try:
                with tempfile.TemporaryDirectory() as cache:
                    given = job.options | {"core": core, "episodes": _EPISODES}
                    write_result(file, measure("evolution", sys.executable, cache, **given))
            finally:
                free.put(core)

    with ThreadPoolExecutor(options.jobs) as pool:
        list(pool.map(one, jobs))


def read(jobs: Sequence[Job], folder: Path) -> Result | None:
    """Of several draws, the one that looked best, with the seconds of all."""
    results = list(filter(None, (job.result(folder) for job in jobs)))
    if not jobs or len(results) < len(jobs):
        return None
    if len(results) == 1:
        return results[0]
    best = max(results, key=lambda result: result["choosing_score"])
    return best | {"seconds": [sum(result["seconds"][-1] for result in results)]}


def finished(options: argparse.Namespace) -> list[Task]:
    tasks = []
    for case in CASES:
        runs = {}
        for name, contestant in CONTESTANTS.items():
            seeds = options.seeds or contestant.seeds
            found = (read(jobs_of(case, name, seed), options.results) for seed in seeds)
            runs[name] = list(filter(None, found))
        if (random := read([random_job(case)], options.results)) and runs["single"]:
            tasks.append(Task(case, random["score"], runs))
    return tasks


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--contestant", action="append", choices=CONTESTANTS, help="default: all")
    parser.add_argument("--algorithm", action="append", choices={case.algorithm for case in CASES})
    parser.add_argument("--task", action="append", choices={case.task for case in CASES})
    parser.add_argument("--seeds", type=int, nargs="+", help="default: each contestant's own")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on its own core")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results/evolution")
    parser.add_argument("--plots", type=Path, help="a folder for them; default: that of results")
    parser.add_argument("--report", action="store_true", help="only show the results so far")
    options = parser.parse_args()
    if not 1 <= options.jobs <= len(os.sched_getaffinity(0)):
        parser.error("--jobs must be from 1 to the number of cores")
    options.results.mkdir(parents=True, exist_ok=True)

    if not options.report:
        cases = [case for case in CASES if case.task in (options.task or [case.task])]
        cases = [c for c in cases if c.algorithm in (options.algorithm or [c.algorithm])]
        wanted = [
            (seed, job)
            for name in options.contestant or CONTESTANTS
            for seed in options.seeds or CONTESTANTS[name].seeds
            for case in cases
            for job in jobs_of(case, name, seed)
        ]
        randoms = {job.file: job for job in map(random_job, cases)}.values()
        run_all([*randoms, *(job for _, job in sorted(wanted, key=lambda pair: pair[0]))], options)
    if tasks := finished(options):
        print(*tables(tasks), sep="\n")
        plot(tasks, (options.plots or options.results) / "evolution.png")


if __name__ == "__main__":
    main()
