"""From one generation to the next: `evolve`, the built-in strategies, and their saved state."""

import collections
import copy
import functools
import math
import pickle
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import numpy as np
import torch

from agilerl import storage
from agilerl.errors import UsageError, number, refuse_unknown
from agilerl.hpo.mutations import Mutator, Record, methods_of, set_hyperparameters, write_record
from agilerl.protocols import (
    DRAW_MUTATION,
    Algorithm,
    GenerationRecord,
    Initializer,
    MutationSettings,
    Proposal,
    Selection,
    Share,
    State,
    Strategy,
)

AgentT = TypeVar("AgentT", bound=Algorithm)
History = Sequence[GenerationRecord]


def evolve(
    members: Sequence[AgentT],
    proposals: Sequence[Proposal],
    mutator: Mutator | None = None,
    rng: np.random.Generator | None = None,
    first_index: int = 0,
) -> list[AgentT]:
    """Build the proposed members from clones, so that `members` stay as they are.

    New indices lie above all those in use, and are at least `first_index`. Without `rng`, each
    mutation draws from its member's generator.
    """
    built = [proposal.agent.index for proposal in proposals if proposal.agent is not None]
    newest = max(first_index - 1, *(member.index for member in members), *built)
    children, continued = [], set[int]()
    for proposal in proposals:
        if proposal.parent is None:
            child = cast(AgentT, proposal.agent)
        elif proposal.parent in continued:
            newest += 1
            child = members[proposal.parent].clone(newest)
        else:
            continued.add(proposal.parent)
            child = members[proposal.parent].clone()
            child.lineage, child.mut = {"parent": child.index, "mutation": None}, None
        children.append(child)
    for child, proposal in zip(children, proposals, strict=True):
        if proposal.mutation is not None:
            (mutator or Mutator()).apply(proposal.mutation, child, rng or child.rng)
        if proposal.hyperparameters:
            set_hyperparameters(child, proposal.hyperparameters)
    return children


class Evolution:
    """Carries out a strategy's proposals. Its draws depend on the seed and the generation alone."""

    def __init__(
        self, strategy: Strategy | Selection, mutator: Mutator | None = None, seed: int = 0
    ) -> None:
        self._strategy = strategy if isinstance(strategy, Strategy) else MutateCopies(strategy)
        self._mutator, self._seed = mutator or Mutator(), seed
        self.state = StrategyState(strategy)

    def initialize(self, members: Sequence[Algorithm]) -> None:
        if isinstance(self._strategy, Initializer):
            self._strategy.initialize(members, self._rng(0))
        elif len(members) > 1:
            self._mutator.spread(members, self._rng(0))

    def next_generation(
        self, history: History, members: Sequence[AgentT], generation: int, max_size: int
    ) -> tuple[list[AgentT], list[Share] | None]:
        """The members that follow `generation`, and their shares unless those are equal."""
        rng = self._rng(generation)
        proposals = self._strategy.propose(history, members, rng)
        _check_proposals(proposals, len(members), max_size)
        shares = _normalized([proposal.share for proposal in proposals])
        # The members that a smaller generation has dropped may have had the highest indices.
        first_index = generation * max_size if len(members) < max_size else 0
        return evolve(members, proposals, self._mutator, rng, first_index), shares

    def _rng(self, generation: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *b"evolve", generation])


def _check_proposals(proposals: Sequence[Proposal], size: int, max_size: int) -> None:
    if not isinstance(proposals, Sequence) or not all(isinstance(p, Proposal) for p in proposals):
        raise UsageError(f"A strategy must return a list of Proposal objects, not {proposals!r}.")
    if any((proposal.parent is None) == (proposal.agent is None) for proposal in proposals):
        raise UsageError("A proposal needs either a parent or an agent.")
    agents = [id(proposal.agent) for proposal in proposals if proposal.agent is not None]
    if len(set(agents)) < len(agents):
        raise UsageError("One agent appears in two proposals. Use `clone` for a copy.")
    parents = [proposal.parent for proposal in proposals if proposal.parent is not None]
    valid = all(isinstance(parent, int | np.integer) and 0 <= parent < size for parent in parents)
    if not valid or not 0 < len(proposals) <= max_size:
        raise UsageError(
            f"The selection rule must name one of the {size} members for each of 1 to "
            f"{max_size} places, but gave {parents}."
        )


def _normalized(shares: Sequence[Share]) -> list[Share] | None:
    """With both weights scaled to a mean of 1. None if they are equal."""

    def scaled(name: str, given: list[float]) -> list[float]:
        weights = [number(f"A share of the {name}", weight, low=0) for weight in given]
        if not any(weights):
            raise UsageError(f"At least one member's share of the {name} must be above 0.")
        if len(set(weights)) == 1:
            return [1.0] * len(weights)
        return [weight * len(weights) / sum(weights) for weight in weights]

    if not all(isinstance(share, Share) for share in shares):
        raise UsageError(f"A proposal's share must be a Share, but the strategy gave {shares!r}.")
    steps = scaled("steps", [share.steps for share in shares])
    updates = scaled("updates", [share.updates for share in shares])
    result = list(map(Share, steps, updates))
    return None if set(result) == {Share()} else result


@dataclass
class MutateCopies:
    """A `Selection` as a strategy: a parent goes on unchanged, and further copies are mutated."""

    selection: Selection

    def propose(
        self, history: History, members: Sequence[Algorithm], rng: np.random.Generator
    ) -> list[Proposal]:
        parents = [int(parent) for parent in self.selection.parents(members, rng)]
        return [
            Proposal(parent, mutation=DRAW_MUTATION if parent in parents[:i] else None)
            for i, parent in enumerate(parents)
        ]


def recent_fitness(member: Algorithm, window: int = 1) -> float:
    """The mean over `window` generations. It is minus infinity for a member that has diverged."""
    if not member.fitness:
        raise UsageError(f"Member {member.index} has no fitness yet. Call `test` before `select`.")
    recent = [float(np.mean(fitness)) for fitness in member.fitness[-window:]]
    mean = sum(recent) / len(recent)
    return mean if math.isfinite(mean) and member.is_finite() else -math.inf


def _ranking(scores: Sequence[float]) -> tuple[list[int], list[int]]:
    """All positions, best first, and those among them that may be parents."""
    ranked = sorted(range(len(scores)), key=lambda i: -scores[i])
    return ranked, [i for i in ranked if scores[i] > -math.inf] or ranked


@dataclass
class Tournament:
    """Each slot goes to the best of its incumbent and `size` - 1 rivals drawn at random.

    Only the worst `turnover` of the slots are contested, and any whose incumbent has diverged. With
    `elitism` the best member keeps the first slot; without it, all its entrants are drawn.
    """

    size: int = 2
    elitism: bool = True
    turnover: float = 1.0
    window: int = 1
    population_size: int | None = None

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        scores = [recent_fitness(member, self.window) for member in members]
        ranked, healthy = _ranking(scores)
        slots = self.population_size or len(members)
        uncontested = slots - math.ceil(self.turnover * slots)
        winners = []
        for slot in range(slots):
            incumbent = ranked[slot * len(members) // slots]
            entrants = rng.permutation(healthy).tolist()
            if incumbent in healthy and (slot or self.elitism):
                if slot < uncontested or slot == 0:
                    entrants = [incumbent]
                elif self.size > 1:  # with no rival, the slot is drawn at random instead
                    entrants.sort(key=lambda i: i != incumbent)
            winners.append(max(entrants[: self.size], key=scores.__getitem__))
        return winners


@dataclass
class Halving:
    """Successive halving (Jamieson and Talwalkar, 2016), in cycles of `period` generations.

    The better half goes on, with any that tie with its last, until two are left. Nobody is mutated
    meanwhile: which of two members wins a few episodes is mostly luck, and following it spoils good
    values. A cycle ends by refilling the population with copies of the better half.
    """

    places: int
    period: int = 12

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        scores = list(map(recent_fitness, members))
        ranked, healthy = _ranking(scores)
        half = -(-len(members) // 2)
        if len(members[0].fitness) % self.period == 0:
            size, best = self.places, healthy[:half]
        else:
            size = max(half, min(2, len(members)))
            best = [i for i in healthy if scores[i] >= scores[ranked[size - 1]]]
        return [best[slot % len(best)] for slot in range(max(size, len(best)))]


class KeepAll:
    """Everyone goes on, so nobody is copied or mutated."""

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        return list(range(len(members)))


class Schedule:
    """Changes to one agent that are fixed in advance, such as those along a champion's line.

    Each entry has a `generation`, and the changes that are made just before it is trained.
    """

    def __init__(self, entries: Sequence[Mapping[str, Any]]) -> None:
        self._entries = {entry["generation"]: entry for entry in entries}

    def initialize(self, members: Sequence[Algorithm], rng: np.random.Generator) -> None:
        # The whole schedule is tried on a copy, so that a mistake shows before any training.
        trial, settings = members[0].clone(), MutationSettings()
        for generation in sorted(self._entries):
            try:
                self._change(generation, trial, rng, settings)
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(f"schedule, generation {generation}: {error}") from None
        if 1 in self._entries:
            write_record(members[0], "schedule", self._change(1, members[0], rng, settings))

    def propose(
        self, history: History, members: Sequence[Algorithm], rng: np.random.Generator
    ) -> list[Proposal]:
        generation = len(members[0].fitness) + 1
        change = functools.partial(self._change, generation)
        return [Proposal(0, mutation=change if generation in self._entries else None)]

    def _change(
        self,
        generation: int,
        agent: Algorithm,
        rng: np.random.Generator,
        settings: MutationSettings,
    ) -> Record:
        entry, before = self._entries[generation], agent.hyperparameters()
        values, calls = entry["hyperparameters"], entry["architecture"]
        refuse_unknown(f"{agent.algo} hyperparameter", values, before)
        for name, value in values.items():
            setattr(agent, name, value)
        for call in calls:
            methods = methods_of(agent, "node", "layer", "activation")
            refuse_unknown("mutation", [call["method"]], methods)
            if methods[call["method"]](**call["arguments"]) is None:
                raise UsageError(f"{call['method']} can change nothing in this network.")
        labels = [*values, *(call["method"].partition(".")[2] for call in calls)]
        return {
            "kind": "schedule",
            "label": "+".join(labels) or None,
            "changes": {name: [before[name], getattr(agent, name)] for name in values},
            "architecture": copy.deepcopy(calls),
        }


_CONTAINERS: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(list, tuple, set, frozenset, dict, collections.deque),
        *(collections.Counter, collections.OrderedDict, collections.defaultdict),
    )
}
_DEFAULT_FACTORIES: dict[str, type] = _CONTAINERS | {"int": int, "float": float}


class StrategyState:
    """What a user's strategy or selection rule remembers, so that a resumed run decides the same.

    That is its `state_dict`, or without one the attributes that have changed since it was made.
    """

    def __init__(self, rule: object) -> None:
        self._rule = rule
        self._initial = {name: _fingerprint(value) for name, value in self._attributes().items()}
        if hasattr(rule, "state_dict") != hasattr(rule, "load_state_dict"):
            raise UsageError("A selection rule needs state_dict and load_state_dict, or neither.")
        try:
            storage.dumps(self.save())
        except (UsageError, TypeError) as error:
            raise UsageError(f"The selection rule's state_dict is not data. {error}") from None

    def _attributes(self) -> dict[str, object]:
        return getattr(self._rule, "__dict__", {})

    def save(self) -> State:
        if hasattr(self._rule, "state_dict"):
            state = self._rule.state_dict()
            return {"own": _encoded_or_none(state) or {"plain": state}}
        changed = {
            name: _encoded_or_none(value)
            for name, value in self._attributes().items()
            if _fingerprint(value) != self._initial.get(name, b"")
        }
        return {"attributes": changed} if changed else {}

    def restore(self, state: State) -> None:
        if "own" in state:
            if not hasattr(self._rule, "load_state_dict"):
                raise UsageError("This run's selection rule has a state, and this one takes none.")
            self._rule.load_state_dict(_decoded(state["own"]))
        for name, stored in state.get("attributes", {}).items():
            if stored:
                self._attributes()[name] = _decoded(stored)
            elif not hasattr(self._rule, "state_dict"):
                raise UsageError(
                    f"The selection rule's state, `{name}`, could not be stored. Give the rule a "
                    "state_dict and a load_state_dict. The run then goes on with a fresh state."
                )


def _fingerprint(value: object) -> bytes | None:
    """Bytes that change when the value does. They are compared, and never stored or loaded."""
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _encoded_or_none(value: object) -> State | None:
    try:
        return _encoded(value)
    except (TypeError, RecursionError):
        return None


def _encoded(value: object) -> State:
    """Tagged with its type, since JSON would turn tuples into lists and a dict's keys into text."""
    kind = type(value)
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return {"plain": value.copy()}
    if isinstance(value, int | float | str | torch.Tensor | None):
        return {"plain": value}
    if isinstance(value, np.random.Generator) and type(value.bit_generator) is np.random.PCG64:
        return {"generator": value.bit_generator.state}
    if type(value) is random.Random:
        return {"random": _encoded(value.getstate())}
    if not isinstance(value, Iterable) or _CONTAINERS.get(kind.__name__) is not kind:
        raise TypeError
    tags = {"kind": kind.__name__, "maxlen": getattr(value, "maxlen", None)}
    if isinstance(value, collections.defaultdict):
        if value.default_factory not in _DEFAULT_FACTORIES.values():
            raise TypeError
        tags["default"] = getattr(value.default_factory, "__name__", None)
    items = value.items() if isinstance(value, dict) else value
    return tags | {"items": list(map(_encoded, items))}


def _decoded(stored: State) -> object:
    if "generator" in stored:
        (generator := np.random.default_rng(0)).bit_generator.state = stored["generator"]
        return generator
    if "random" in stored:
        (rng := random.Random()).setstate(cast(tuple[object, ...], _decoded(stored["random"])))
        return rng
    if "plain" in stored:
        return stored["plain"]
    name, items = stored["kind"], list(map(_decoded, stored["items"]))
    if name == "deque":
        return collections.deque(items, stored["maxlen"])
    if not issubclass(_CONTAINERS[name], dict):
        return _CONTAINERS[name](items)
    entries = dict(cast(list[tuple[object, object]], items))
    if name == "defaultdict":
        return collections.defaultdict(_DEFAULT_FACTORIES[stored["default"]], entries)
    return _CONTAINERS[name](entries)
