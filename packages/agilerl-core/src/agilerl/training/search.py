"""From a manifest to what is searched, and how."""

import inspect
import logging
from typing import Any

from agilerl.algorithms.hyperparameter import declared, spellings
from agilerl.errors import UsageError, refuse_unknown, truth
from agilerl.hpo.evolution import NO_MUTATION, Evolution, Mutator
from agilerl.hpo.ranges import Choice
from agilerl.hpo.schedule import Schedule
from agilerl.hpo.selection import Tournament
from agilerl.plugins.registry import registry
from agilerl.protocols import MutationSettings, Selection
from agilerl.runs.manifest import Manifest, TournamentSettings, plain_key

_log = logging.getLogger("agilerl")
_PROBABILITIES = {
    NO_MUTATION: 0.0,
    "rl_hp_mut": 0.7,
    "arch_mut": 0.3,
    "params_mut": 0.0,
    "act_mut": 0.0,
    "new_layer": 0.2,
}


def search_space(
    algorithm: type[Any], manifest: Manifest, offline: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The first member's hyperparameters, and the ranges of those that evolve."""
    fields = declared(algorithm)
    spelling = spellings(algorithm)  # a manifest's keys are in lower case
    given = {spelling.get(k, k): value for k, value in manifest.algorithm.items() if k != "name"}
    for name in ("eps_start", "eps_end", "eps_decay"):
        if (value := getattr(manifest.training, name)) is not None:
            if name in given:
                raise UsageError(f"{name} is given under both algorithm and training.")
            given[name] = value
            setattr(manifest.training, name, None)
    if listed := manifest.mutation.rl_hp_selection:
        listed = {spelling.get(name, name): values for name, values in listed.items()}
    refuse_unknown(f"{algorithm.algo} hyperparameter", {**given, **(listed or {})}, fields)

    if listed is None:
        listed = {k: field.search for k, field in fields.items() if field.search and k not in given}
        idle = getattr(algorithm, "exploration_hyperparameters", ()) if offline else ()
        listed = {name: values for name, values in listed.items() if name not in idle}
    listed = listed | {name: value for name, value in given.items() if fields[name].is_range(value)}
    ranges = {
        name: field.check_range(listed[name]) for name, field in fields.items() if name in listed
    }
    values = {}
    for name, field in fields.items():
        if name in given and not field.is_range(given[name]):
            values[name] = field.check(given[name])
        elif name in ranges and not within(ranges[name], field.default):
            values[name] = field.check(ranges[name].at(0.5))
        else:
            values[name] = field.default
    return values, ranges


def within(values: Any, value: Any) -> bool:
    if isinstance(values, Choice) or value is None:
        return value in getattr(values, "values", ())
    return all(
        values.min <= v <= values.max for v in (value if isinstance(value, list) else [value])
    )


def make_evolution(manifest: Manifest, selection: Any) -> Evolution:
    mutation, training = manifest.mutation, manifest.training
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

    assert training.seed is not None
    seed = training.seed if mutation.rand_seed is None else mutation.rand_seed
    return Evolution(_selection(manifest, selection), mutator, seed, training.pop_size)


def _selection(manifest: Manifest, given: Any) -> Selection:
    training, settings = manifest.training, manifest.tournament_selection
    if given is None:
        training.selection = training.selection or _usual_selection(manifest)
        rule = registry().load("selection", training.selection)
        if rule is Tournament:
            return Tournament(settings.tournament_size, settings.elitism, settings.turnover)
        places = inspect.signature(rule).parameters.get("places")
        given = (
            rule(places=training.pop_size) if places and places.default is places.empty else rule()
        )
    if not isinstance(given, Selection):
        raise UsageError(f"selection must be a name, or have a `parents` method: {given!r}.")
    if settings != TournamentSettings():
        raise UsageError("tournament_selection applies only when selection is tournament.")
    return given


def _usual_selection(manifest: Manifest) -> str:
    """Halving is no quicker on workers, and reaches a target less often with recurrent members."""
    algorithm = registry().load("algorithm", str(manifest.algorithm["name"]))
    hurried = manifest.training.target_score is not None and not manifest.training.on_workers
    sections = (manifest.algorithm, manifest.network)
    recurrent = (truth("recurrent", section.get("recurrent", False)) for section in sections)
    halves = getattr(algorithm, "prefers_halving", False) and hurried and not any(recurrent)
    return "halving" if halves else "tournament"


def make_schedule(manifest: Manifest, algorithm: type[Any]) -> Schedule:
    spelling = spellings(algorithm)
    for change in manifest.schedule or ():
        values = change.hyperparameters.items()
        change.hyperparameters = {spelling.get(plain_key(k), k): value for k, value in values}
    training, last = manifest.training, max(c.generation for c in manifest.schedule or ())
    assert training.steps and training.evo_steps
    if (last - 1) * training.evo_steps >= training.steps:
        _log.warning("The steps end before the schedule's last change, in generation %d.", last)
    return Schedule(manifest.data()["schedule"])
