"""The changes that a challenger can try. They are bold, so that a short trial can show them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from agilerl.hpo.mutations import Record, grow
from agilerl.hpo.ranges import RLParameter
from agilerl.plugins.registry import registry
from agilerl.protocols import Algorithm, Budget, Mutation, MutationSettings

_ORDER = (
    *("more horizon", "more exploration", "less step size", "growth", "less horizon"),
    *("more step size", "more updates"),
)
"""The likeliest cures for an agent that has stalled. All other moves come after them."""
_UNSETTLING = ("more horizon", "more exploration")
"""Cures for a local optimum. A policy that learns only from its own steps hardly leaves one."""


@runtime_checkable
class _HasEffects(Protocol):
    def effects(self) -> Mapping[str, tuple[str, bool]]: ...


@dataclass(frozen=True)
class Move:
    """A mutation that leaves its name in the journal, as `move`."""

    name: str
    kind: str
    mutation: Mutation

    @property
    def wants_fresh_start(self) -> bool:
        return self.name in _UNSETTLING

    def __call__(
        self, agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
    ) -> Record:
        if (record := self.mutation(agent, rng, settings)) is None:
            record = {"skipped": True, "label": "None"}
        return {"kind": self.kind, "label": self.kind, "move": self.name, **record}


@dataclass(frozen=True)
class _Shift:
    """Takes hyperparameters most of the way to one end of their ranges."""

    upward: Mapping[str, bool]

    def __call__(
        self, agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
    ) -> Record:
        changes, fraction = {}, rng.uniform(0.7, 1)
        for name, upward in self.upward.items():
            space, before = agent.search_space()[name], agent.hyperparameters()[name]
            if isinstance(space, RLParameter) and isinstance(before, int | float):
                setattr(agent, name, space.toward(before, upward, fraction))
            elif before is None:
                setattr(agent, name, space.at(rng.random()))
            else:
                setattr(agent, name, space.perturb(before, rng))
            if (after := agent.hyperparameters()[name]) != before:
                changes[name] = [before, after]
        return {"label": "+".join(changes), "changes": changes} if changes else None


def _shifts(agent: Algorithm, groups: Mapping[str, Mapping[str, bool]]) -> list[Move]:
    """For each group, the ways in which it has room to go. True marks what rises with it."""
    space, values, moves = agent.search_space(), agent.hyperparameters(), []

    def has_room(name: str, upward: bool) -> bool:
        bounds, value = space[name], values[name]
        if not isinstance(bounds, RLParameter) or not isinstance(value, int | float):
            return upward  # it has no direction, so one move will do
        return value < bounds.max if upward else value > bounds.min

    for group, rising in groups.items():
        for word, more in (("more", True), ("less", False)):
            ways = {name: rises == more for name, rises in rising.items()}
            if free := {name: up for name, up in ways.items() if has_room(name, up)}:
                moves.append(Move(f"{word} {group}", "rl_hp_mut", _Shift(free)))
    return moves


def doubts(agent: Algorithm, budget: Budget) -> list[Move]:
    """The moves of single hyperparameters whose first values the user doubts."""
    names = budget.try_first if "rl_hp_mut" in budget.mutations else ()
    return _shifts(agent, {name: {name: True} for name in names if name in agent.search_space()})


def remedies(agent: Algorithm, budget: Budget) -> Sequence[Move]:
    """All that the run allows, with the likeliest first."""
    effects = agent.effects() if isinstance(agent, _HasEffects) else {}
    groups: dict[str, dict[str, bool]] = {}
    for name in agent.search_space() if "rl_hp_mut" in budget.mutations else ():
        effect, rises = effects.get(name, (name, True))
        groups.setdefault(effect, {})[name] = rises
    moves = _shifts(agent, groups)
    for name in budget.mutations:
        if name == "arch_mut":
            moves.append(Move("growth", "growth", grow))
        elif name != "rl_hp_mut":
            moves.append(Move(name, name, registry().load("mutation", name)))
    return sorted(moves, key=lambda m: _ORDER.index(m.name) if m.name in _ORDER else len(_ORDER))
