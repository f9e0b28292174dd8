"""From one generation's members to the next one's."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agilerl.errors import UsageError, number
from agilerl.hpo.rule_state import RuleState
from agilerl.modules.layers import activation_name
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, Mutation, MutationSettings, Selection

NO_MUTATION = "no_mut"


class Mutator:
    """Draws one registered mutation by weight, applies it, and leaves its record on the member."""

    def __init__(self, weights: Mapping[str, Any], settings: MutationSettings) -> None:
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
        self._kinds: dict[str, Mutation] = {
            name: registry().load("mutation", name) for name in weights if name != NO_MUTATION
        }

    def mutate(self, agent: Algorithm, rng: np.random.Generator, always: bool = False) -> None:
        """`always` leaves out the chance of no mutation, if anything else has a chance."""
        names = [name for name, weight in self.weights.items() if weight]
        names = [name for name in names if not (always and name == NO_MUTATION)] or names
        weights = np.array([self.weights[name] for name in names])
        name = names[rng.choice(len(names), p=weights / weights.sum())]
        self._apply(name, agent, rng, self.settings)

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
            # Padded to one shape, all members would pay for the deepest before it has earned that.
            only_depth = self.settings.new_layer == 1
            settings = dataclasses.replace(self.settings, new_layer=float(only_depth))
            for member in others:
                self._apply("arch_mut", member, rng, settings)

    def _apply(
        self, name: str, agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
    ) -> None:
        agent.mut, record = "None", None
        if name != NO_MUTATION:
            change = self._kinds[name](agent, rng, settings)
            record = {"kind": name, **({"skipped": True} if change is None else change)}
            agent.mut = "None" if change is None else record.pop("label", name)
        agent.lineage = {**agent.lineage, "mutation": record}


def offspring(members: Sequence[Algorithm], parents: Sequence[int], taken: int = 0) -> list[Any]:
    """A copy of each parent. The first copy of a member keeps its index.

    Others get new ones, which are above the members' own and at least `taken`.
    """
    newest = max(taken - 1, *(member.index for member in members))
    children = []
    for place, parent in enumerate(parents):
        if parent in parents[:place]:
            newest += 1
            children.append(members[parent].clone(newest))
        else:
            children.append(members[parent].clone())
            children[-1].lineage = {"parent": members[parent].index, "mutation": None}
            children[-1].mut = None
    return children


@dataclasses.dataclass
class Evolution:
    """Its random draws depend on the seed and the generation alone."""

    selection: Selection
    mutator: Mutator
    seed: int
    places: int
    """The size of the first generation, which no other exceeds."""

    def __post_init__(self) -> None:
        rule = RuleState(self.selection)
        self.state_dict, self.load_state_dict = rule.save, rule.restore

    def start(self, members: Sequence[Algorithm]) -> None:
        if len(members) > 1:
            self.mutator.spread(members, self._rng(0))

    def __call__(self, members: list[Any], generation: int) -> list[Any]:
        rng = self._rng(generation)
        parents = [int(parent) for parent in self.selection.parents(members, rng)]
        if not 0 < len(parents) <= self.places or not all(0 <= p < len(members) for p in parents):
            raise UsageError(
                f"The selection rule must name one of the {len(members)} members for each of 1 to "
                f"{self.places} places, but gave {parents}."
            )
        # Those that a smaller generation has dropped may have had the highest indices.
        taken = generation * self.places if len(members) < self.places else 0
        children = offspring(members, parents, taken)
        for place, child in enumerate(children):
            if parents[place] in parents[:place]:
                self.mutator.mutate(child, rng)
        return children

    def _rng(self, generation: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, *b"evolve", generation])
