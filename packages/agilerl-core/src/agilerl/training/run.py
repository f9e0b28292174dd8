"""From a `Config` to a finished `Run`: runs the loop in a folder, and scores its champion.

All bad input is refused before the folder is touched.
"""

import contextlib
import functools
import logging
import math
import signal
import statistics
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agilerl.envs.checks import naming_the_environment
from agilerl.errors import UsageError
from agilerl.plugins.registry import registry
from agilerl.protocols import (
    Reporter,
    average,
    parts_of,
)
from agilerl.redaction import without_secrets
from agilerl.report.console import ConsoleReporter
from agilerl.report.guard import Guarded
from agilerl.report.page import PageReporter
from agilerl.report.schedule import ScheduleReporter
from agilerl.runs.folder import RunFolder
from agilerl.runs.history import flat_rows
from agilerl.runs.journal import GenerationRow
from agilerl.runs.manifest import FOR_WORKERS, Manifest
from agilerl.storage import PathLike
from agilerl.training.building import build
from agilerl.training.clock import estimate_steps, seconds_so_far
from agilerl.training.config import Config, Keywords
from agilerl.training.loop import Loop
from agilerl.training.parallel import PopulationWrapper
from agilerl.training.resuming import restore
from agilerl.training.run_envs import keeping_simulators
from agilerl.training.starting import read_start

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
    journal: list[GenerationRow] = field(repr=False)
    """The journal's row for each generation."""
    measure: str = ""
    """What the score is, in words, where the task says so."""
    parts: Mapping[str, float] = field(default_factory=dict)
    """The means of the score's parts, such as each agent's return."""
    verdict: str = ""
    """Whether evolution helped, in a sentence."""
    caveat: str = ""
    """How far to trust the score, if it is an estimate from logged data."""
    score_episodes: int = 0
    faults: int = 0
    """How often the simulator crashed or hung."""
    runs: Sequence["Run"] = field(default=(), repr=False)
    """With `seeds`, each one's. `score` is then their interquartile mean, counts are their sums,
    and the champion and its journal are those of the best.
    """
    interval: tuple[float, float] | None = None
    """With `seeds`, the score's 95% confidence interval."""

    @functools.cached_property
    def history(self) -> list[dict[str, Any]]:
        """A flat row for each member in each generation, as `pandas.DataFrame` takes them."""
        return flat_rows(self.journal)


def start_run(
    algorithm: str | PathLike,
    keywords: Keywords,
    out: PathLike | None,
    progress: bool,
    callbacks: Sequence[Reporter],
    config: Config | None = None,
) -> Run:
    """`config` is what the first two give, if they have been parsed."""
    config = config or Config.parse(algorithm, keywords)

    def parse(settings: Mapping[str, object]) -> Config:
        name = {"algorithm.name": entry.name, "training.seed": seed}
        return Config.parse(algorithm, keywords.with_settings({**name, **settings}))

    entry, seed = config.entry, config.seed
    folder = None if out is None else RunFolder(out, config.ranks)
    if folder:
        folder.refuse_if_taken()  # before the slow part
    with keeping_simulators():
        if has_had_a_trial := config.needs_estimate:
            config = parse({"training.estimated_steps": _estimate_steps(parse, config)})
        loop, config = build(config, progress)
    with contextlib.closing(loop.population):
        if not has_had_a_trial:
            _try_fitness(loop, config)
        return launch(loop, config, folder, progress, callbacks)


def launch(
    loop: Loop,
    config: Config,
    folder: RunFolder | None,
    progress: bool,
    callbacks: Sequence[Reporter],
) -> Run:
    """Run what `build` gave, in a folder that holds no run yet."""
    reporters = [*_named_reporters(config), *callbacks]
    folder = folder or claim_folder(config)
    with folder.locked():
        folder.refuse_if_taken()  # another run may have begun meanwhile
        if config.start:
            folder.save_start(config.start)
            own = {"start_from": str(folder.start.absolute())}
            config = replace(config, manifest=config.manifest.updated(training=own))
        folder.write_manifest(config.manifest)
        return _finish(loop, config, folder, progress, reporters)


def claim_folder(config: Config) -> RunFolder:
    return RunFolder.claim(without_secrets(f"{config.entry.name} {config.label}"), config.ranks)


def _estimate_steps(parse: Callable[[Mapping[str, object]], Config], config: Config) -> int:
    """By a trial in this process, whose compiled code the run then finds in the cache."""
    training = config.manifest.training
    assert training.seconds
    alone = {"training.workers": 0, **dict.fromkeys(f"training.{name}" for name in FOR_WORKERS)}
    loop, _ = build(parse({"training.learning_delay": 0, **(alone if training.on_workers else {})}))
    population = loop.population
    with contextlib.closing(population), loop.running(), naming_the_environment(), loop.seeded():
        _try_fitness(loop, config)
        steps = estimate_steps(population, training.seconds, training.steps or math.inf)
    return steps * (training.workers or 1)


def _try_fitness(loop: Loop, config: Config) -> None:
    """One episode shows whether it can be worked out."""
    if "fitness" in config.sections()["training"]:
        population = loop.population
        inner = population.inner if isinstance(population, PopulationWrapper) else population
        with naming_the_environment(), loop.seeded(*b"fitness"):
            inner.evaluate(population.members[:1], 1, "confirm", [0])


def resume_run(
    path: PathLike, keywords: Keywords, progress: bool, callbacks: Sequence[Reporter]
) -> Run:
    config = Config.parse_resumed(RunFolder(path).manifest_to_resume(), keywords)
    folder = RunFolder(path, config.ranks)
    if config.manifest.training.start_from:
        config = replace(config, start=read_start(folder.start))
    with folder.locked():
        state = folder.read_checkpoint()
        loop, config = build(config, progress)
        with contextlib.closing(loop.population):
            reporters = [*_named_reporters(config), *callbacks]
            if state is not None:
                restore(state, loop, config, folder)
            del state  # it holds a second copy of the replay
            if (limit := loop.plan.most_steps) and limit < loop.population.steps:
                raise UsageError(
                    f"The run has already taken {loop.population.steps:,} steps. `steps` is the "
                    f"new total, so it cannot be {limit:,}."
                )
            if keywords.seconds and (config.manifest.training.seconds or 0) < loop.seconds:
                raise UsageError(
                    f"The run has already taken {loop.seconds:,.0f} s. `seconds` is the new total, "
                    f"so it cannot be {keywords.seconds}."
                )
            folder.continue_from(loop.generation, config.manifest)
            return _finish(loop, config, folder, progress, reporters)


def _named_reporters(config: Config) -> list[Reporter]:
    named = config.manifest.reporters if config.ranks.is_main else {}
    return [registry().load("reporter", name)(**options or {}) for name, options in named.items()]


def _finish(
    loop: Loop, config: Config, folder: RunFolder, progress: bool, reporters: Sequence[Reporter]
) -> Run:
    """Run the remaining generations, with a checkpoint after each, and score the champion."""
    manifest, saved, is_sharded = config.manifest, None, loop.capabilities.is_sharded

    def save_champion() -> None:
        nonlocal saved
        if loop.champion is not None and loop.champion is not saved:
            folder.save_best(loop.champion.agent, is_sharded)
            saved = loop.champion

    def checkpoint() -> None:
        save_champion()
        folder.save_checkpoint(loop.generation, loop.state_dict, is_sharded)

    loop.history = folder.history(loop.generation)
    if config.ranks.is_main:
        # They close in reverse order, so the display is still there to show the others' failures.
        guarded: list[Reporter] = [ConsoleReporter()] if progress else []
        schedule = ScheduleReporter(folder, manifest.data(), loop.capabilities.pools_experience)
        guarded += [*reporters, schedule, PageReporter(folder)]
        loop.reporters = [folder.journal, *map(Guarded, guarded)]
    with _resumable(folder, manifest), loop.running():
        save_champion()  # a crash may have left one that is newer than the checkpoint
        loop.announce(config.label, manifest.data(), str(folder.path))
        assert manifest.training.score_episodes
        if seconds := manifest.training.seconds:
            loop.run_against(seconds, seconds_so_far())
        first_generation, was_solved = loop.generation, loop.solved
        scores = loop.run_and_score(checkpoint, manifest.training.score_episodes)
        if was_solved and loop.solved and loop.generation == first_generation:
            _log.warning("This run has met its target. To train it further, give a higher one.")
        result: dict[str, Any] = {
            **loop.totals(),
            "score": statistics.fmean(scores),
            "score_std": standard_deviation(scores),
            "score_episodes": len(scores),
            "solved": loop.solved,
            "generations": loop.generation,
            "seed": config.seed,
            "verdict": loop.verdict(),
            **({"measure": loop.measure} if loop.measure else {}),
            **({"caveat": caveat} if (caveat := loop.capabilities.caveat) else {}),
            **({"parts": parts} if (parts := parts_of(average(scores))) else {}),
        }
        loop.report("result", result)
    assert loop.champion
    journal, _ = folder.generations()
    return Run(best=loop.champion.agent, out=folder.path, journal=journal, **result)


def standard_deviation(scores: Sequence[float]) -> float:
    mean = statistics.fmean(scores)
    return statistics.fmean((score - mean) ** 2 for score in scores) ** 0.5


@contextlib.contextmanager
def _resumable(folder: RunFolder, manifest: Manifest) -> Iterator[None]:
    """Say how to go on after any stop. All are safe, since every file is replaced atomically."""

    def stop(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    handles_sigterm = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    )
    if handles_sigterm:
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
        if handles_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
