"""What a run's settings default to: its budget, its search space and its strategy."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from agilerl.algorithms.base import EvolvableAlgorithm
from agilerl.algorithms.hyperparameter import declared, spellings
from agilerl.errors import UsageError, number, refuse_unknown, truth
from agilerl.hpo.mutations import DEFAULT_WEIGHTS, NO_MUTATION, Mutator
from agilerl.hpo.ranges import Choice, RLParameter
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, MutationSettings, OptionalAttributes, StartsAlone
from agilerl.runs.manifest import Manifest, Mutation, Training, plain_key

EPSILON = ("eps_start", "eps_end", "eps_decay")
"""Hyperparameters that AgileRL's manifests give under `training`."""
_PLACES = 4
"""The default population of a strategy that starts alone."""


@dataclass(frozen=True)
class AlgorithmTraits(OptionalAttributes):
    """Class attributes of `EvolvableAlgorithm`, which other algorithms need not have."""

    schedule: tuple[int, int] = EvolvableAlgorithm.schedule
    exploration_hyperparameters: tuple[str, ...] = ()
    try_first: tuple[str, ...] = ()
    prefers_halving: bool = False
    meant_for_datasets: bool = False


def default_budget(
    training: Training, size: int, default_steps: int, default_evo_steps: int
) -> tuple[dict[str, int | None], frozenset[str]]:
    """Changes to `training`, and the settings among them that the user left out.

    `size` is that of the first generation.
    """
    steps = training.max_steps * size if training.max_steps else training.steps
    given = {"steps": steps, "evo_steps": training.evo_steps}
    limit = steps if training.seconds else steps or default_steps
    estimate = (training.estimated_steps or limit or default_steps) if training.seconds else None
    steps = min(filter(None, (limit, estimate)))
    # The algorithm's default, unless that makes fewer than 5 generations or more than 200.
    member_steps = steps // size
    evo_steps = max(min(default_evo_steps, -(-member_steps // 5)), member_steps // 200, 1)
    if training.seconds:  # the plan follows the clock only between generations
        evo_steps, given["steps"] = min(evo_steps, max(member_steps // 20, 1)), steps
    changes = {"steps": limit, "max_steps": None, "evo_steps": training.evo_steps or evo_steps}
    changes["estimated_steps"] = estimate
    return changes, frozenset(name for name, value in given.items() if value is None)


def search_space(
    algorithm: type[Algorithm], manifest: Manifest, offline: bool, inherited: Mapping[str, object]
) -> tuple[dict[str, object], dict[str, RLParameter | Choice], set[str]]:
    """The first member's hyperparameters, the ranges of those that evolve, and those left out."""
    specs, spelling = declared(algorithm), spellings(algorithm)  # a manifest's keys are lower case
    given = {spelling.get(k, k): value for k, value in manifest.algorithm.items() if k != "name"}
    for name in EPSILON:
        if (value := getattr(manifest.training, name)) is not None:
            if name in given:
                raise UsageError(f"{name} is given under both algorithm and training.")
            given[name] = value
    if listed := manifest.mutation.rl_hp_selection:
        listed = {spelling.get(name, name): values for name, values in listed.items()}
    refuse_unknown(f"{algorithm.algo} hyperparameter", {**given, **(listed or {})}, specs)
    unset = specs.keys() - given.keys() - (listed or {}).keys()

    if listed is None:
        unset.add("ranges")
        unused = AlgorithmTraits.of(algorithm).exploration_hyperparameters if offline else ()
        listed = {k: s.search for k, s in specs.items() if s.search and k not in (*given, *unused)}
    listed = listed | {name: value for name, value in given.items() if specs[name].is_range(value)}
    ranges = {name: specs[name].check_range(listed[name]) for name in specs if name in listed}
    values = {}
    for name, spec in specs.items():
        if name in given and not spec.is_range(given[name]):
            values[name] = spec.check(given[name])
        elif name in inherited and name in unset:
            values[name] = spec.check(inherited[name])
        elif name in ranges and spec.default not in ranges[name]:
            values[name] = spec.check(ranges[name].at(0.5))
        else:
            values[name] = spec.default
    return values, ranges, unset


def widen_ranges(
    members: Sequence[Algorithm], left_out: Collection[str], offline: bool
) -> dict[str, RLParameter | Choice]:
    """Give the members the `wide` range of each hyperparameter that the user has left out."""
    first, ranges = members[0], dict[str, RLParameter | Choice]()
    unused = AlgorithmTraits.of(type(first)).exploration_hyperparameters if offline else ()
    specs, values = declared(type(first)), first.hyperparameters()
    for name, spec in specs.items():
        if spec.wide and values[name] and name in left_out and name not in unused:
            ranges[name] = spec.wide_range(values[name])
    space = first.search_space() | ranges
    in_order = {name: space[name] for name in specs if name in space}
    for member in members if ranges else ():
        member.hp_config = in_order  # type: ignore[attr-defined]
    return ranges


def starts_alone(manifest: Manifest, objects: Mapping[str, object]) -> bool:
    if manifest.schedule:
        return False
    if "selection" in objects:
        return isinstance(objects["selection"], StartsAlone)
    kind = (name := manifest.training.selection) and registry().load("selection", name)
    return isinstance(kind, type) and issubclass(kind, StartsAlone)


def with_strategy(manifest: Manifest, objects: Mapping[str, object]) -> Manifest:
    """For a new run, as the user gave it. Settings that belong to a population imply one."""
    training, given = manifest.training, manifest.training.model_fields_set
    if not training.selection and "selection" not in objects:
        of_a_population = (
            training.pop_size > 1 and given & {"pop_size", "max_steps"},
            training.on_workers,
            manifest.schedule,
            manifest.mutation.model_fields_set - {"rl_hp_selection", "rand_seed", "try_first"},
        )
        if "tournament_selection" in manifest.model_fields_set:
            manifest = manifest.updated(training={"selection": "tournament"})
        elif manifest.multi_frequency:
            manifest = manifest.updated(training={"selection": "multi_frequency"})
        elif not any(of_a_population):
            manifest = manifest.updated(training={"selection": "leader"})
    if "pop_size" not in given and starts_alone(manifest, objects):
        manifest = manifest.updated(training={"pop_size": max(_PLACES, training.workers or 0)})
    return manifest


def with_current_doubts(manifest: Manifest, objects: Mapping[str, object]) -> Manifest:
    """For a manifest that a run wrote. Its `try_first` follows changes to the search."""
    searched = manifest.mutation.rl_hp_selection or {}
    kept = [name for name in manifest.mutation.try_first or () if plain_key(name) in searched]
    is_used = manifest.mutation.try_first is not None and starts_alone(manifest, objects)
    return manifest.updated(mutation={"try_first": kept if is_used else None})


def with_search_defaults(manifest: Manifest, objects: Mapping[str, object]) -> Manifest:
    """With the mutations' probabilities, the selection rule, and the plugins that provide them."""
    mutator, selection = make_mutator(manifest.mutation), manifest.training.selection
    if "selection" not in objects:
        selection = selection or _default_selection(manifest)
    manifest = manifest.updated(
        training={"selection": selection},
        mutation={"probabilities": mutator.weights | {"new_layer": mutator.settings.new_layer}},
    )
    name = registry().find("algorithm", str(manifest.algorithm["name"])).name
    names = manifest.updated(algorithm={"name": name}).registered_names()
    providers = {name: registry().provider(kind, name) for kind, name in names}
    return manifest.model_copy(update={"plugins": {k: v for k, v in providers.items() if v}})


def make_mutator(section: Mutation) -> Mutator:
    """Once any probability is given, those left out are zero."""
    weights = dict(section.probabilities)
    new_layer = weights.pop("new_layer", MutationSettings.new_layer)
    known = [entry.name for _, entry in registry().entries("mutation")]
    refuse_unknown("mutation", weights, [NO_MUTATION, "new_layer", *known])
    settings = MutationSettings(
        number("The share of new layers", new_layer, 0, 1),
        section.mutation_sd,
        section.activation_selection,
        section.hyperparameter_share,
        section.redraw,
    )
    return Mutator(weights or DEFAULT_WEIGHTS, settings)


def _default_selection(manifest: Manifest) -> str:
    """Halving is no quicker on workers, and reaches a target less often with recurrent members."""
    algorithm = registry().load("algorithm", str(manifest.algorithm["name"]))
    training, sections = manifest.training, (manifest.algorithm, manifest.network)
    halving = (
        AlgorithmTraits.of(algorithm).prefers_halving
        and training.target_score is not None
        and not training.on_workers
        and not any(truth("recurrent", section.get("recurrent", False)) for section in sections)
    )
    return "halving" if halving else "tournament"
