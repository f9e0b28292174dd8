"""Do the multi-agent defaults learn, and does self-play make a good Connect Four player?

Each team trains as `agilerl train ALGORITHM TASK --target X` would, and its champion is then judged
on fresh episodes. Exits with 1 if any run misses its mark.
"""

import argparse
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

from measuring import span

import agilerl

TEAMS = ["MADDPG", "MATD3", "IPPO", "MAPPO"]
EPISODES = 300
# The target at which a run stops, the mark, and by how many standard errors it must be passed.
TASKS = {
    "mpe2.simple_speaker_listener_v4": (-18, -20, 0),
    "mpe2.simple_spread_v4": (-23, -26.5, 3),
}
CONNECT_FOUR = Path(__file__).parents[1] / "examples" / "marl" / "connect_four.py"
WINS = {"random_player": 0.95, "blocker": 0.7}


def team(algorithm: str, task: str, seed: int) -> dict[str, Any]:
    target, mark, errors = TASKS[task]
    with tempfile.TemporaryDirectory() as out:
        run = agilerl.train(algorithm, task, target=target, seed=seed, out=out, progress=False)
    fresh = agilerl.evaluate(run.best, task, episodes=EPISODES, seed=1)
    margin = (fresh.mean - mark) / (fresh.std / EPISODES**0.5)
    figures = {"steps": run.steps / 1000, "seconds": run.seconds, "return": fresh.mean}
    return figures | {"standard errors": margin, "passed": margin > errors}


def self_play(seed: int) -> dict[str, Any]:
    example = runpy.run_path(str(CONNECT_FOUR))
    with tempfile.TemporaryDirectory() as out:
        run = example["train"](seed=seed, out=out, progress=False)
    wins = {name: example["wins"](run.best, example[name]) for name in WINS}
    figures = {"steps": run.steps / 1000, "seconds": run.seconds}
    passed = all(wins[name] >= least for name, least in WINS.items())
    return figures | {name: 100 * share for name, share in wins.items()} | {"passed": passed}


def report(label: str, runs: list[dict[str, Any]]) -> bool:
    print(label, json.dumps(runs), file=sys.stderr, flush=True)
    passed = [run.pop("passed") for run in runs]
    cells = [f"{key} {span([run[key] for run in runs], '.1f')}" for key in runs[0]]
    print(f"| {label} | {sum(passed)} of {len(runs)} | {' | '.join(cells)} |", flush=True)
    return all(passed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*TEAMS, "self-play"]
    parser.add_argument("--algorithms", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    passed = []
    for name in options.algorithms:
        for task in TASKS if name in TEAMS else ():
            passed.append(report(f"{name} | {task}", [team(name, task, s) for s in options.seeds]))
        if name not in TEAMS:
            passed.append(report(name, [self_play(seed) for seed in options.seeds]))
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
