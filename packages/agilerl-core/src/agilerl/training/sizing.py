"""Fits a new run to its problem: the algorithm's recipe, and the generations' length."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from agilerl.algorithms.hyperparameter import by_own_names, declared
from agilerl.algorithms.net_config import ENCODER_CHOICES
from agilerl.algorithms.recipes import Problem, Recipe
from agilerl.envs.families import usual_preparation
from agilerl.envs.spaces import HasSpaces
from agilerl.hpo.ranges import range_state
from agilerl.protocols import Setup

_log = logging.getLogger("agilerl")
Choices = dict[str, dict[str, object]]
"""Entries of a manifest, by section."""

_GENERATIONS, _ALONE, _WITH_TARGET, _LONGEST = 12, 40, 48, 100_000
"""Episodes are long on real tasks, so a population, which is ranked in each generation, has few of
them, unless a member's would be longer.
"""
_OWN_NETWORKS = ("net_config", "actor_network", "critic_network")
_SIZES = {"latent_dim", "hidden_size"}


def fit_to_problem(
    setup: Setup, envs: HasSpaces, num_envs: int, also_if_small: bool = False
) -> tuple[Setup, Choices]:
    """The set-up with what follows from the spaces and the budget, and those same choices."""
    training, make = setup.manifest["training"], vars(setup.algorithm).get("recipe")
    spaces = envs.observation_space, envs.action_space
    problem = Problem(*spaces, training["steps"], training["pop_size"], num_envs)
    wanted = training.get("recipe")
    if not (make and "recipe" in setup.defaults) or (
        problem.is_small and not (wanted or also_if_small)
    ):
        return setup, {}

    choices: Choices = {}
    if "evo_steps" in setup.defaults and "schedule" not in setup.manifest:
        usual = _ALONE if problem.members == 1 else _GENERATIONS
        generations = _WITH_TARGET if "target_score" in training else usual
        length = min(-(-problem.steps // (problem.members * generations)), _LONGEST)
        choices["training"] = {"evo_steps": max(length, training["evo_steps"])}
    if wanted or not any(key in setup.agent_options for key in _OWN_NETWORKS):
        setup, chosen = _follow(make(problem), setup)
        choices |= chosen
    else:
        _log.info(
            "The network is your own, so hyperparameters keep their declared defaults. Set "
            "training.recipe to true for those that suit these spaces and this budget."
        )
    shown = [choices.get(section, {}) for section in ("algorithm", "network", "training")]
    environment = setup.manifest["environment"]
    if environment["wrappers"] == usual_preparation({"name": environment["name"]}).get("wrappers"):
        shown.append({"wrappers": environment["wrappers"]})
    if text := ", ".join(map(_listed, filter(None, shown))):
        _log.info("Chosen for these spaces and this budget: %s.", text)
    return setup, choices


def _follow(recipe: Recipe, setup: Setup) -> tuple[Setup, Choices]:
    options, specs = dict(setup.agent_options), declared(setup.algorithm)
    ranges, values = dict(options["hp_config"]), dict[str, object]()
    for name, value in by_own_names(setup.algorithm, recipe.hyperparameters).items():
        if name in setup.defaults:
            values[name] = specs[name].check(value)
    for name, bounds in by_own_names(setup.algorithm, recipe.ranges).items():
        if name in setup.defaults and name in ranges:
            ranges[name] = specs[name].check_range(bounds)
    if any(_is_step_size(name) and name not in {*setup.defaults, *ranges} for name in specs):
        values.pop("anneal_lr", None)  # a step size that the user has fixed stays as it is
    if options.get("rescale") is False:
        values.pop("standardise", None)

    network = options.get("net_config", {})
    if "actor_network" not in options and (network := _merged(recipe.network, network)):
        options["net_config"] = network
    choices: Choices = {
        "algorithm": values,
        "network": network,
        "mutation": {"rl_hp_selection": {name: range_state(r) for name, r in ranges.items()}},
    }
    return replace(setup, agent_options=options | values | {"hp_config": ranges}), choices


def _is_step_size(name: str) -> bool:
    return name.partition("_")[0] == "lr"


def _merged(beneath: Mapping[str, object], given: Mapping[str, object]) -> dict[str, object]:
    """Two descriptions of a network. A size that is given has no use for the other's bounds."""
    dropped: tuple[str, ...] = ("min_", "max_") if given.keys() & _SIZES else ()
    if any(given.get(key) for key in ENCODER_CHOICES) or _has_layers(given.get("encoder_config")):
        dropped += ("encoder_config",)
    result = {key: value for key, value in beneath.items() if not key.startswith(dropped)}
    for key, top in given.items():
        low = result.get(key)
        both = isinstance(low, Mapping) and isinstance(top, Mapping)
        result[key] = _merged(low, top) if both else top  # type: ignore[arg-type]
    return result


def _has_layers(encoder: object) -> bool:
    return isinstance(encoder, Mapping) and any(
        key.endswith("_size") or _has_layers(value) for key, value in encoder.items()
    )


def _listed(settings: Mapping[str, object]) -> str:
    """Without the bounds of mutations, which config.yaml has."""
    return ", ".join(
        f"{name} ({_listed(value)})" if isinstance(value, Mapping) else f"{name}={value}"
        for name, value in settings.items()
        if not name.startswith(("min_", "max_"))
    )
