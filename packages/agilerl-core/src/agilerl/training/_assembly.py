"""From a manifest to a loop that is ready to run. All bad input is refused here."""

import contextlib
import pkgutil
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agilerl._errors import UsageError
from agilerl._ranks import Ranks
from agilerl.algorithms.core._member import EvolvableAlgorithm, resolve_device
from agilerl.algorithms.core.registry import _range_state
from agilerl.plugins._hooks import TaskEntry
from agilerl.plugins._registry import registry
from agilerl.protocols import Population, Setup
from agilerl.runs._manifest import Manifest
from agilerl.training._loop import Loop, Plan
from agilerl.training._options import declared_options, with_objects
from agilerl.training._search import make_evolution, search_space

_EVALUATION_EPISODES, _SCORE_EPISODES = 2, 100


def assemble(
    manifest: Manifest, objects: Mapping[str, Any], ranks: Ranks | None = None
) -> tuple[Loop, Manifest]:
    """Also returns the manifest with every default and automatic choice written out."""
    manifest, ranks = manifest.model_copy(deep=True), ranks or Ranks()
    if manifest.training.seed is None:
        manifest.training.seed = ranks.on_main(lambda: secrets.randbelow(2**31))
    for keyword, description in manifest.objects.items():
        if keyword not in objects:
            raise UsageError(
                f"This run's {keyword} is a Python object ({description}), which is not stored as "
                f"data. Pass it again from Python, as {keyword}=..."
            )
    if "name" not in manifest.algorithm:
        raise UsageError("algorithm.name is required.")
    entry = registry().find("algorithm", str(manifest.algorithm["name"]))
    algorithm = registry().load("algorithm", entry.name)
    _resolve_schedule(manifest, *getattr(algorithm, "schedule", EvolvableAlgorithm.schedule))
    environment = manifest.environment
    if environment.dataset and (path := Path(environment.dataset).expanduser()).exists():
        environment.dataset = str(path.absolute())  # so that a resume finds it from anywhere
    dataset = objects.get("dataset", environment.dataset)
    values, ranges = search_space(algorithm, manifest, offline=dataset is not None)
    manifest.algorithm = {"name": entry.name, **values}
    manifest.mutation.rl_hp_selection = {name: _range_state(r) for name, r in ranges.items()}
    evolution = make_evolution(manifest, objects.get("selection"))

    training = manifest.training
    assert training.steps and training.evo_steps and training.seed is not None
    options = {**values, "hp_config": ranges, "device": resolve_device(training.device)}
    options |= {key: objects[key] for key in ("actor_network", "critic_network") if key in objects}
    options |= {"accelerator": ranks.accelerator} if ranks.accelerator else {}
    data = with_objects(manifest.data(), declared_options(entry.name), objects)
    if network := data["network"] | {k: v for k, v in objects.items() if k == "encoder_cls"}:
        options["net_config"] = network
    given, usual = objects.get("task", environment.name), pkgutil.resolve_name(entry.population)
    task = load_task(entry, given, data["environment"])
    training.score_episodes = training.score_episodes or episodes_for(task)
    data["training"]["score_episodes"] = training.score_episodes
    manifest.plugins = {
        name: distribution
        for kind, name in manifest.registered_names()
        if (distribution := registry().provider(kind, name))
    }
    setup = Setup(algorithm, task, options, training.pop_size, training.seed, data, dataset, usual)
    population: Population = population_for(entry, given).create(setup)

    with contextlib.ExitStack() as undo:
        undo.callback(population.close)
        evolution.start(population.members)
        for section, choices in population.resolved().items():
            for key, value in choices.items():
                target = getattr(manifest, section)
                (target if isinstance(target, dict) else vars(target))[key] = value
        undo.pop_all()
    if training.eval_loop:
        training.eval_episodes = training.eval_loop * (environment.num_envs or 1)
    training.eval_loop, training.eval_episodes = (
        None,
        training.eval_episodes or _EVALUATION_EPISODES,
    )
    plan = Plan(
        steps=training.steps,
        generation_steps=training.evo_steps * training.pop_size,
        episodes=training.eval_episodes,
        target=training.target_score,
        keep_champion=True,
        threads=training.threads or 1,
    )
    return Loop(population, evolution, plan, measure=getattr(task, "measure", "")), manifest


def load_task(entry: Any, task: Any, environment: Mapping[str, Any]) -> Any:
    loader = claimant.name if (claimant := _claimant(entry, task)) else entry.task_loader
    return registry().load("task_loader", loader)(task, environment)


def episodes_for(task: Any) -> int:
    return getattr(task, "episodes", _SCORE_EPISODES)


def population_for(entry: Any, task: Any) -> Any:
    return pkgutil.resolve_name((_claimant(entry, task) or entry).population)


def _claimant(entry: Any, task: Any) -> TaskEntry | None:
    loaders = (each for _, each in registry().entries("task_loader") if isinstance(each, TaskEntry))
    return next((e for e in loaders if e.instead_of == entry.task_loader and e.claims(task)), None)


def _resolve_schedule(manifest: Manifest, steps: int, evo_steps: int) -> None:
    training = manifest.training
    if training.max_steps:
        training.steps, training.max_steps = training.max_steps * training.pop_size, None
    training.steps = training.steps or steps
    if training.evo_steps is None:
        # The algorithm's own, unless that makes fewer than 5 generations or more than 200.
        own = training.steps // training.pop_size
        training.evo_steps = max(min(evo_steps, -(-own // 5)), own // 200, 1)
