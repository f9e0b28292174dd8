"""Two Ray workers against one, on an environment that is expensive to step.

Each worker has one core. It fails unless two are at least 1.6 times as fast once they have started.
From the seconds and the bytes of the run on two, it estimates a generation on more.
"""

import argparse
import collections
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any
from unittest import mock

import gymnasium

import agilerl
from agilerl.training.ray.pool import WorkerPool

MEMBERS, EVO_STEPS, TARGET = 8, 500, 1.6
NETWORK = 1250
"""MB a second: 10 Gbit/s at the driver."""
SUMS = 40_000
"""About 2 ms of work. Sleeping instead would need no second core."""


def burn(times: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(times):
        sum(i * i for i in range(SUMS))
    return time.perf_counter() - started


def expensive() -> gymnasium.Env:
    def reward(value: Any) -> Any:
        burn()
        return value

    return gymnasium.wrappers.TransformReward(gymnasium.make("Acrobot-v1"), reward)


def trial(workers: int, generations: int, seed: int, selection: str | None) -> dict[str, float]:
    """The first generation starts the workers and compiles, so it counts only in the whole call."""
    ask, asked = WorkerPool.ask, []

    def asking(crew: WorkerPool, calls: Any) -> Any:
        before, started = crew.traffic.copy(), time.perf_counter()
        replies = ask(crew, calls)
        asked.append((next(iter(calls.values()))[0], started, time.perf_counter(), before))
        return replies

    settings: dict[str, Any] = {"training.evo_steps": EVO_STEPS, "training.eval_steps": 100}
    settings |= {"training.score_episodes": 2, "environment.vectorization": "sync"}
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as out, mock.patch.object(WorkerPool, "ask", asking):
        run = agilerl.train(
            "DQN",
            expensive,
            steps=MEMBERS * EVO_STEPS * generations,
            population=None if selection else MEMBERS,
            selection=selection,
            seed=seed,
            workers=workers,
            settings=settings | ({"training.worker_cpus": 1} if workers else {}),
            out=out,
            progress=False,
        )
    first, last = run.journal[0], run.journal[-1]
    steps = sum(last[key] - first[key] for key in ("steps", "evaluation_steps"))
    seconds = last["seconds"] - first["seconds"]
    found = {
        "whole call, s": time.perf_counter() - started,
        "a generation, s": seconds / (generations - 1),
        "a step, ms": 1000 * seconds / steps,
    }
    if workers:
        _, begin, *_, end = (i for i, (method, *_) in enumerate(asked) if method == "train")
        waiting = sum(stop - start for _, start, stop, _ in asked[begin:end])
        alone = asked[end][1] - asked[begin][1] - waiting
        found["directing alone, s"] = alone / (generations - 2)
        moved: collections.Counter[str] = asked[end][3] - asked[begin][3]
        found |= {f"{name}, kB": size / 1000 / (generations - 2) for name, size in moved.items()}
    return found


def estimate(on_one: dict[str, float], on_two: dict[str, float], size: int) -> str:
    """For as many workers as members. The driver's time and the members' states grow with those,
    and each worker gets every member's transitions.
    """
    members = size / MEMBERS
    directing = members * on_two["directing alone, s"]
    working = (on_one["a generation, s"] - on_one["directing alone, s"]) / MEMBERS
    own = sum(on_two[f"{name}, kB"] for name in ("train", "evaluate", "settle"))
    megabytes = members * (own + on_two["merge, kB"] / 2 * size) / 1000
    seconds = working + directing + megabytes / NETWORK
    gain = (size * working + directing) / seconds
    return (
        f"{size} workers: {working:.2f} s of work, {directing:.2f} s in the driver and "
        f"{megabytes:,.0f} MB; {gain:.1f} times as fast as one, an efficiency of {gain / size:.2f}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--generations", type=int, default=5, help="at least 3")
    parser.add_argument("--selection", help="by default, what a run with workers takes")
    options = parser.parse_args()
    gains = []
    for seed in options.seeds:
        with ProcessPoolExecutor(2) as pool:
            alone, together = burn(1000), max(pool.map(burn, [1000, 1000]))
        print(f"The work takes {alone:.2f} ms. Two cores do {2 * alone / together:.2f} times one.")
        found = [trial(n, options.generations, seed, options.selection) for n in (0, 1, 2)]
        for workers, own in enumerate(found):
            print(f"{workers} workers:", "; ".join(f"{k} {v:.2f}" for k, v in own.items()))
        gains.append(found[1]["a step, ms"] / found[2]["a step, ms"])
        print(f"Seed {seed}: two workers are {gains[-1]:.2f} times as fast as one.", flush=True)
        for size in () if options.selection else (8, 64):
            print(estimate(found[1], found[2], size))
    sys.exit(statistics.median(gains) < TARGET)


if __name__ == "__main__":
    main()
