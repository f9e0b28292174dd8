"""Time and memory at ten times the usual population, replay buffer and number of generations.

DQN on CartPole, with few updates, so that what grows is not hidden behind them. It fails if a run
of ten times the size takes over twelve times as much of either, or a long run's memory creeps.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import psutil

import agilerl
from agilerl.runs.checkpoints import Checkpoints

USUAL = {"population": 8, "buffer": 400_000, "generations": 25}
CREEP = 1.02


def options_for(case: str, size: int) -> tuple[int, int, int, int, int]:
    """Members, generations, steps in each for a member, the buffer, and steps for an update."""
    return {
        "population": (size, 5, 2000, 20_000, 8),
        "buffer": (8, size // 64_000 + 2, 8000, size, 256),
        "generations": (8, size, 250, 20_000, 8),
    }[case]


def trial(case: str, size: int) -> dict[str, float]:
    members, generations, evo_steps, buffer, learn_step = options_for(case, size)
    save, saving, held = Checkpoints.save, [], []

    def timed(*arguments: Any) -> None:
        started = time.perf_counter()
        save(*arguments)
        saving.append(time.perf_counter() - started)
        held.append(psutil.Process().memory_info().rss / 1e6)

    train = agilerl.train
    imports = psutil.Process().memory_info().rss / 1e6
    with tempfile.TemporaryDirectory() as out, mock.patch.object(Checkpoints, "save", timed):
        run = train(
            "DQN",
            "CartPole-v1",
            steps=members * generations * evo_steps,
            population=members,
            seed=0,
            engine="compiled",
            hyperparameters={"learn_step": learn_step, "batch_size": 64},
            settings={
                "training.evo_steps": evo_steps,
                "training.eval_steps": 50,
                "replay_buffer.max_size": buffer,
                "environment.num_envs": 256 if case == "buffer" else 16,
            },
            out=out,
            progress=False,
        )
        disk = sum(path.stat().st_size for path in Path(out, "checkpoints").rglob("*.*"))
    return {
        "seconds": run.seconds,
        "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6 - imports,
        "MB halfway": held[len(held) // 2],
        "MB at the end": held[-1],
        "checkpoints MB": disk / 1e6,
        "last save, s": saving[-1],
        "% saving": 100 * sum(saving) / run.seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=list(USUAL), default=list(USUAL))
    passed = True
    for case in parser.parse_args().cases:
        found = []
        for size in (USUAL[case], 10 * USUAL[case]):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                found.append(own := pool.apply(trial, (case, size)))
            print(
                f"{case} {size:,}:", "; ".join(f"{k} {v:.2f}" for k, v in own.items()), flush=True
            )
        passed &= all(found[1][key] <= 12 * found[0][key] for key in ("seconds", "peak MB"))
        passed &= case != "generations" or own["MB at the end"] <= CREEP * own["MB halfway"]
    sys.exit(not passed)


if __name__ == "__main__":
    main()
