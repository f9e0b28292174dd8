"""The built-in mutations."""

from typing import Any

import numpy as np
import torch

from agilerl.modules.base import _Kind, _mutations
from agilerl.protocols import Algorithm, MutationSettings

Record = dict[str, Any] | None


def mutate_hyperparameters(
    agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
) -> Record:
    space, before = agent.search_space(), agent.hyperparameters()
    changes: dict[str, list[Any]] = {}
    for name in rng.permutation(list(space)).tolist():
        if changes and rng.random() >= settings.hyperparameter_share:
            continue
        if rng.random() < settings.redraw or before[name] is None:
            setattr(agent, name, space[name].at(rng.random()))
        if getattr(agent, name) == before[name]:
            setattr(agent, name, space[name].perturb(before[name], rng))
        if getattr(agent, name) != before[name]:
            changes[name] = [before[name], getattr(agent, name)]
    return {"label": "+".join(changes), "changes": changes} if changes else None


def mutate_architecture(
    agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
) -> Record:
    """Change depth or width. If the bounds rule one out, and both are allowed, try the other."""
    shares: dict[_Kind, float] = {"layer": settings.new_layer, "node": 1 - settings.new_layer}
    kinds = [kind for kind, share in shares.items() if share]
    for kind in kinds if rng.random() < settings.new_layer else reversed(kinds):
        methods = methods_of(agent, kind)
        for path in rng.permutation(list(methods)).tolist():
            if (arguments := methods[path](seed=int(rng.integers(2**31)))) is not None:
                return {"label": path.partition(".")[2], "method": path, "arguments": arguments}
    return None


def mutate_activation(
    agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
) -> Record:
    methods = methods_of(agent, "activation")
    for activation in rng.permutation(settings.activations).tolist():
        if changed := [path for path, method in methods.items() if method(activation=activation)]:
            return {"label": "act", "activation": activation, "methods": changed}
    return None


@torch.no_grad()
def mutate_weights(
    agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
) -> Record:
    """Add noise to each weight matrix, in proportion to the size of its entries."""
    matrices = [
        parameter
        for network in agent.networks().values()
        for parameter in network.parameters()
        if parameter.ndim > 1 and parameter.requires_grad
    ]
    if not matrices or not settings.mutation_sd:
        return None
    for matrix in matrices:
        noise = torch.from_numpy(rng.standard_normal(matrix.shape)).to(matrix)
        matrix.add_(noise * settings.mutation_sd * matrix.square().mean().sqrt())
    return {"label": "param", "mutation_sd": settings.mutation_sd}


def methods_of(agent: Algorithm, *kinds: _Kind) -> dict[str, Any]:
    return {
        f"{name}.{path}": method
        for kind in kinds
        for name, network in agent.networks().items()
        for path, method in _mutations(network, kind).items()
    }
