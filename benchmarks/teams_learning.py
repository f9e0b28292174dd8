"""What teams learn with no tuning: foraging, two particle tasks, tag, and Connect Four.

Each run is `agilerl train ALGORITHM TASK`, with only a budget given for foraging. Its result joins
a file, and runs that are already there are not repeated.
"""

import argparse
import json
import runpy
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from teams_scripted import SCRIPTS, mean_return

import agilerl
from agilerl.runs.folder import RunFolder
from agilerl.training.run import Run
from agilerl_marl.algorithms.base import MultiAgentRLAlgorithm
from agilerl_marl.champions import take_sides

Figures = dict[str, float]
TEAMS = ["MADDPG", "MATD3", "VDN", "QMIX", "IPPO", "MAPPO"]
EPISODES = 300
MAPS = [f"lbforaging:Foraging-{name}-v3" for name in ("8x8-2p-2f-coop", "10x10-3p-3f")]
FORAGING_STEPS = {"VDN": 2_000_000, "QMIX": 2_000_000, "IPPO": 5_000_000, "MAPPO": 5_000_000}
CONNECT_FOUR = Path(__file__).parents[1] / "examples" / "marl" / "connect_four.py"
RESULTS = Path(__file__).with_name("results") / "teams.jsonl"


def foraging(algorithm: str, task: str, seed: int, out: str) -> Figures:
    steps = FORAGING_STEPS[algorithm]
    run = agilerl.train(
        algorithm, task, steps=steps, aggregate="sum", seed=seed, out=out, progress=False
    )
    draws, run.best.draws_actions = run.best.draws_actions, False
    greedy = agilerl.evaluate(run.best, task, episodes=100, aggregate="sum").mean
    return _costs(run) | {"return": run.score, "draws": draws, "never drawing": greedy}


def particles(algorithm: str, task: str, seed: int, out: str) -> Figures:
    if algorithm not in TEAMS:
        return {
            "return": mean_return(
                task, SCRIPTS[task] if algorithm == "scripted" else None, EPISODES
            )
        }
    run = agilerl.train(algorithm, task, seed=seed, out=out, progress=False)
    return _costs(run) | {"return": mean_return(task, run.best.act, EPISODES)}


def opposed(algorithm: str, task: str, seed: int, out: str) -> Figures:
    """How far each side's champion leads its first generation, against three kinds of opponent."""
    run = agilerl.train(algorithm, task, steps=400_000, seed=seed, out=out, progress=False)
    checkpoint, first = RunFolder(out).read_checkpoint(), run.best.clone()
    assert checkpoint
    first.load_state_dict(checkpoint["population"]["champions"]["teams"][0][1])
    figures = _costs(run)
    for side in run.best.side_indices:
        name = run.best.players[side[0]]
        for kind, opponents in {"random": None, "first": first, "champion": run.best}.items():
            for label, team in {"first": first, "champion": run.best}.items():
                figures[f"{name}, {label}, against {kind}"] = _side_return(
                    task, team, side, opponents
                )
    return figures


def _side_return(
    task: str,
    team: MultiAgentRLAlgorithm,
    side: tuple[int, ...],
    opponents: MultiAgentRLAlgorithm | None,
) -> float:
    playing = (opponents or team).clone()
    take_sides(playing, team, [side])
    playing.sides = playing.sides if opponents is None else "one"
    parts = agilerl.evaluate(playing, task, episodes=EPISODES).parts
    return statistics.fmean(parts[team.players[index]] for index in side)


def self_play(algorithm: str, task: str, seed: int, out: str) -> Figures:
    example = runpy.run_path(str(CONNECT_FOUR))
    run = example["train"](seed=seed, out=out, progress=False)
    players = "random_player", "blocker"
    return _costs(run) | {f"wins, {n}": example["wins"](run.best, example[n]) for n in players}


def _costs(run: Run) -> Figures:
    return {"steps": run.steps, "evaluation steps": run.evaluation_steps, "seconds": run.seconds}


class Case(NamedTuple):
    run: Callable[[str, str, int, str], Figures]
    algorithms: list[str]
    tasks: list[str]


CASES = {
    "foraging": Case(foraging, list(FORAGING_STEPS), MAPS),
    "particles": Case(particles, ["random", "scripted", *TEAMS], list(SCRIPTS)),
    "opposed": Case(opposed, ["MAPPO"], ["mpe2.simple_tag_v4", "mpe2.simple_adversary_v3"]),
    "self-play": Case(self_play, ["PPO"], ["Connect Four"]),
}


def chosen(options: argparse.Namespace) -> Iterator[tuple[Case, str, str]]:
    for case in map(CASES.__getitem__, options.cases):
        for task in (task for task in case.tasks if options.task in task):
            wanted = options.algorithms or case.algorithms
            yield from ((case, name, task) for name in case.algorithms if name in wanted)


def stored(path: Path, algorithm: str, task: str) -> Mapping[int, Figures]:
    rows = map(json.loads, path.read_text().splitlines() if path.exists() else ())
    return {
        r["seed"]: r["figures"] for r in rows if (r["algorithm"], r["task"]) == (algorithm, task)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--algorithms", nargs="+", choices=[*TEAMS, "PPO", "random", "scripted"])
    parser.add_argument("--task", default="", help="a part of the names of the tasks to run")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--results", type=Path, default=RESULTS)
    options = parser.parse_args()
    for case, algorithm, task in chosen(options):
        for seed in (s for s in options.seeds if s not in stored(options.results, algorithm, task)):
            with tempfile.TemporaryDirectory() as out:
                row = {"algorithm": algorithm, "task": task, "seed": seed}
                row["figures"] = case.run(algorithm, task, seed, out)
            with options.results.open("a") as file:
                print(json.dumps(row), file=file)
        runs = list(stored(options.results, algorithm, task).values())
        cells = (
            f"{key}: {', '.join(f'{run[key]:.4g}' for run in runs)}" for key in next(iter(runs), ())
        )
        print(f"| {algorithm} | {task} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
