"""The tables and plots of `evolution.py`.

Returns are scaled so that random play is 0 and the mean single agent 1. Over tasks they are summed
up by the interquartile mean (IQM), with a stratified bootstrap interval (Agarwal et al., 2021).
"""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import numpy as np
from evolution_cases import Case

_RESAMPLES = 2000


class Result(TypedDict):
    score: float
    """The champion's, on fresh episodes."""
    choosing_score: float
    """What the run knew of it before those."""
    seconds: list[float]
    scores: list[float]
    """Of the champions at those moments. The last is `score`."""
    evaluation_share: float
    alone: bool
    """Whether it never had more than one member."""


@dataclass(frozen=True)
class Task:
    case: Case
    random: float
    runs: Mapping[str, Sequence[Result]]
    """By contestant, for each seed. It has `single`."""

    @property
    def name(self) -> str:
        return f"{self.case.algorithm}, {self.case.task}"

    def scaled(self, score: float) -> float:
        single = statistics.fmean(run["score"] for run in self.runs["single"])
        return 1 + (score - single) / max(single - self.random, self.case.least_gain)

    def final(self, contestant: str) -> list[float]:
        return [self.scaled(run["score"]) for run in self.runs.get(contestant, ())]

    def seconds(self, contestant: str) -> float:
        return statistics.median(run["seconds"][-1] for run in self.runs[contestant])

    def at_equal_seconds(self, contestant: str, other: str) -> list[float]:
        """When the quicker of the two ends, each run as far along as its median run then is."""
        share = min(1, self.seconds(other) / self.seconds(contestant))
        return [
            self.scaled(
                np.interp(share * r["seconds"][-1], [0, *r["seconds"]], [self.random, *r["scores"]])
            )
            for r in self.runs[contestant]
        ]


def iqm(values: np.ndarray) -> np.ndarray:
    """Along the last axis, without the lowest and the highest quarter."""
    cut = values.shape[-1] // 4
    return np.sort(values)[..., cut : values.shape[-1] - cut].mean(-1)


def resampled(by_task: Sequence[Sequence[float]], rng: np.random.Generator) -> np.ndarray:
    """The IQM as it is, and then with each task's runs drawn anew."""
    drawn = [np.vstack([runs, rng.choice(runs, (_RESAMPLES, len(runs)))]) for runs in by_task]
    return iqm(np.hstack(drawn))


def _interval(values: np.ndarray) -> str:
    low, high = np.quantile(values[1:], [0.025, 0.975])
    return f"{values[0]:.2f} ({low:.2f} to {high:.2f})"


def _mean(values: Sequence[float]) -> str:
    error = f" ± {statistics.stdev(values) / len(values) ** 0.5:.2f}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):.2f}{error}" if values else ""


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    for cells in (heads, ["---"] * len(heads), *rows):
        yield f"| {' | '.join(cells)} |"
    yield ""


def tables(tasks: Sequence[Task]) -> Iterator[str]:
    tasks, rng = [task for task in tasks if task.runs.get("default")], np.random.default_rng(0)
    others = ("unselected", "draws", "tournament", "multi_frequency")
    heads = [
        "Task",
        "Seeds",
        "One agent's return",
        "Default run",
        "Its seconds",
        "At equal seconds",
    ]
    rows = [
        [
            task.name,
            str(len(task.runs["default"])),
            f"{statistics.fmean(run['score'] for run in task.runs['single']):,.1f}",
            _mean(task.final("default")),
            f"{task.seconds('default') / task.seconds('single'):.2f}",
            _mean(task.at_equal_seconds("default", "single")),
            f"{max(run['evaluation_share'] for run in task.runs['default']):.0%}",
            *(_mean(task.final(name)) for name in others),
        ]
        for task in tasks
    ]
    yield from _table([*heads, "Evaluation, at most", *others], rows)

    rows = []
    if tasks:
        ours = resampled([task.final("default") for task in tasks], rng)
        rows.append(["single", "equal steps", str(len(tasks)), _interval(ours), "1.15"])
    for name, aim in {"single": "1", "unselected": "1.2", "draws": "1.2"}.items():
        if both := [task for task in tasks if task.runs.get(name)]:
            ours = resampled([task.at_equal_seconds("default", name) for task in both], rng)
            theirs = resampled([task.at_equal_seconds(name, "default") for task in both], rng)
            rows.append([name, "equal seconds", str(len(both)), _interval(ours / theirs), aim])
    yield from _table(["The default run against", "At", "Tasks", "IQM (95%)", "Aim"], rows)

    rows = []
    for task in (task for task in tasks if task.runs.get("sweep")):
        best = statistics.fmean(task.final("sweep"))
        ways = [(score - 1) / (best - 1) for score in task.final("doubled")]
        rows.append([task.name, f"{best:.2f}", _mean(task.final("doubled")), _mean(ways)])
    heads = ["Task", "The sweep's best", "Default run, twice the steps", "Of the way (aim 0.7)"]
    yield from _table(heads, rows)


def plot(tasks: Sequence[Task], path: Path) -> None:
    """Each run's champion against seconds."""
    from matplotlib.figure import Figure

    shown = ("single", "default", "unselected", "draws", "tournament", "multi_frequency")
    figure = Figure((12, 3 * -(-len(tasks) // 4) + 0.4), layout="constrained")
    lines = {}
    for place, task in enumerate(tasks, 1):
        axes = figure.add_subplot(-(-len(tasks) // 4), 4, place)
        for colour, name in enumerate(shown):
            for run in task.runs.get(name, ()):
                curve = run["seconds"], run["scores"], f"C{colour}o-"
                (lines[name],) = axes.plot(*curve, markevery=[-1], alpha=0.7)
        axes.set(xlabel="Seconds", xlim=(0, None), ylabel="Return" * (place % 4 == 1))
        axes.set_title(task.name, fontsize=10)
    figure.legend(lines.values(), lines, loc="outside upper center", ncols=6, frameon=False)
    figure.savefig(path, dpi=80)
