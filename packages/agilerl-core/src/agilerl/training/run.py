"""Runs a loop in a run folder: checkpoints, interruption and the final score."""

import contextlib
import functools
import logging
import signal
import statistics
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from agilerl.distributed import Ranks
from agilerl.envs.checks import naming_the_environment
from agilerl.errors import UsageError
from agilerl.plugins.registry import registry
from agilerl.protocols import Reporter, average, parts_of
from agilerl.redaction import without_secrets
from agilerl.report.console import ConsoleReporter
from agilerl.report.guard import Guarded
from agilerl.report.page.write import PageReporter
from agilerl.report.schedule import ScheduleReporter
from agilerl.runs.folder import RunFolder
from agilerl.runs.history import flat_rows
from agilerl.runs.manifest import Manifest
from agilerl.training.assembly import assemble
from agilerl.training.loop import Loop
from agilerl.training.resuming import go_on_from

_log = logging.getLogger("agilerl")


@dataclass(frozen=True)
class Run:
    """What `train` and `resume` return."""

    best: Any = field(repr=False)
    """The champion."""
    score: float
    """Its mean over episodes that took no part in choosing it."""
    score_std: float
    """The standard deviation of those episodes."""
    solved: bool
    steps: int
    evaluation_steps: int
    updates: int
    generations: int
    seconds: float
    seed: int
    out: Path
    journal: list[dict[str, Any]] = field(repr=False)
    """The journal's row for each generation."""
    measure: str = ""
    """What the score is, in words, where the task says so."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """The means of the score's parts, such as each agent's return."""

    @functools.cached_property
    def history(self) -> list[dict[str, Any]]:
        """A flat row for each member in each generation, as `pandas.DataFrame` takes them."""
        return flat_rows(self.journal)


class Audience(NamedTuple):
    """Who follows a run, besides the reporters that its manifest names."""

    progress: bool
    callbacks: list[Reporter]


def start(
    manifest: Manifest, objects: Mapping[str, Any], out: Any, audience: Audience, ranks: Ranks
) -> Run:
    if out is not None:
        ranks.on_main(RunFolder(out).refuse_if_taken)
    loop, manifest = _assemble(manifest, objects, audience.progress, ranks)
    with contextlib.closing(loop.population):
        reporters = _reporters(manifest) if ranks.is_main else []
        label = without_secrets(f"{manifest.algorithm['name']} {manifest.environment.name}")
        path = ranks.on_main(lambda: RunFolder.claim(label).path if out is None else out)
        with _locked(folder := RunFolder(path), ranks):
            ranks.on_main(folder.refuse_if_taken)  # another may have begun meanwhile
            ranks.on_main(lambda: folder.write_manifest(manifest))
            return _finish(loop, manifest, folder, reporters, audience, ranks)


def proceed(
    folder: RunFolder,
    manifest: Manifest,
    objects: Mapping[str, Any],
    audience: Audience,
    ranks: Ranks,
) -> Run:
    with _locked(folder, ranks), contextlib.ExitStack() as undo:
        state = folder.read_checkpoint()
        loop, manifest = _assemble(manifest, objects, audience.progress, ranks)
        undo.callback(loop.population.close)
        reporters = _reporters(manifest) if ranks.is_main else []
        if state is not None:
            go_on_from(state, loop, manifest, folder, ranks)
        del state  # it holds a second copy of the replay
        if loop.plan.steps < loop.population.steps:
            raise UsageError(
                f"The run has already taken {loop.population.steps:,} steps. `steps` is the new "
                f"total, so it cannot be {loop.plan.steps:,}."
            )
        if len(set(ranks.each(loop.generation))) > 1:
            raise UsageError(f"The processes see different runs in {folder.path}. Share it.")
        ranks.on_main(lambda: folder.write_manifest(manifest))
        ranks.on_main(lambda: folder.journal.rewind(loop.generation))
        return _finish(loop, manifest, folder, reporters, audience, ranks)


@contextlib.contextmanager
def _locked(folder: RunFolder, ranks: Ranks) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        ranks.on_main(lambda: held.enter_context(folder.locked()))
        yield


def _assemble(
    manifest: Manifest, objects: Mapping[str, Any], progress: bool, ranks: Ranks
) -> tuple[Loop, Manifest]:
    """What a population says of its data is part of the progress."""
    shown = progress and ranks.is_main
    with contextlib.closing(ConsoleReporter()) if shown else contextlib.nullcontext():
        return assemble(manifest, objects, ranks)


def _reporters(manifest: Manifest) -> list[Reporter]:
    return [
        registry().load("reporter", name)(**options or {})
        for name, options in manifest.reporters.items()
    ]


def _finish(
    loop: Loop,
    manifest: Manifest,
    folder: RunFolder,
    reporters: list[Reporter],
    audience: Audience,
    ranks: Ranks,
) -> Run:
    saved = None

    def save_champion() -> None:
        nonlocal saved
        if ranks.is_main and loop.champion is not None and loop.champion is not saved:
            loop.champion.agent.save_checkpoint(folder.best)
            saved = loop.champion

    def checkpoint() -> None:
        save_champion()
        ranks.on_main(lambda: folder.checkpoints.save(loop.generation, loop.state_dict()))

    if ranks.is_main:
        reporters = [*reporters, *audience.callbacks, ScheduleReporter(folder, manifest.data())]
        reporters.append(PageReporter(folder))
        shown = [ConsoleReporter()] if audience.progress else []
        # They close in reverse, and the display should be there to tell of the others' failures.
        loop.reporters = [folder.journal, *map(Guarded, [*shown, *reporters])]
    with _resumable(folder, manifest), loop.running():
        save_champion()  # a crash may have left one that is newer than the checkpoint
        loop.announce(manifest.environment.name, manifest.data(), str(folder.path))
        assert manifest.training.score_episodes
        before, had_met = loop.generation, loop.solved
        scores = loop.run_and_score(checkpoint, manifest.training.score_episodes)
        if had_met and loop.solved and loop.generation == before:
            _log.warning("This run has met its target. To train it further, give a higher one.")
        result: dict[str, Any] = loop.totals() | {
            "score": statistics.fmean(scores),
            "score_std": spread(scores),
            "solved": loop.solved,
            "generations": loop.generation,
            "seed": manifest.training.seed,
        }
        result |= {"measure": loop.measure} if loop.measure else {}
        result |= {"parts": parts} if (parts := parts_of(average(scores))) else {}
        loop.report("result", result)
    journal = ranks.on_main(folder.journal.generations)
    assert loop.champion
    return Run(best=loop.champion.agent, out=folder.path, journal=journal, **result)


def spread(scores: list[float]) -> float:
    mean = statistics.fmean(scores)
    return statistics.fmean((score - mean) ** 2 for score in scores) ** 0.5


@contextlib.contextmanager
def _resumable(folder: RunFolder, manifest: Manifest) -> Iterator[None]:
    """Stopping is safe at any moment, since every file is replaced atomically."""

    def stop(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    ours = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if ours:
        signal.signal(signal.SIGTERM, stop)
    again = "".join(f", {keyword}=..." for keyword in manifest.objects)
    command = f"agilerl.resume({str(folder.path)!r}{again})" if again else folder.resume_command
    try:
        with naming_the_environment():
            yield
    except (KeyboardInterrupt, SystemExit):
        _log.warning("Stopped. Go on with: %s", command)
        raise
    except Exception as error:
        error.add_note(
            f"Any finished generations are saved. When this is mended, go on with: {command}"
        )
        raise
    finally:
        if ours:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
