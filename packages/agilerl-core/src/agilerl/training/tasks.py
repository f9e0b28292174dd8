"""Finds the loader and the population for a task, and loads a run's tasks."""

import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

from agilerl.plugins.hooks import AlgorithmEntry, TaskEntry
from agilerl.plugins.registry import registry
from agilerl.protocols import Population

_SHARED = ("folder", "num_envs", "instances", "seeded", "timeout", "max_fault_rate")
"""Settings of the task that hold for the evaluation task too."""


def look_in(folder: object) -> None:
    """For the user's own modules."""
    if folder and folder not in sys.path:
        sys.path.append(str(folder))


def load_task(entry: AlgorithmEntry, task: object, environment: Mapping[str, object]) -> object:
    look_in(environment.get("folder"))
    loader = claimant.name if (claimant := claimant_of(entry, task)) else entry.task_loader
    return registry().load("task_loader", loader)(task, environment)


def population_class(entry: AlgorithmEntry, task: object) -> type[Population]:
    return pkgutil.resolve_name((trainer_of(entry, task) or entry).population)


def trainer_of(entry: AlgorithmEntry, task: object) -> TaskEntry | None:
    """The claimant of this task, if it brings a population of its own."""
    claimant = claimant_of(entry, task)
    return claimant if claimant and claimant.population else None


def claimant_of(entry: AlgorithmEntry, task: object) -> TaskEntry | None:
    """Another plugin's loader that takes over this task, as self-play does for a game."""
    loaders = (e for _, e in registry().entries("task_loader") if isinstance(e, TaskEntry))
    return next((e for e in loaders if e.instead_of == entry.task_loader and e.claims(task)), None)


def evaluation_section(environment: Mapping[str, Any]) -> dict[str, Any]:
    """The `environment` section of the task on which members are judged."""
    if (own := environment.get("eval_task")) is None:
        return dict(environment)
    shared = {key: environment[key] for key in _SHARED if key in environment}
    kind = environment["vectorization"]
    shared["vectorization"] = kind if kind in ("sync", "subprocess", "envpool") else "auto"
    return shared | own
