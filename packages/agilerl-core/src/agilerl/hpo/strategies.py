"""The strategies that train a whole population, and the schedule that replays one line."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from agilerl.errors import UsageError, integer, refuse_unknown
from agilerl.hpo.mutations import Record, methods_of, write_record
from agilerl.protocols import (
    DRAW_MUTATION,
    Algorithm,
    GenerationRecord,
    MutationSettings,
    Proposal,
)

History = Sequence[GenerationRecord]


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


@dataclass
class MultiFrequency:
    """Multiple-frequencies PBT (Doulazmi et al., 2025): subpopulations with paces of their own.

    With k `periods`, position i belongs to subpopulation i mod k, which evolves in every so many
    generations. By rank, its members are then `winners`, `survivors`, `migrants` and `losers`, by
    default a quarter each. Losers give way to mutated copies of winners, and the migrants' places
    go to any fitter members of the others. One from a faster subpopulation brings only its
    networks, so that short-sighted hyperparameters do not spread to the slow ones.
    """

    places: int
    periods: Sequence[int] = (1, 5)
    winners: int | None = None
    survivors: int | None = None
    migrants: int | None = None
    losers: int | None = None

    def __post_init__(self) -> None:
        self.periods = [integer("A period", period) for period in self.periods]
        if not 0 < 2 * (count := len(self.periods)) <= self.places:
            raise UsageError(
                f"Each subpopulation needs 2 members, but there are {count} periods "
                f"for a population of {self.places}."
            )
        for size in {self.places // count, -(-self.places // count)}:
            if (
                min(brackets := self._brackets(size)) < 0
                or sum(brackets) != size
                or not brackets[3]
            ):
                raise UsageError(
                    f"A subpopulation has {size} members, so its winners, survivors, migrants and "
                    f"losers cannot be {', '.join(str(max(n, 0)) for n in brackets)}."
                )

    def _brackets(self, size: int) -> tuple[int, int, int, int]:
        """The members that are not counted otherwise survive, or if that number is given, lose."""
        quarter = max(1, size // 4)
        winners = self.winners or quarter
        migrants = size // 4 if self.migrants is None else self.migrants
        rest = size - winners - migrants
        losers = self.losers or (quarter if self.survivors is None else rest - self.survivors)
        return (
            winners,
            rest - losers if self.survivors is None else self.survivors,
            migrants,
            losers,
        )

    def propose(
        self, history: History, members: Sequence[Algorithm], rng: np.random.Generator
    ) -> list[Proposal]:
        scores, count = list(map(recent_fitness, members)), len(self.periods)
        ranked, _ = _ranking(scores)
        proposals = list(map(Proposal, range(len(members))))
        for group, period in enumerate(self.periods):
            own = [i for i in ranked if i % count == group]
            chosen = list(map(Proposal, own))
            if len(members[0].fitness) % period == 0:
                winners, survivors, _, losers = self._brackets(len(own))
                outside = [i for i in ranked if i not in own]
                for rank in range(winners + survivors, len(own) - losers):
                    if outside and scores[outside[0]] > scores[own[rank]]:
                        migrant, elite = outside.pop(0), members[own[0]]
                        is_faster = self.periods[migrant % count] < period
                        kept = {n: getattr(elite, n) for n in elite.search_space() if is_faster}
                        chosen[rank] = Proposal(migrant, hyperparameters=kept)
                for rank in range(len(own) - losers, len(own)):
                    chosen[rank] = Proposal(own[rng.integers(winners)], mutation=DRAW_MUTATION)
            proposals[group::count] = chosen
        return proposals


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
