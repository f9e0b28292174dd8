"""From a manifest to a loop that is ready to run. All bad input is refused here."""

import contextlib
import pkgutil
import secrets
from collections.abc import Mapping
from typing import Any

from agilerl._errors import UsageError, refuse_unknown
from agilerl.algorithms.core._hyperparameter import declared
from agilerl.algorithms.core._member import resolve_device
from agilerl.algorithms.core.registry import Choice, _range_state
from agilerl.hpo._evolution import NO_MUTATION, Evolution, Mutator
from agilerl.hpo._selection import Tournament
from agilerl.plugins._registry import registry
from agilerl.protocols import MutationSettings, Population, Selection, Setup
from agilerl.runs._manifest import Manifest, TournamentSettings
from agilerl.training._loop import Loop, Plan

_STEPS = 400_000
_EVALUATION_EPISODES = 2
_PROBABILITIES = {
    NO_MUTATION: 0.0,
    "rl_hp_mut": 0.7,
    "arch_mut": 0.3,
    "params_mut": 0.0,
    "act_mut": 0.0,
    "new_layer": 0.2,
}


def assemble(manifest: Manifest, objects: Mapping[str, Any]) -> tuple[Loop, Manifest]:
    """Also returns the manifest with every default and automatic choice written out."""
    manifest = manifest.model_copy(deep=True)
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
    _resolve_schedule(manifest)
    values, ranges = _search(algorithm, manifest)
    manifest.algorithm = {"name": entry.name, **values}
    manifest.mutation.rl_hp_selection = {name: _range_state(r) for name, r in ranges.items()}
    evolution = _evolution(manifest, objects.get("selection"))

    training = manifest.training
    assert training.steps and training.evo_steps and training.eval_episodes
    assert training.seed is not None
    options = {**values, "hp_config": ranges, "device": resolve_device(training.device)}
    if manifest.network:
        options["net_config"] = manifest.network
    if "actor_network" in objects:
        options["actor_network"] = objects["actor_network"]
    task = load_task(entry, objects.get("task", manifest.environment.name), manifest)
    setup = Setup(algorithm, task, options, training.pop_size, training.seed, manifest.data())
    population: Population = pkgutil.resolve_name(entry.population).create(setup)

    with contextlib.ExitStack() as undo:
        undo.callback(population.close)
        evolution.start(population.members)
        training.threads = training.threads or population.resolved()["training"].get("threads", 1)
        for section, choices in population.resolved().items():
            for key, value in choices.items():
                if key != "threads":
                    setattr(getattr(manifest, section), key, value)
        undo.pop_all()
    plan = Plan(
        steps=training.steps,
        generation_steps=training.evo_steps * training.pop_size,
        episodes=training.eval_episodes,
        target=training.target_score,
        keep_champion=True,
        threads=training.threads or 1,
    )
    return Loop(population, evolution, plan), manifest


def load_task(entry: Any, task: Any, manifest: Manifest | None) -> Any:
    environment = manifest.data()["environment"] if manifest else {}
    return registry().load("task_loader", entry.task_loader)(task, environment)


def _resolve_schedule(manifest: Manifest) -> None:
    training = manifest.training
    if training.max_steps:
        training.steps, training.max_steps = training.max_steps * training.pop_size, None
    if training.eval_loop:
        training.eval_episodes = training.eval_loop * manifest.environment.num_envs
        training.eval_loop = None
    training.steps = training.steps or _STEPS
    training.eval_episodes = training.eval_episodes or _EVALUATION_EPISODES
    if training.evo_steps is None:
        # 2,000 steps each, unless that makes fewer than 5 generations or more than 200.
        own = training.steps // training.pop_size
        training.evo_steps = max(min(2000, -(-own // 5)), own // 200, 1)
    if training.seed is None:
        training.seed = secrets.randbelow(2**31)


def _search(algorithm: type[Any], manifest: Manifest) -> tuple[dict[str, Any], dict[str, Any]]:
    """The first member's hyperparameters, and the ranges of those that evolve."""
    fields = declared(algorithm)
    given = {name: value for name, value in manifest.algorithm.items() if name != "name"}
    for name in ("eps_start", "eps_end", "eps_decay"):
        if (value := getattr(manifest.training, name)) is not None:
            if name in given:
                raise UsageError(f"{name} is given under both algorithm and training.")
            given[name] = value
            setattr(manifest.training, name, None)
    listed = manifest.mutation.rl_hp_selection
    refuse_unknown(f"{algorithm.algo} hyperparameter", {**given, **(listed or {})}, fields)

    if listed is None:
        listed = {k: field.search for k, field in fields.items() if field.search and k not in given}
    listed = listed | {
        name: value for name, value in given.items() if fields[name]._is_range(value)
    }
    ranges = {
        name: field._check_range(listed[name]) for name, field in fields.items() if name in listed
    }
    values = {}
    for name, field in fields.items():
        if name in given and not field._is_range(given[name]):
            values[name] = field._check(given[name])
        elif name in ranges and not _contains(ranges[name], field.default):
            values[name] = field._check(ranges[name].at(0.5))
        else:
            values[name] = field.default
    return values, ranges


def _contains(values: Any, value: Any) -> bool:
    if isinstance(values, Choice):
        return value in values.values
    return all(
        values.min <= v <= values.max for v in (value if isinstance(value, list) else [value])
    )


def _evolution(manifest: Manifest, selection: Any) -> Evolution:
    mutation, tournament = manifest.mutation, manifest.tournament_selection
    # Given any probability, those left out are zero.
    weights = dict(mutation.probabilities)
    new_layer = weights.pop("new_layer", _PROBABILITIES["new_layer"])
    weights = weights or {k: v for k, v in _PROBABILITIES.items() if k != "new_layer"}
    known = [entry.name for _, entry in registry().entries("mutation")]
    refuse_unknown("mutation", weights, [NO_MUTATION, "new_layer", *known])
    settings = MutationSettings(
        new_layer,
        mutation.mutation_sd,
        mutation.activation_selection,
        mutation.hyperparameter_share,
        mutation.redraw,
    )
    mutator = Mutator(weights, settings)
    mutation.probabilities = mutator.weights | {"new_layer": mutator.settings.new_layer}

    if selection is None:
        rule = registry().load("selection", manifest.training.selection)
        is_tournament = rule is Tournament
        selection = (
            rule(tournament.tournament_size, tournament.elitism, tournament.turnover)
            if is_tournament
            else rule()
        )
    else:
        is_tournament = False
    if not isinstance(selection, Selection):
        raise UsageError(f"selection must be a name, or have a `parents` method: {selection!r}.")
    if not is_tournament and tournament != TournamentSettings():
        raise UsageError("tournament_selection applies only when selection is tournament.")
    assert manifest.training.seed is not None
    seed = manifest.training.seed if mutation.rand_seed is None else mutation.rand_seed
    return Evolution(selection, mutator, seed)
