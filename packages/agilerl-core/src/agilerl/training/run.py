"""From a `Config` to a finished `Run`: builds the population and the loop, and runs it in a folder.

All bad input is refused before the folder is touched.
"""

import contextlib
import functools
import inspect
import logging
import pkgutil
import signal
import statistics
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.base import resolve_device
from agilerl.envs.checks import naming_the_environment
from agilerl.envs.randomness import own_randomness
from agilerl.errors import UsageError, refuse_unknown
from agilerl.hpo.evolution import Evolution
from agilerl.hpo.leader import Leader
from agilerl.hpo.mutations import NO_MUTATION, Mutator
from agilerl.hpo.strategies import Schedule, Tournament
from agilerl.plugins.hooks import AlgorithmEntry, TaskEntry
from agilerl.plugins.registry import registry
from agilerl.protocols import (
    Budget,
    Capabilities,
    Population,
    Reporter,
    Selection,
    Setup,
    StartsAlone,
    Strategy,
    TaskTraits,
    Trainable,
    average,
    parts_of,
)
from agilerl.redaction import without_secrets
from agilerl.reopening import reopening
from agilerl.report.console import ConsoleReporter
from agilerl.report.guard import Guarded
from agilerl.report.page import PageReporter
from agilerl.report.schedule import ScheduleReporter
from agilerl.runs.folder import RunFolder
from agilerl.runs.history import flat_rows
from agilerl.runs.journal import GenerationRow
from agilerl.runs.manifest import Manifest, Mutation, TournamentSettings
from agilerl.storage import FORMAT, PathLike
from agilerl.training.config import Config
from agilerl.training.defaults import make_mutator, widen_ranges
from agilerl.training.device import fault_of
from agilerl.training.loop import Loop, Plan
from agilerl.training.parallel import DataParallel
from agilerl.training.ray.population import RayPopulation
from agilerl.training.resuming import restore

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

    @functools.cached_property
    def history(self) -> list[dict[str, Any]]:
        """A flat row for each member in each generation, as `pandas.DataFrame` takes them."""
        return flat_rows(self.journal)


def start_run(
    config: Config, out: PathLike | None, progress: bool, callbacks: Sequence[Reporter]
) -> Run:
    folder = None if out is None else RunFolder(out, config.ranks)
    if folder:
        folder.refuse_if_taken()  # before the slow part
    loop, config = build(config, progress)
    with contextlib.closing(loop.population):
        reporters = [*_named_reporters(config), *callbacks]
        label = without_secrets(f"{config.entry.name} {config.manifest.environment.name}")
        folder = folder or RunFolder.claim(label, config.ranks)
        with folder.locked():
            folder.refuse_if_taken()  # another run may have begun meanwhile
            folder.write_manifest(config.manifest)
            return _finish(loop, config, folder, progress, reporters)


def resume_run(
    config: Config, path: PathLike, progress: bool, callbacks: Sequence[Reporter]
) -> Run:
    folder = RunFolder(path, config.ranks)
    with folder.locked():
        state = folder.read_checkpoint()
        loop, config = build(config, progress)
        with contextlib.closing(loop.population):
            reporters = [*_named_reporters(config), *callbacks]
            if state is not None:
                restore(state, loop, config, folder)
            del state  # it holds a second copy of the replay
            if loop.plan.steps < loop.population.steps:
                raise UsageError(
                    f"The run has already taken {loop.population.steps:,} steps. `steps` is the "
                    f"new total, so it cannot be {loop.plan.steps:,}."
                )
            folder.continue_from(loop.generation, config.manifest)
            return _finish(loop, config, folder, progress, reporters)


# Building


def build(config: Config, progress: bool = False) -> tuple[Loop, Config]:
    """A loop that is ready to run, and the resolved configuration."""
    with contextlib.ExitStack() as display, contextlib.ExitStack() as undo:
        if progress and config.ranks.is_main:  # to show what a population logs about its data
            display.callback(ConsoleReporter().close)
        strategy = _make_strategy(config)
        population: Trainable
        with own_randomness([config.seed, *b"build"]):
            population, setup = make_population(config)
        undo.callback(population.close)
        mutation = config.manifest.mutation
        mutator = make_mutator(mutation)
        if isinstance(strategy, StartsAlone):
            config = config.resolved(setup, population.resolved())
            config = _start_alone(strategy, population, mutator, config)
        seed = config.seed if mutation.rand_seed is None else mutation.rand_seed
        evolution = Evolution(strategy, mutator, seed)
        evolution.initialize(population.members)
        if not evolution.starts_alone:  # its choice of threads follows the members' first changes
            config = config.resolved(setup, population.resolved())
        training = config.manifest.training
        if training.on_workers:
            population = RayPopulation(population, config, make_population)
        elif config.ranks.count > 1 and isinstance(population.members[0], RLAlgorithm):
            population = DataParallel(population, config.ranks)
        undo.pop_all()
    assert training.steps and training.evo_steps
    plan = Plan(
        steps=training.steps,
        generation_steps=training.evo_steps * config.first_size,
        episodes=training.eval_episodes,
        target=training.target_score,
        keep_champion=True,
        threads=training.threads or 1,
        seed=[config.seed, config.ranks.index],
        places=training.pop_size,
    )
    return Loop(population, evolution, plan, task_measure=TaskTraits.of(setup.task).measure), config


def _start_alone(
    strategy: StartsAlone, population: Trainable, mutator: Mutator, config: Config
) -> Config:
    members, training = population.members, config.manifest.training
    if "ranges" in config.defaults:
        config = config.with_ranges(widen_ranges(members, config.defaults, config.is_offline))
    try_first = config.manifest.mutation.try_first or ()
    refuse_unknown("searched hyperparameter in try_first", try_first, members[0].search_space())
    assert training.steps and training.evo_steps
    budget = Budget(
        steps=training.steps,
        generation_steps=training.evo_steps,
        places=training.pop_size,
        pooled=Capabilities.of(population).pools_experience,
        mutations=[
            name for name, weight in mutator.weights.items() if weight and name != NO_MUTATION
        ],
        try_first=try_first,
    )
    first = members[0].clone()
    # A closure cannot be pickled, so a strategy that keeps it has no state for that.
    strategy.begin(budget, lambda index: first.clone(index))
    return config


def make_population(config: Config, size: int | None = None) -> tuple[Population, Setup]:
    """`size` is the number of members on a worker."""
    training, objects, sections = config.manifest.training, config.objects, config.sections()
    directs_workers = training.on_workers and size is None
    device = resolve_device("cpu" if directs_workers else training.device)
    options = {**config.hyperparameters, "hp_config": dict(config.ranges), "device": device}
    options |= {key: objects[key] for key in ("actor_network", "critic_network") if key in objects}
    if accelerator := config.ranks.accelerator:
        options["accelerator"] = accelerator
    if network := sections["network"] | {k: v for k, v in objects.items() if k == "encoder_cls"}:
        options["net_config"] = network

    given, size = objects.get("task", config.manifest.environment.name), size or config.first_size
    sections["training"]["pop_size"] = config.first_size
    if (claimant := _claimant(config.entry, given)) and training.recipe:
        raise UsageError(f"There is no recipe for {claimant.name}. Leave training.recipe out.")
    with reopening(config.manifest.format < FORMAT):
        task = load_task(config.entry, given, sections["environment"])
        episodes = training.score_episodes or TaskTraits.of(task).episodes
        sections["training"]["score_episodes"] = episodes
        setup = Setup(
            algorithm=config.algorithm,
            task=task,
            agent_options=options,
            size=size,
            seed=config.seed,
            manifest=sections,
            dataset=objects.get("dataset", config.manifest.environment.dataset),
            usual_population=pkgutil.resolve_name(config.entry.population),
            share=0 if directs_workers else size / config.first_size,
            defaults=config.defaults - ({"recipe"} if claimant else set()),
            pooled=config.starts_alone and not training.on_workers,
        )
        create = population_class(config.entry, given).create
        chosen_for_user = training.device == "auto" and device.type != "cpu" and not accelerator
        if chosen_for_user and issubclass(config.algorithm, RLAlgorithm):
            return _create_after_gpu_trial(create, setup), setup
        return create(setup), setup


def _create_after_gpu_trial(create: Callable[[Setup], Population], setup: Setup) -> Population:
    no_delay = {**setup.manifest, "training": setup.manifest["training"] | {"learning_delay": 0}}
    if (fault := fault_of(lambda: create(replace(setup, manifest=no_delay)))) is None:
        return create(setup)
    on_cpu = {**setup.agent_options, "device": resolve_device("cpu")}
    population = create(replace(setup, agent_options=on_cpu))  # bad input is refused here
    _log.warning(
        'A trial update on the GPU %s, so this run uses the CPU. device="cuda" insists on it.',
        fault,
    )
    return population


def load_task(entry: AlgorithmEntry, task: object, environment: Mapping[str, object]) -> object:
    if (folder := environment.get("folder")) and folder not in sys.path:
        sys.path.append(str(folder))
    loader = claimant.name if (claimant := _claimant(entry, task)) else entry.task_loader
    return registry().load("task_loader", loader)(task, environment)


def population_class(entry: AlgorithmEntry, task: object) -> type[Population]:
    return pkgutil.resolve_name((_claimant(entry, task) or entry).population)


def _claimant(entry: AlgorithmEntry, task: object) -> TaskEntry | None:
    """Another plugin's loader that takes over this task, as self-play does for a game."""
    loaders = (e for _, e in registry().entries("task_loader") if isinstance(e, TaskEntry))
    return next((e for e in loaders if e.instead_of == entry.task_loader and e.claims(task)), None)


def _make_strategy(config: Config) -> Strategy | Selection:
    manifest, strategy = config.manifest, _selected_strategy(config)
    if manifest.schedule:
        training, last = manifest.training, max(entry.generation for entry in manifest.schedule)
        assert training.steps and training.evo_steps
        if (last - 1) * training.evo_steps >= training.steps:
            _log.warning("The steps end before the schedule's last change, in generation %d.", last)
        return Schedule(manifest.data()["schedule"])
    if manifest.mutation.try_first and not config.starts_alone:
        raise UsageError("mutation.try_first applies only when selection is leader.")
    for name in ("hyperparameter_share", "redraw") if isinstance(strategy, Leader) else ():
        if getattr(manifest.mutation, name) != getattr(Mutation(), name):
            raise UsageError(f"mutation.{name} does not apply when selection is leader.")
    return strategy


def _selected_strategy(config: Config) -> Strategy | Selection:
    training, settings = config.manifest.training, config.manifest.tournament_selection
    if (strategy := config.objects.get("selection")) is None:
        kind = registry().load("selection", str(training.selection))
        if kind is Tournament:
            return Tournament(settings.tournament_size, settings.elitism, settings.turnover)
        places = inspect.signature(kind).parameters.get("places")
        needs_places = places is not None and places.default is places.empty
        strategy = kind(places=training.pop_size) if needs_places else kind()
    if not isinstance(strategy, Strategy | Selection):
        raise UsageError(
            f"selection must be a name, or have a `parents` method or a `propose` method: "
            f"{strategy!r}."
        )
    if settings != TournamentSettings():
        raise UsageError("tournament_selection applies only when selection is tournament.")
    return strategy


def _named_reporters(config: Config) -> list[Reporter]:
    named = config.manifest.reporters if config.ranks.is_main else {}
    return [registry().load("reporter", name)(**options or {}) for name, options in named.items()]


# Running


def _finish(
    loop: Loop, config: Config, folder: RunFolder, progress: bool, reporters: Sequence[Reporter]
) -> Run:
    """Run the remaining generations, with a checkpoint after each, and score the champion."""
    manifest, saved = config.manifest, None

    def save_champion() -> None:
        nonlocal saved
        if loop.champion is not None and loop.champion is not saved:
            folder.save_best(loop.champion.agent)
            saved = loop.champion

    def checkpoint() -> None:
        save_champion()
        folder.save_checkpoint(loop.generation, loop.state_dict)

    loop.history = folder.history(loop.generation)
    if config.ranks.is_main:
        # They close in reverse order, so the display is still there to show the others' failures.
        guarded: list[Reporter] = [ConsoleReporter()] if progress else []
        schedule = ScheduleReporter(folder, manifest.data(), loop.capabilities.pools_experience)
        guarded += [*reporters, schedule, PageReporter(folder)]
        loop.reporters = [folder.journal, *map(Guarded, guarded)]
    with _resumable(folder, manifest), loop.running():
        save_champion()  # a crash may have left one that is newer than the checkpoint
        loop.announce(manifest.environment.name, manifest.data(), str(folder.path))
        assert manifest.training.score_episodes
        first_generation, was_solved = loop.generation, loop.solved
        scores = loop.run_and_score(checkpoint, manifest.training.score_episodes)
        if was_solved and loop.solved and loop.generation == first_generation:
            _log.warning("This run has met its target. To train it further, give a higher one.")
        result: dict[str, Any] = {
            **loop.totals(),
            "score": statistics.fmean(scores),
            "score_std": standard_deviation(scores),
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
