"""Independent runs from several seeds, one after another, and one report of them all."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agilerl.distributed import Ranks
from agilerl.protocols import Reporter, Score, average, parts_of
from agilerl.report.guard import Guarded
from agilerl.report.page import write_report
from agilerl.runs.folder import RunFolder
from agilerl.runs.summary import summarise
from agilerl.storage import PathLike
from agilerl.training.clock import count_anew
from agilerl.training.config import Config, Keywords
from agilerl.training.run import Run, claim_folder, resume_run, standard_deviation, start_run

_SUMMED = ("steps", "evaluation_steps", "updates", "seconds", "faults", "score_episodes")


def start_seeds(
    algorithm: str | PathLike,
    keywords: Keywords,
    config: Config,
    out: PathLike | None,
    progress: bool,
    callbacks: Sequence[Reporter],
) -> Run:
    folder = claim_folder(config) if out is None else RunFolder(out, config.ranks)
    folder.refuse_if_taken()
    seeds = range(config.seed, config.seed + (config.manifest.training.seeds or 0))
    first = keywords.with_settings({"training.seed": config.seed, "training.seeds": None})
    path = folder.path / f"seed-{config.seed}"
    with _kept_open(callbacks) as each:
        run = start_run(algorithm, _fresh(first), path, progress, [_OnStart(folder, seeds), *each])
        return _finish(folder, [run], _objects_of(keywords), progress, each)


def resume_seeds(
    folder: RunFolder, keywords: Keywords, progress: bool, callbacks: Sequence[Reporter]
) -> Run:
    with _kept_open(callbacks) as each:
        return _finish(folder, [], keywords, progress, each)


def _fresh(keywords: Keywords) -> Keywords:
    """A selection rule may remember the run that it has steered."""
    return replace(keywords, selection=copy.deepcopy(keywords.selection))


class _Unclosed:
    def __init__(self, reporter: Reporter) -> None:
        self.record, self.name = reporter.record, getattr(reporter, "name", type(reporter).__name__)

    def close(self) -> None:
        """It has further runs to follow."""


@contextlib.contextmanager
def _kept_open(callbacks: Sequence[Reporter]) -> Iterator[list[Reporter]]:
    with contextlib.ExitStack() as undo:
        for callback in callbacks:
            undo.callback(Guarded(callback).close)
        yield list(map(_Unclosed, callbacks))


@dataclass
class _OnStart:
    """The folder is marked only once the first run has passed every check."""

    folder: RunFolder
    seeds: Sequence[int]

    def record(self, event: object) -> None:
        if not self.folder.seeds.exists():
            RunFolder(self.folder.path).write_seeds(self.seeds)

    def close(self) -> None:
        """Nothing is held open."""


def _objects_of(keywords: Keywords) -> Keywords:
    """What the first run's config.yaml lacks."""
    options = {k: v for k, v in keywords.options.items() if not isinstance(v, str | Path)}
    given = keywords.objects() | options | {"accelerator": keywords.accelerator}
    if isinstance(encoder := (keywords.network or {}).get("encoder_cls"), type):
        given["encoder_cls"] = encoder
    return Keywords.of(given)


def _finish(
    folder: RunFolder,
    runs: list[Run],
    keywords: Keywords,
    progress: bool,
    callbacks: Sequence[Reporter],
) -> Run:
    """The later runs repeat the first one's config.yaml, so they differ only in their seeds."""
    paths = folder.by_seed()
    first = RunFolder(next(iter(paths.values())))
    for seed, path in list(paths.items())[len(runs) :]:
        count_anew()
        if RunFolder(path).config.exists() or RunFolder(path).journal.path.exists():
            runs.append(resume_run(path, _fresh(keywords), progress, callbacks))
        else:
            start = first.start if first.start.exists() else None
            own = replace(_fresh(keywords), seed=seed, start_from=start)
            runs.append(start_run(first.config, own, path, progress, callbacks))
        if Ranks(keywords.accelerator).is_main:
            write_report(folder.path)
    scores = [run.score for run in runs]
    iqm, low, high = summarise(scores)
    totals: dict[str, Any] = {name: sum(getattr(run, name) for run in runs) for name in _SUMMED}
    return replace(
        max(runs, key=lambda run: run.score),
        score=iqm,
        score_std=standard_deviation(scores),
        interval=(low, high),
        solved=all(run.solved for run in runs),
        runs=runs,
        caveat="\n".join(f"Seed {run.seed}: {run.caveat}" for run in runs if run.caveat),
        out=folder.path,
        parts=parts_of(average([Score(run.score, run.parts) for run in runs])),
        **totals,
    )
