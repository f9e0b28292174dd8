"""From a manifest to its population, in the run's own process or in a worker."""

import logging
import pkgutil
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.base import EvolvableAlgorithm, resolve_device
from agilerl.errors import UsageError
from agilerl.hpo.ranges import range_state
from agilerl.plugins.hooks import TaskEntry
from agilerl.plugins.registry import registry
from agilerl.protocols import Population, Setup
from agilerl.reopening import reopening
from agilerl.runs.manifest import Manifest
from agilerl.storage import FORMAT
from agilerl.training.device import fault_of
from agilerl.training.options import declared_options, with_objects
from agilerl.training.search import search_space

_log = logging.getLogger("agilerl")
_SCORE_EPISODES = 100


def make_population(
    manifest: Manifest, objects: Mapping[str, Any], accelerator: Any = None, size: int | None = None
) -> tuple[Population, Any]:
    """With its task. Defaults are written into `manifest`. `size` counts a worker's members."""
    entry = registry().find("algorithm", str(manifest.algorithm["name"]))
    algorithm = registry().load("algorithm", entry.name)
    schedule = getattr(algorithm, "schedule", EvolvableAlgorithm.schedule)
    defaults = _resolve_schedule(manifest, *schedule)
    environment, training = manifest.environment, manifest.training
    if environment.dataset and (path := Path(environment.dataset).expanduser()).exists():
        environment.dataset = str(path.absolute())  # so that a resume finds it from anywhere
    dataset = objects.get("dataset", environment.dataset)
    if training.conservative is not None and dataset is None:
        raise UsageError("training.conservative has no meaning without a dataset.")
    values, ranges = search_space(algorithm, manifest, offline=dataset is not None)
    manifest.algorithm = {"name": entry.name, **values}
    manifest.mutation.rl_hp_selection = {name: range_state(r) for name, r in ranges.items()}

    directs = training.on_workers and size is None
    device = resolve_device("cpu" if directs else training.device)
    options = {**values, "hp_config": ranges, "device": device}
    options |= {key: objects[key] for key in ("actor_network", "critic_network") if key in objects}
    options |= {"accelerator": accelerator} if accelerator else {}
    data = with_objects(manifest.data(), declared_options(entry.name), objects)
    if network := data["network"] | {k: v for k, v in objects.items() if k == "encoder_cls"}:
        options["net_config"] = network
    given, usual = objects.get("task", environment.name), pkgutil.resolve_name(entry.population)
    with reopening(manifest.format < FORMAT):
        task = load_task(entry, given, data["environment"])
    training.score_episodes = training.score_episodes or episodes_for(task)
    data["training"]["score_episodes"] = training.score_episodes
    size = size or training.pop_size
    share = 0 if directs else size / training.pop_size
    assert training.seed is not None
    setup = Setup(
        algorithm, task, options, size, training.seed, data, dataset, usual, share, defaults
    )
    create, unproven = population_for(entry, given).create, device.type != "cpu" and not accelerator
    with reopening(manifest.format < FORMAT):
        if unproven and training.device == "auto" and issubclass(algorithm, RLAlgorithm):
            return _on_a_sound_device(create, setup), task
        return create(setup), task


def _on_a_sound_device(create: Callable[[Setup], Population], setup: Setup) -> Population:
    at_once = {**setup.manifest, "training": setup.manifest["training"] | {"learning_delay": 0}}
    if (fault := fault_of(lambda: create(replace(setup, manifest=at_once)))) is None:
        return create(setup)
    on_the_cpu = {**setup.agent_options, "device": resolve_device("cpu")}
    population = create(replace(setup, agent_options=on_the_cpu))  # bad input is refused here
    _log.warning(
        'A trial update on the GPU %s, so this run uses the CPU. device="cuda" insists on it.',
        fault,
    )
    return population


def load_task(entry: Any, task: Any, environment: Mapping[str, Any]) -> Any:
    if (folder := environment.get("folder")) and folder not in sys.path:
        sys.path.append(folder)
    loader = claimant.name if (claimant := _claimant(entry, task)) else entry.task_loader
    return registry().load("task_loader", loader)(task, environment)


def episodes_for(task: Any) -> int:
    return getattr(task, "episodes", _SCORE_EPISODES)


def population_for(entry: Any, task: Any) -> Any:
    return pkgutil.resolve_name((_claimant(entry, task) or entry).population)


def _claimant(entry: Any, task: Any) -> TaskEntry | None:
    loaders = (each for _, each in registry().entries("task_loader") if isinstance(each, TaskEntry))
    return next((e for e in loaders if e.instead_of == entry.task_loader and e.claims(task)), None)


def _resolve_schedule(manifest: Manifest, steps: int, evo_steps: int) -> frozenset[str]:
    """Returns the settings that were left out."""
    training = manifest.training
    if training.max_steps:
        training.steps, training.max_steps = training.max_steps * training.pop_size, None
    left_out = frozenset(key for key in ("steps", "evo_steps") if getattr(training, key) is None)
    training.steps = training.steps or steps
    if training.evo_steps is None:
        # The algorithm's own, unless that makes fewer than 5 generations or more than 200.
        own = training.steps // training.pop_size
        training.evo_steps = max(min(evo_steps, -(-own // 5)), own // 200, 1)
    return left_out
