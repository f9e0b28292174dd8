"""One run for `evolution.py`, or the return of random play. It prints one JSON object."""

import argparse
import bisect
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import agilerl
from agilerl.envs.make import gymnasium_task
from agilerl.runs.folder import RunFolder
from agilerl.training.building import build
from agilerl.training.config import Config, Keywords

_MOMENTS, _EPISODES = (0.35, 0.5, 0.65, 0.8, 0.9), 10
"""Shares of a run's seconds. The champions of those moments play so many fresh episodes."""


class Champions:
    """A callback that keeps a copy of each champion, with the seconds at which it was crowned."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._before = folder, 0.0
        self.seconds: list[float] = []

    def __call__(self, row: Any) -> None:
        if self._folder.best.exists():  # it is written after the row, so it is the last row's
            shutil.copy(self._folder.best, self._file(len(self.seconds)))
            self.seconds.append(self._before)
        self._before = row["seconds"]

    def at(self, seconds: float) -> Path:
        return self._file(max(bisect.bisect(self.seconds, seconds) - 1, 0))

    def _file(self, number: int) -> Path:
        return self._folder.path.parent / f"{number}.safetensors"


def drawn(options: argparse.Namespace) -> dict[str, object]:
    """Values from the ranges that the default strategy would search."""
    keywords = Keywords(task=options.task, steps=options.steps, seed=0)
    population = build(Config.parse(options.algorithm, keywords))[0].population
    population.close()
    rng = np.random.default_rng([options.seed, options.draw])
    return {
        k: bounds.at(rng.random()) for k, bounds in population.members[0].search_space().items()
    }


def train(options: argparse.Namespace, out: Path) -> dict[str, object]:
    values, champions = {} if options.draw is None else drawn(options), Champions(RunFolder(out))
    # As first values, and not as fixed ones, which would stop step sizes from being annealed.
    ranges = {f"mutation.rl_hp_selection.{k}": {"choices": [v]} for k, v in values.items()}
    started = time.perf_counter()
    run = agilerl.train(
        options.algorithm,
        options.task,
        steps=options.steps,
        population=options.population,
        selection=options.selection,
        seed=options.seed if options.draw is None else 1000 * (options.seed + 1) + options.draw,
        settings=ranges | {"training.score_episodes": options.episodes},
        out=out,
        callback=champions,
        progress=False,
    )
    set_up, last = time.perf_counter() - started - run.seconds, run.journal[-1]
    moments = [share * last["seconds"] for share in _MOMENTS if options.draw is None]
    agents = (agilerl.load(champions.at(moment)) for moment in moments)
    scores = [agilerl.evaluate(a, options.task, episodes=_EPISODES, seed=1).mean for a in agents]
    return {
        "score": run.score,
        "choosing_score": last["champion"] and last["champion"]["score"],
        "seconds": [round(set_up + moment, 1) for moment in (*moments, last["seconds"])],
        "scores": [round(score, 3) for score in (*scores, run.score)],
        "generations": run.generations,
        "evaluation_share": last["evaluation_steps"] / (last["evaluation_steps"] + last["steps"]),
        "alone": all(len(row["members"]) == 1 for row in run.journal),
        "verdict": run.verdict,
        "values": values,
    }


def random_play(task: str, episodes: int) -> dict[str, object]:
    env, returns = gymnasium_task(task, {})(), []
    env.action_space.seed(0)
    for seed in range(episodes):
        env.reset(seed=seed)
        total, over = 0.0, False
        while not over:
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            total, over = total + float(reward), terminated or truncated
        returns.append(total)
    return {"score": statistics.fmean(returns)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("algorithm", "task", "selection"):
        parser.add_argument(f"--{name}")
    for name in ("steps", "seed", "population", "draw", "core", "episodes"):
        parser.add_argument(f"--{name}", type=int)
    options = parser.parse_args()
    os.sched_setaffinity(0, [options.core])
    with tempfile.TemporaryDirectory() as scratch:
        if options.algorithm:
            print(json.dumps(train(options, Path(scratch, "run"))))
        else:
            print(json.dumps(random_play(options.task, options.episodes)))


if __name__ == "__main__":
    main()
