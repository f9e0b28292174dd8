"""What the checks share: a small run on a `Probe`, and assertions that name a difference."""

import contextlib
import functools
import pkgutil
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.errors import UsageError
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, Trainable
from agilerl.testing.probe import Probe
from agilerl.training.building import build
from agilerl.training.config import Config, Keywords
from agilerl.training.populations import EpisodicPopulation

TrainKeywords = dict[str, Any]
"""Of `agilerl.train`."""

FEW_STEPS = 96
"""Each member's steps in a generation, where learning does not matter."""
_OBSERVATIONS = spaces.Box(-1, 1, (3,))
_ACTIONS = spaces.Discrete(3, start=1), spaces.Box(1, 5, (2,))
_ENV_SETTINGS = {"environment.num_envs": 6, "environment.vectorization": "sync"}


def train_keywords(
    algorithm: str,
    given: TrainKeywords,
    settings: Mapping[str, object] | None = None,
    **defaults: object,
) -> TrainKeywords:
    """Keywords for `train`. The actions are of the first kind that the algorithm takes."""
    if not isinstance(algorithm, str):
        raise UsageError(f"Expected the name of an installed algorithm, not {algorithm!r}.")
    options = {"seed": 0, "device": "cpu", "engine": "plain", **defaults, **given}
    kind = registry().load("algorithm", algorithm)
    observations = options.pop("observation_space", _OBSERVATIONS)
    if (actions := options.pop("action_space", None)) is None:
        try:
            kind(observations, actions := _ACTIONS[0], seed=0)
        except UsageError:
            actions = _ACTIONS[1]
    if issubclass(kind, OffPolicyAlgorithm):
        if kind.needs_dataset or (kind.meant_for_datasets and isinstance(actions, spaces.Box)):
            options["dataset"] = Probe(observations, actions).log()
        elif "target" not in options:  # few updates will do
            options["hyperparameters"] = {"learn_step": 8, **options.get("hyperparameters", {})}
    population = pkgutil.resolve_name(registry().find("algorithm", algorithm).population)
    usual = _ENV_SETTINGS if issubclass(population, EpisodicPopulation) else {}
    settings = {
        **usual,
        "training.evo_steps": FEW_STEPS,
        **(settings or {}),
        **given.get("settings", {}),
    }
    task = functools.partial(Probe, observations, actions)
    if hasattr(kind, "probe_task"):
        task = functools.partial(kind.probe_task, task)
    return options | {"task": task, "settings": settings}


def parsed(algorithm: str, keywords: TrainKeywords) -> Config:
    return Config.parse(algorithm, Keywords.of(keywords))


@contextlib.contextmanager
def untrained(algorithm: str, keywords: TrainKeywords) -> Iterator[Trainable]:
    """A run's population, as it begins."""
    loop, _ = build(parsed(algorithm, keywords))
    with contextlib.closing(loop.population) as population, loop.running():
        yield population


@contextlib.contextmanager
def trained(algorithm: str, keywords: TrainKeywords) -> Iterator[Trainable]:
    """A population after one brief generation."""
    with untrained(algorithm, keywords) as population:
        population.train(FEW_STEPS * len(population.members))
        yield population


def network_objects(keywords: TrainKeywords) -> TrainKeywords:
    """The objects that loading an agent needs again."""
    given = {**keywords, **(keywords.get("network") or {})}
    names = "actor_network", "critic_network", "encoder_cls"
    return {key: given[key] for key in names if not isinstance(given.get(key, ""), str)}


def weights_of(agent: Algorithm) -> dict[str, torch.Tensor]:
    return {name: flat_weights(network) for name, network in agent.networks().items()}


def flat_weights(module: nn.Module) -> torch.Tensor:
    return torch.cat([torch.zeros(0), *(p.detach().flatten().cpu() for p in module.parameters())])


def difference(a: object, b: object) -> str | None:
    """Where two nested values first differ, as in `['networks'][0]`, or None if nowhere."""
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        pairs = [(key, a[key], b[key]) for key in a]
    elif isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
        pairs = list(zip(range(len(a)), a, b, strict=True))
    elif any(isinstance(x, torch.Tensor | np.ndarray | float) for x in (a, b)):
        x, y = (np.asarray(v.cpu() if isinstance(v, torch.Tensor) else v) for v in (a, b))
        return None if np.array_equal(x, y, x.dtype.kind == y.dtype.kind == "f") else ""
    else:
        return None if a == b else ""
    found = ((key, difference(x, y)) for key, x, y in pairs)
    return next((f"[{key!r}]{path}" for key, path in found if path is not None), None)


def require_equal(a: object, b: object, what: str, cause: str = "") -> None:
    path = difference(a, b)
    require(path is None, f"{what}{path} differs. {cause}".strip())


def require(holds: object, failure: str) -> None:
    if not holds:
        raise AssertionError(failure)
