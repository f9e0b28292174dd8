"""Learning curves of `real.py`, against steps and against seconds, with the published points."""

from collections.abc import Sequence
from pathlib import Path
from typing import TypedDict

from real_cases import PUBLISHED, Case


class Curve(TypedDict):
    """An entry for each generation."""

    steps: list[int]
    seconds: list[float]
    returns: list[float]
    """Of the best member's few ranking episodes."""


def plot(cases: Sequence[tuple[Case, Sequence[Curve]]], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    figure = Figure((max(3 * len(cases), 5), 5), layout="constrained")
    columns = figure.subplots(2, len(cases), sharey="col", squeeze=False).T
    for (case, curves), (by_steps, by_seconds) in zip(cases, columns, strict=True):
        for curve in curves:
            by_steps.plot(curve["steps"], curve["returns"], "C0", alpha=0.7, label="a run of ours")
            by_seconds.plot(curve["seconds"], curve["returns"], "C0", alpha=0.7)
        for steps, value in PUBLISHED.get((case.algorithm, case.task), {}).items():
            if steps <= case.steps:
                by_steps.plot(steps, value, "ko", label="published", clip_on=False)
            else:
                label = f"published, after {steps / 1e6:g}M steps"
                by_steps.axhline(value, color="k", linestyle=":", label=label)
        by_steps.set(title=f"{case.algorithm}, {case.task}", xlabel="Steps", xlim=(0, case.steps))
        by_steps.title.set_fontsize(10)
        by_steps.xaxis.set_major_formatter(EngFormatter(sep=""))
        by_seconds.set(xlabel="Seconds", xlim=(0, None))
    for axes in columns[0]:
        axes.set_ylabel("Return")
    handles, labels = columns[0][0].get_legend_handles_labels()
    entries = dict(zip(labels, handles, strict=True))
    figure.legend(entries.values(), entries, loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=80)
