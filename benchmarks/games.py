"""Guess the number: learning by playing, and ILQL against BC_LM on dialogues of mixed quality.

It fails unless each gain is over three standard errors. The exception is a log with no plodders.
There the best move is also the commonest, so greedy imitation can be perfect, and ILQL need only
not lose.
"""

import argparse
import runpy
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import agilerl

TINY = runpy.run_path(str(Path(__file__).parents[1] / "tests" / "language.py"))
GAME, EPISODES = TINY["GuessTheNumber"], 1000
STEPS = {"GRPO": 4096, "CISPO": 4096, "LLMPPO": 32_768, "LLMREINFORCE": 32_768, "ILQL": 32_768}
"""The four that play get the same number of episodes, since a group has eight."""


def trained(name: str, steps: int, seed: int, scratch: Path, **options: Any) -> Any:
    run = agilerl.train(
        name,
        GAME,
        model=str(scratch / "model"),
        max_turns=3,
        steps=steps,
        population=4,
        seed=seed,
        # A model of random weights needs larger steps than a pretrained one.
        hyperparameters={"max_output_tokens": 1, "lr": (5e-4, 5e-3)},
        out=scratch / f"{name}-{seed}-{len(list(scratch.iterdir()))}",
        progress=False,
        **options,
    )
    return run.best


def check(name: str, seed: int, scratch: Path, plodding: float | None) -> bool:
    options = {}
    if plodding is not None:
        options["dataset"] = TINY["logged_games"](2000, plodding=plodding, seed=seed)
    agent = trained(name, STEPS[name], seed, scratch, **options)
    if options:
        logged = statistics.fmean(row["reward"] for row in options["dataset"])
        print(f"With {plodding:.0%} plodders, the log's players score {logged:.3f}.")
        baseline = trained("BC_LM", STEPS[name], seed, scratch, **options)
    else:
        baseline = type(agent)(model_name=str(scratch / "model"), max_output_tokens=1)
    before, after = (
        agilerl.evaluate(each, GAME, episodes=EPISODES, max_turns=3) for each in (baseline, agent)
    )
    gains = [new - old for old, new in zip(before.returns, after.returns, strict=True)]
    error = statistics.stdev(gains) / EPISODES**0.5
    print(
        f"{name}, seed {seed}: {after.mean:.3f}, against {before.mean:.3f} "
        f"{'for BC_LM' if options else 'untrained'}; standard error {error:.3f}",
        flush=True,
    )
    gain = after.mean - before.mean
    return gain >= -3 * error if plodding == 0 else gain > 3 * error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithms", nargs="+", choices=list(STEPS), default=list(STEPS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--plodding", nargs="+", type=float, default=[0, 0.4])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        TINY["saved_model"](Path(scratch, "model"))
        passed = [
            check(name, seed, Path(scratch), plodding)
            for seed in options.seeds
            for name in options.algorithms
            for plodding in (options.plodding if name == "ILQL" else [None])
        ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
