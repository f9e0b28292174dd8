"""Where the quick-start workload's time goes, beside what the machine allows.

Times are those of the main thread, so they add up to the run's. Run nothing beside it.
"""

import argparse
import collections
import os
import pkgutil
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from quickstart_workload import BATCH, run

PARTS = {
    "Environment, training": "envs.vec:VecEnv.step envs.vec:VecEnv.reset",
    "Acting and exploring": "training.collector:Explorer.act",
    "Storing and sampling": (
        "training.collector:ReplayWriter.flush training.off_policy:ReplayUpdater.update"
    ),
    "Updates, or waiting for them": "engine.engine:Engine.catch_up",
    "Tracing and compiling": "engine.codegen.library:Library.__init__",
    "Evaluation, without the environment": "training.populations:EpisodicPopulation.evaluate",
}
ENVIRONMENT, *_, EVALUATION = PARTS
WEIGHTS = 8 * 32 + 32 * 16 + 16 * 32 + 32 * 4
FLOP = 5 * 2 * WEIGHTS * BATCH
"""An update is three passes forward, and one backward that costs as much as two."""

seconds: collections.defaultdict[str, float] = collections.defaultdict(float)
open_parts = ["The rest"]


def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A part's time leaves out that of the parts within it."""

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        assert threading.current_thread() is threading.main_thread()
        scoring = part == ENVIRONMENT and EVALUATION in open_parts
        open_parts.append("Environment, evaluation" if scoring else part)
        started = time.perf_counter()
        try:
            return function(*args, **kwargs)
        finally:
            taken = time.perf_counter() - started
            seconds[open_parts.pop()] += taken
            seconds[open_parts[-1]] -= taken

    return wrapper


def flop_rate() -> float:
    """Of one core, in the best of 20 large matrix products."""
    matrix, times = torch.ones(1024, 1024), []
    for _ in range(20):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * 1024**3 / min(times)


def main() -> None:
    for part, places in PARTS.items():
        for place in places.split():
            path, _, method = place.rpartition(".")
            owner = pkgutil.resolve_name(f"agilerl.{path}")
            setattr(owner, method, timed(part, getattr(owner, method)))
    with tempfile.TemporaryDirectory() as os.environ["AGILERL_CACHE"]:
        result = run(argparse.Namespace(variant="default", generations=3, threads=1, seed=0))
    seconds["The rest"] += result["seconds"]
    each = {part: 1e6 * value / result["transitions"] for part, value in seconds.items()}
    print("| Part | µs per transition and update | Share |\n|---|---|---|")
    for part in sorted(each, key=each.__getitem__, reverse=True):
        print(f"| {part} | {each[part]:.0f} | {seconds[part] / result['seconds']:.0%} |")
    print(f"| All | {sum(each.values()):.0f} | |\n")
    rate = flop_rate()
    training = 1e6 * FLOP / rate + each[ENVIRONMENT]
    print(
        f"An update is {FLOP / 1e6:.1f} MFLOP, at {rate / 1e9:.0f} GFLOP/s a core. With the "
        f"environment's step, two cores allow {training / 2:.0f} µs, or "
        f"{(training + each['Environment, evaluation']) / 2:.0f} µs with evaluation's steps."
    )


if __name__ == "__main__":
    main()
