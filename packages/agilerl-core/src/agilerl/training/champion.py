"""The best agent so far, judged on episodes that played no part in ranking it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agilerl.protocols import Population

FIRST_LOOK = 10
_LOOKS = (FIRST_LOOK, 30, 60, 100)
"""Episodes after which a challenger is looked at. One with no prospect is dropped there."""
_ENOUGH = 30
_PLAYOFF_MEMBERS, _PLAYOFF_EPISODES = 4, 4


@dataclass
class Champion:
    agent: Any
    scores: list[float]
    generation: int
    enough: int = _ENOUGH
    """The fewest scores that can confirm a target."""
    refuted: float | None = None
    """A target that it seemed to meet, until its final score fell short."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores or self.agent.fitness[-1:])

    @property
    def error(self) -> float:
        return _error(self.scores)

    def bound(self, errors: float) -> float:
        """The mean, moved by this many standard errors."""
        return self.mean + errors * self.error

    def meets(self, target: float | None) -> bool:
        if target is None or (self.refuted is not None and target >= self.refuted):
            return False
        return len(self.scores) >= self.enough and self.bound(-2) >= target

    def add(self, scores: Sequence[float]) -> None:
        """The first stay, since a resumed run plays those episodes again to know its task."""
        first, rest = self.scores[:FIRST_LOOK], [*self.scores[FIRST_LOOK:], *scores]
        self.scores = first + rest[FIRST_LOOK - max(_LOOKS[-1], FIRST_LOOK + len(scores)) :]


def challenge(
    holder: Champion | None,
    population: Population,
    fitness: Sequence[float],
    target: float | None,
    generation: int,
    thrifty: bool = False,
) -> Champion | None:
    """Try the generation's best member on fresh episodes, and return whoever is champion then.

    If `thrifty`, episodes are only spent on a member that may meet the target.
    """
    goal = math.inf if target is None else target
    if getattr(population, "fixed_episodes", False):
        return _challenge_by_fitness(holder, population, fitness, goal, generation)
    key = [generation, _LOOKS[0]]  # the episodes that a challenger meets first
    if (drifting := getattr(population, "drifting_scores", False)) and holder:
        (scores,) = population.evaluate([holder.agent], _LOOKS[0], "confirm", key)
        holder = Champion(holder.agent, scores, holder.generation)
    if holder and max(fitness) < (goal if thrifty else min(holder.bound(-1), goal)):
        return holder
    rival = Champion(_contender(population, fitness, goal, generation).clone(), [], generation)
    for look in _LOOKS:
        more = look - len(rival.scores)
        rival.scores += population.evaluate([rival.agent], more, "confirm", [generation, look])[0]
        if not all(map(math.isfinite, rival.scores)):
            return holder
        if rival.meets(target):
            return rival
        if rival.mean < goal:
            break
    if holder is None:
        return rival
    close = abs(rival.mean - holder.mean) < 2 * math.hypot(rival.error, holder.error)
    if close and not drifting and not thrifty:
        # The holder may owe its score to easy episodes, so it plays the rival's.
        (again,) = population.evaluate([holder.agent], _LOOKS[0], "confirm", key)
        if all(map(math.isfinite, again)):
            holder.add(again)
            leads = [own - other for own, other in zip(rival.scores, again, strict=False)]
            if abs(lead := statistics.fmean(leads)) > 2 * _error(leads):
                return rival if lead > 0 else holder
    return rival if rival.bound(-1) >= holder.bound(-1) else holder


def _error(scores: Sequence[float]) -> float:
    return statistics.stdev(scores) / len(scores) ** 0.5


def _challenge_by_fitness(
    holder: Champion | None,
    population: Population,
    fitness: Sequence[float],
    goal: float,
    generation: int,
) -> Champion:
    """Every generation met the same episodes, so only a target needs fresh ones."""
    best = max(fitness)
    rival = Champion(population.members[fitness.index(best)], [], generation)
    if best >= goal:
        (rival.scores,) = population.evaluate([rival.agent], _LOOKS[-1], "confirm", [generation])
        rival.enough = max(2, min(_ENOUGH, len(rival.scores)))
    if holder and best < holder.agent.fitness[-1] and not rival.meets(goal):
        return holder
    rival.agent = rival.agent.clone()
    return rival


def _contender(
    population: Population, fitness: Sequence[float], goal: float, generation: int
) -> Any:
    """A ranking's few episodes cannot tell good members apart, so those at the goal play off."""
    first, *rest = sorted(range(len(fitness)), key=lambda i: -fitness[i])[:_PLAYOFF_MEMBERS]
    agents = [population.members[i] for i in (first, *(i for i in rest if fitness[i] >= goal))]
    if len(agents) == 1:
        return agents[0]
    scores = population.evaluate(agents, _PLAYOFF_EPISODES, "confirm", [generation, 1])
    return max(zip(agents, scores, strict=True), key=lambda pair: sum(pair[1]))[0]
