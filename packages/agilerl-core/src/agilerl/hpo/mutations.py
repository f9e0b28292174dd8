"""The built-in mutations, and the `Mutator` that draws and records them."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from agilerl.errors import UsageError, number, refuse_unknown
from agilerl.modules.base import MutationKind, find_mutations
from agilerl.modules.layers import activation_name
from agilerl.plugins.registry import registry
from agilerl.protocols import DRAW_MUTATION, Algorithm, Mutation, MutationSettings

NO_MUTATION = "no_mut"
DEFAULT_WEIGHTS = {
    NO_MUTATION: 0.0,
    "rl_hp_mut": 0.7,
    "arch_mut": 0.3,
    "params_mut": 0.0,
    "act_mut": 0.0,
}
_GROWTH = 2.5
Record = Mapping[str, object] | None
"""What a mutation changed, for the journal. Its `label` becomes the member's `mut`."""


class Mutator:
    """Applies mutations, by name or drawn by weight, and leaves their record on the member."""

    def __init__(
        self,
        weights: Mapping[str, object] = DEFAULT_WEIGHTS,
        settings: MutationSettings | None = None,
    ) -> None:
        settings = settings or MutationSettings()
        self.weights = {name: number(name, weight, low=0) for name, weight in weights.items()}
        if not any(self.weights.values()):
            raise UsageError("At least one mutation probability must be above 0.")
        if not isinstance(settings.activations, list | tuple) or not settings.activations:
            raise UsageError(f"Expected a list of activations, not {settings.activations!r}.")
        self.settings = dataclasses.replace(
            settings,
            new_layer=number("The share of new layers", settings.new_layer, 0, 1),
            mutation_sd=number("mutation_sd", settings.mutation_sd, low=0),
            activations=tuple(map(activation_name, settings.activations)),
        )
        self._loaded: dict[str, Mutation] = {
            name: registry().load("mutation", name) for name in weights if name != NO_MUTATION
        }

    def mutate(self, agent: Algorithm, rng: np.random.Generator, always: bool = False) -> None:
        """Draw one mutation. `always` rules out "no mutation", if anything else has a weight."""
        names = [name for name, weight in self.weights.items() if weight]
        names = [name for name in names if not (always and name == NO_MUTATION)] or names
        weights = np.array([self.weights[name] for name in names])
        self.apply(names[rng.choice(len(names), p=weights / weights.sum())], agent, rng)

    def apply(self, mutation: str | Mutation, agent: Algorithm, rng: np.random.Generator) -> None:
        if mutation == DRAW_MUTATION:
            self.mutate(agent, rng)
        elif mutation == NO_MUTATION:
            agent.mut, agent.lineage = "None", {**agent.lineage, "mutation": None}
        elif isinstance(mutation, str):
            function = self._loaded.get(mutation) or registry().load("mutation", mutation)
            write_record(agent, mutation, function(agent, rng, self.settings))
        elif callable(mutation):
            kind = getattr(mutation, "__name__", type(mutation).__name__)
            write_record(agent, kind, mutation(agent, rng, self.settings))
        else:
            raise UsageError(f"A mutation must be a name or a function, not {mutation!r}.")

    def spread(self, members: Sequence[Algorithm], rng: np.random.Generator) -> None:
        """Scatter a first generation. Its first member keeps the starting values.

        The others' hyperparameters form a Latin hypercube, and each takes one step in width.
        """
        others = members[1:]
        for name, values in members[0].search_space().items():
            quantiles = (rng.permutation(len(others)) + rng.random(len(others))) / len(others)
            for member, quantile in zip(others, quantiles, strict=True):
                setattr(member, name, values.at(quantile))
        if self.weights.get("arch_mut"):
            # Members are padded to one shape, so one deeper member would slow down all of them.
            only_depth = self.settings.new_layer == 1
            settings = dataclasses.replace(self.settings, new_layer=float(only_depth))
            for member in others:
                write_record(member, "arch_mut", self._loaded["arch_mut"](member, rng, settings))


def write_record(agent: Algorithm, kind: str, change: Record) -> None:
    """Note on the member what a mutation returned."""
    record = {"kind": kind, **({"skipped": True} if change is None else change)}
    label = "None" if change is None else record.pop("label", kind)
    agent.mut = None if label is None else str(label)
    agent.lineage = {**agent.lineage, "mutation": record}


def set_hyperparameters(agent: Algorithm, values: Mapping[str, object]) -> None:
    """Set them, and add the changes to the record of any mutation that came just before."""
    before = agent.hyperparameters()
    refuse_unknown(f"{agent.algo} hyperparameter", values, before)
    for name, value in values.items():
        setattr(agent, name, value)
    after = agent.hyperparameters()
    if not (changed := [name for name in values if after[name] != before[name]]):
        return
    record = agent.lineage["mutation"] or {}
    record, labels = ({}, []) if not record or record.get("skipped") else (record, [agent.mut])
    changes = dict(record.get("changes", {}))
    for name in changed:
        changes[name] = [changes[name][0] if name in changes else before[name], after[name]]
    label = "+".join(filter(None, [*labels, *changed]))
    write_record(agent, "rl_hp_mut", {**record, "label": label, "changes": changes})


def mutate_hyperparameters(
    agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
) -> Record:
    space, before = agent.search_space(), agent.hyperparameters()
    changes: dict[str, list[object]] = {}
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
    kinds = [kind for kind, share in _shares(settings).items() if share]
    for kind in reversed(kinds) if rng.random() < settings.new_layer else kinds:
        methods = methods_of(agent, kind)
        for path in rng.permutation(list(methods)).tolist():
            if (arguments := methods[path](seed=int(rng.integers(2**31)))) is not None:
                return {"label": path.partition(".")[2], "method": path, "arguments": arguments}
    return None


def grow(agent: Algorithm, rng: np.random.Generator, settings: MutationSettings) -> Record:
    """Widen every layer in turn, as far as the bounds allow, or if none has room add layers.

    It stops once the weights have grown by `_GROWTH`. The function stays the same.
    """
    limit, calls = _GROWTH * count_parameters(agent), list[dict[str, object]]()
    for kind in (kind for kind, share in _shares(settings).items() if share):
        methods = {path: m for path, m in methods_of(agent, kind).items() if ".add_" in path}
        while methods and count_parameters(agent) < limit:
            for path, method in list(methods.items()):
                if (arguments := method(seed=int(rng.integers(2**31)))) is None:
                    del methods[path]
                else:
                    calls.append({"method": path, "arguments": arguments})
        if calls:
            return {"kind": "growth", "label": "growth", "architecture": calls}
    return None


def _shares(settings: MutationSettings) -> dict[MutationKind, float]:
    return {"node": 1 - settings.new_layer, "layer": settings.new_layer}


def count_parameters(agent: Algorithm) -> int:
    return sum(p.numel() for network in agent.networks().values() for p in network.parameters())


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


def methods_of(agent: Algorithm, *kinds: MutationKind) -> dict[str, Callable[..., object]]:
    return {
        f"{name}.{path}": method
        for kind in kinds
        for name, network in agent.networks().items()
        for path, method in find_mutations(network, kind).items()
    }
