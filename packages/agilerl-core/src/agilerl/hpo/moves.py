"""The changes that a challenger can try. They are bold, so that a short trial can show them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from agilerl.hpo.mutations import Record, grow
from agilerl.hpo.ranges import Choice, RLParameter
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
    """Takes hyperparameters most of the way to the upper or the lower end of their ranges."""

    upward: Mapping[str, bool]

    def __call__(
        self, agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
    ) -> Record:
        ranges, fraction = _ordered_ranges(agent), rng.uniform(0.7, 1)
        ways = self.upward.items()
        return _change(
            agent, {k: ranges[k].toward(getattr(agent, k), up, fraction) for k, up in ways}
        )


@dataclass(frozen=True)
class _Switch:
    """Gives a hyperparameter another value: this one, or else any."""

    name: str
    value: object = None

    def __call__(
        self, agent: Algorithm, rng: np.random.Generator, settings: MutationSettings
    ) -> Record:
        space, before, value = (
            agent.search_space()[self.name],
            getattr(agent, self.name),
            self.value,
        )
        if not isinstance(space, Choice):
            value = space.at(rng.random()) if before is None else space.perturb(before, rng)
        return _change(agent, {self.name: value})


def _change(agent: Algorithm, values: Mapping[str, object]) -> Record:
    before = agent.hyperparameters()
    for name, value in values.items():
        setattr(agent, name, value)
    changes = {k: [before[k], v] for k, v in agent.hyperparameters().items() if v != before[k]}
    return {"label": "+".join(changes), "changes": changes} if changes else None


def _ordered_ranges(agent: Algorithm) -> dict[str, RLParameter]:
    """Those in which the agent's value can go up or down."""
    values, space = agent.hyperparameters(), agent.search_space().items()
    numeric = {name for name, value in values.items() if isinstance(value, int | float)}
    return {k: bounds for k, bounds in space if isinstance(bounds, RLParameter) and k in numeric}


def _hyperparameter_moves(
    agent: Algorithm, names: Iterable[str], effects: Mapping[str, tuple[str, bool]]
) -> list[Move]:
    """Those with one effect move together, in each way in which any has room."""
    space, ranges, values = agent.search_space(), _ordered_ranges(agent), agent.hyperparameters()
    shifts: dict[str, dict[str, bool]] = {}
    switches: dict[str, Mutation] = {}
    for name in (name for name in names if name in space):
        if bounds := ranges.get(name):
            effect, rises = effects.get(name, (name, True))
            for word, upward in (("more", rises), ("less", not rises)):
                if values[name] < bounds.max if upward else values[name] > bounds.min:
                    shifts.setdefault(f"{word} {effect}", {})[name] = upward
        elif isinstance(choice := space[name], Choice):
            others = (value for value in choice.values if value != values[name])
            switches |= {f"{name} {value}": _Switch(name, value) for value in others}
        else:
            switches[f"another {name}"] = _Switch(name)
    mutations = {name: _Shift(ways) for name, ways in shifts.items()} | switches
    return [Move(name, "rl_hp_mut", mutation) for name, mutation in mutations.items()]


def doubts(agent: Algorithm, budget: Budget) -> list[Move]:
    """The moves of single hyperparameters whose first values are doubted."""
    return _hyperparameter_moves(
        agent, budget.try_first if "rl_hp_mut" in budget.mutations else (), {}
    )


def remedies(agent: Algorithm, budget: Budget) -> list[Move]:
    """All that the run allows: mutations that the user has added, and then the likeliest."""
    effects = agent.effects() if isinstance(agent, _HasEffects) else {}
    names = agent.search_space() if "rl_hp_mut" in budget.mutations else {}
    moves = _hyperparameter_moves(agent, names, effects)
    moves += [Move("growth", "growth", grow)] * ("arch_mut" in budget.mutations)
    moves.sort(key=lambda move: _ORDER.index(move.name) if move.name in _ORDER else len(_ORDER))
    added = (name for name in budget.mutations if name not in ("rl_hp_mut", "arch_mut"))
    return [Move(name, name, registry().load("mutation", name)) for name in added] + moves
