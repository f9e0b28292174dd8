"""From a `Config` to a population, a strategy and a loop. Bad input is refused here."""

import contextlib
import inspect
import logging
import pkgutil
from collections.abc import Callable
from dataclasses import replace

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.devices import resolve_device
from agilerl.envs.randomness import own_randomness
from agilerl.errors import UsageError, refuse_unknown
from agilerl.hpo.evolution import Evolution, MutateCopies
from agilerl.hpo.leader import Leader
from agilerl.hpo.mutations import NO_MUTATION, Mutator
from agilerl.hpo.strategies import MultiFrequency, Schedule, Tournament
from agilerl.plugins.registry import registry
from agilerl.protocols import (
    Budget,
    Capabilities,
    Population,
    Selection,
    Setup,
    Strategy,
    TaskTraits,
    Trainable,
)
from agilerl.reopening import reopening
from agilerl.report.console import ConsoleReporter
from agilerl.runs.manifest import Mutation, TournamentSettings
from agilerl.storage import FORMAT
from agilerl.training.config import Config
from agilerl.training.defaults import make_mutator, widen_ranges
from agilerl.training.device import fault_of
from agilerl.training.fitness import Fitness
from agilerl.training.loop import Loop, Plan
from agilerl.training.parallel import DataParallel
from agilerl.training.ray.population import RayPopulation
from agilerl.training.run_envs import keeping_simulators
from agilerl.training.starting import start_members
from agilerl.training.tasks import evaluation_section, load_task, population_class, trainer_of

_log = logging.getLogger("agilerl")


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
        seed = config.seed if mutation.rand_seed is None else mutation.rand_seed
        evolution = Evolution(strategy, mutator, seed)
        if evolution.starts_alone:
            config = config.resolved(setup, population.resolved())
            config = _start_alone(evolution, population, mutator, config)
        evolution.initialize(population.members, mutation.spread is not False)
        if not evolution.starts_alone:  # its choice of threads follows the members' first changes
            config = config.resolved(setup, population.resolved())
        training = config.manifest.training
        if training.on_workers:
            population = RayPopulation(population, config, make_population)
        elif config.ranks.count > 1 and isinstance(population.members[0], RLAlgorithm):
            population = DataParallel(population, config.ranks)
        undo.pop_all()
    assert training.evo_steps
    plan = Plan(
        steps=training.planned_steps,
        most_steps=training.steps,
        score_episodes=training.score_episodes or 1,
        starts_trained=config.start is not None,
        generation_steps=training.evo_steps * config.first_size,
        episodes=training.eval_episodes,
        target=training.target_score,
        keep_champion=True,
        threads=training.threads or 1,
        seed=[config.seed, config.ranks.index],
        places=training.pop_size,
    )
    measure = TaskTraits.of(setup.task).measure
    if (fitness := setup.manifest["training"].get("fitness")) is not None:
        measure = Fitness(fitness).measure
    if judged := config.manifest.environment.eval_task:
        measure = f"{measure or 'the return'} on the evaluation task, {judged.name}"
    return Loop(population, evolution, plan, task_measure=measure), config


def _start_alone(
    evolution: Evolution, population: Trainable, mutator: Mutator, config: Config
) -> Config:
    members, training = population.members, config.manifest.training
    if "ranges" in config.defaults:
        config = config.with_ranges(widen_ranges(members, config.defaults, config.is_offline))
    try_first = config.manifest.mutation.try_first or ()
    refuse_unknown("searched hyperparameter in try_first", try_first, members[0].search_space())
    assert training.evo_steps
    budget = Budget(
        steps=training.planned_steps,
        generation_steps=training.evo_steps,
        places=training.pop_size,
        pooled=Capabilities.of(population).pools_experience,
        mutations=[
            name for name, weight in mutator.weights.items() if weight and name != NO_MUTATION
        ],
        try_first=try_first,
        fitness_is_return=not {"training.fitness", "environment.eval_task"}
        & config.optional_settings(),
    )
    first = members[0].clone()
    evolution.begin(budget, lambda index: first.clone(index))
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

    given, size = config.task, size or config.first_size
    sections["training"]["pop_size"] = config.first_size
    if (claimant := trainer_of(config.entry, given)) and training.recipe:
        raise UsageError(f"There is no recipe for {claimant.name}. Leave training.recipe out.")
    with reopening(config.manifest.format < FORMAT):
        environment, eval_task = sections["environment"], None
        task = None if given is None else load_task(config.entry, given, environment)
        if "eval_task" in environment:
            own = evaluation_section(environment)
            same = given if own["name"] == environment["name"] else own["name"]
            if not isinstance(judged := objects.get("eval_task", same), str) and not callable(
                judged
            ):
                own |= {"instances": None, "vectorization": "auto"}  # it is already made
            eval_task = load_task(config.entry, judged, own)
        every_row = 10**9 if task is None else None
        episodes = training.score_episodes or every_row or TaskTraits.of(task).episodes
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
            defaults=config.defaults - config.inherited - ({"recipe"} if claimant else set()),
            pooled=config.starts_alone and not training.on_workers,
            eval_task=eval_task,
            is_resumed=config.is_resumed,
            places=training.pop_size if config.starts_alone else None,
        )
        create = population_class(config.entry, given).create
        chosen_for_user = training.device == "auto" and device.type != "cpu" and not accelerator
        if issubclass(config.algorithm, RLAlgorithm):
            config.ranks.refuse_fsdp()
        if chosen_for_user and issubclass(config.algorithm, RLAlgorithm):
            with keeping_simulators():
                population = _create_after_gpu_trial(create, setup)
        else:
            population = create(setup)
    with contextlib.ExitStack() as undo:
        undo.callback(population.close)
        if unheeded := config.optional_settings() - set(Capabilities.of(population).heeds):
            raise UsageError(
                f"{min(unheeded)} has no meaning for {config.entry.name} on this task."
            )
        if config.start:
            start_members(population.members, config.start)
        undo.pop_all()
    return population, setup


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


def _make_strategy(config: Config) -> Strategy | Selection:
    manifest, strategy = config.manifest, _selected_strategy(config)
    if manifest.schedule:
        training, last = manifest.training, max(entry.generation for entry in manifest.schedule)
        assert training.evo_steps
        if (last - 1) * training.evo_steps >= training.planned_steps:
            _log.warning("The steps end before the schedule's last change, in generation %d.", last)
        return Schedule(manifest.data()["schedule"])
    if manifest.mutation.try_first and not config.starts_alone:
        raise UsageError("mutation.try_first applies only when selection is leader.")
    for name in (
        ("hyperparameter_share", "redraw", "spread") if isinstance(strategy, Leader) else ()
    ):
        if getattr(manifest.mutation, name) != getattr(Mutation(), name):
            raise UsageError(f"mutation.{name} does not apply when selection is leader.")
    return strategy


def _selected_strategy(config: Config) -> Strategy | Selection:
    training, settings = config.manifest.training, config.manifest.tournament_selection
    strategy, frequencies = config.objects.get("selection"), config.manifest.multi_frequency
    kind = registry().load("selection", str(training.selection)) if strategy is None else None
    if frequencies and kind is not MultiFrequency:
        raise UsageError("The section multi_frequency applies only when that is the selection.")
    if kind is Tournament:
        rule = Tournament(settings.tournament_size, settings.elitism, settings.turnover)
        return MutateCopies(rule, bool(settings.mutate_all), settings.period or 1)
    if kind:
        options = frequencies.model_dump() if frequencies else {}
        places = inspect.signature(kind).parameters.get("places")
        if places is not None and places.default is places.empty:
            options["places"] = training.pop_size
        strategy = kind(**options)
    if not isinstance(strategy, Strategy | Selection):
        raise UsageError(
            f"selection must be a name, or have a `parents` method or a `propose` method: "
            f"{strategy!r}."
        )
    if settings != TournamentSettings():
        raise UsageError("tournament_selection applies only when selection is tournament.")
    return strategy
