"""The best agent so far, confirmed on episodes of its own, or provisional to save those."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from agilerl.protocols import Algorithm, Capabilities, Trainable
from agilerl.training.ranking import Referee, gaps_between

FIRST_STAGE = 10
_STAGES = (FIRST_STAGE, 30, 60, 100)
"""A challenger's total episodes after each stage. It stops once its mean is below the target."""
_MIN_EPISODES = 30
_PLAYOFF_MEMBERS, _PLAYOFF_EPISODES = 4, 4
LEAST_CHALLENGE = 3 * FIRST_STAGE + _PLAYOFF_MEMBERS * _PLAYOFF_EPISODES
"""The episodes that a challenge may take even if it ends after its first stage."""


@dataclass
class Champion:
    agent: Algorithm
    scores: list[float]
    generation: int
    enough: int = _MIN_EPISODES
    """The fewest scores that can confirm a target."""
    refuted: float | None = None
    """A target that it seemed to meet, until its final score fell short."""
    provisional: bool = False
    """Whether its scores are only those that ranked it, which confirm nothing."""

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores or self.agent.fitness[-1:])

    @property
    def error(self) -> float:
        return standard_error(self.scores)

    def bound(self, errors: float) -> float:
        """The mean, moved by this many standard errors."""
        return self.mean + errors * self.error

    def meets(self, target: float | None) -> bool:
        if target is None or (self.refuted is not None and target >= self.refuted):
            return False
        return not self.provisional and len(self.scores) >= self.enough and self.bound(-2) >= target

    def add(self, scores: Sequence[float]) -> None:
        """Keep the latest scores, and the first stage's, by which a resume checks the task."""
        first, rest = self.scores[:FIRST_STAGE], [*self.scores[FIRST_STAGE:], *scores]
        self.scores = first + rest[FIRST_STAGE - max(_STAGES[-1], FIRST_STAGE + len(scores)) :]


def succeed(incumbent: Champion | None, heir: Champion, referee: Referee | None) -> Champion:
    """The later agent has trained for longer, so it is champion unless it scores clearly lower.

    An incumbent may owe its few scores to luck. With a `referee` it must show its lead again.
    """
    if incumbent and heir.mean < incumbent.bound(-1):
        if referee is None:
            return incumbent
        later, earlier = referee.race([heir.agent, incumbent.agent], "confirm", heir.generation)
        leads = gaps_between(earlier, later)
        if not all(map(math.isfinite, leads)) or statistics.fmean(leads) > standard_error(leads):
            return incumbent
    return replace(heir, agent=heir.agent.clone())


def challenge(
    incumbent: Champion | None,
    population: Trainable,
    fitness: Sequence[float],
    target: float | None,
    generation: int,
    target_only: bool = False,
    last: bool = False,
    has_time_for: Callable[[int], bool] = lambda episodes: True,
) -> Champion | None:
    """Try the generation's best member on fresh episodes, and return whoever is champion then.

    If `target_only`, episodes are only spent on a member that may meet the target. The best of
    an annealed run's `last` generation is tried even if its few ranking episodes went badly.
    """
    goal = math.inf if target is None else target
    capabilities = Capabilities.of(population)
    if capabilities.fixed_episodes:
        return _challenge_by_fitness(incumbent, population, fitness, goal, generation)
    key = [generation, FIRST_STAGE]  # the episodes that a challenger plays first
    if incumbent and incumbent.provisional:
        own = [incumbent.generation, FIRST_STAGE]
        (scores,) = population.evaluate([incumbent.agent], FIRST_STAGE, "confirm", own)
        incumbent = Champion(incumbent.agent, scores, incumbent.generation)
    if capabilities.drifting_scores and incumbent:
        (scores,) = population.evaluate([incumbent.agent], FIRST_STAGE, "confirm", key)
        incumbent = Champion(incumbent.agent, scores, incumbent.generation)
    bar = goal if target_only or not incumbent else min(incumbent.bound(-1), goal)
    if incumbent and max(fitness) < bar and not last:
        return incumbent
    best = _best_member(population, fitness, goal, generation).clone()
    challenger = confirm(best, population, target, generation, has_time_for)
    if not all(map(math.isfinite, challenger.scores)):
        return incumbent
    if challenger.meets(target):
        return challenger
    if incumbent is None:
        return challenger
    close = abs(challenger.mean - incumbent.mean) < 2 * math.hypot(
        challenger.error, incumbent.error
    )
    if close and not capabilities.drifting_scores and not target_only:
        # The incumbent may owe its score to easy episodes, so it plays the challenger's.
        (again,) = population.evaluate([incumbent.agent], FIRST_STAGE, "confirm", key)
        if all(map(math.isfinite, again)):
            incumbent.add(again)
            leads = gaps_between(challenger.scores, again)
            if abs(lead := statistics.fmean(leads)) > 2 * standard_error(leads):
                return challenger if lead > 0 else incumbent
    return challenger if challenger.bound(-1) >= incumbent.bound(-1) else incumbent


def confirm(
    agent: Algorithm,
    population: Trainable,
    target: float | None,
    generation: int,
    has_time_for: Callable[[int], bool],
) -> Champion:
    """Score it in stages, for as long as it may yet turn out to meet the target."""
    tried = Champion(agent, [], generation)
    for stage in _STAGES:
        more = stage - len(tried.scores)
        if tried.scores and not has_time_for(more + FIRST_STAGE):
            break
        tried.scores += population.evaluate([agent], more, "confirm", [generation, stage])[0]
        is_finite = all(map(math.isfinite, tried.scores))
        if target is None or not is_finite or tried.meets(target) or tried.mean < target:
            break
    return tried


def standard_error(scores: Sequence[float]) -> float:
    return statistics.stdev(scores) / len(scores) ** 0.5 if len(scores) > 1 else 0.0


def _challenge_by_fitness(
    incumbent: Champion | None,
    population: Trainable,
    fitness: Sequence[float],
    goal: float,
    generation: int,
) -> Champion:
    """Every generation played the same episodes, so only a target needs fresh ones."""
    best = max(fitness)
    challenger = Champion(population.members[fitness.index(best)], [], generation)
    if best >= goal:
        (challenger.scores,) = population.evaluate(
            [challenger.agent], _STAGES[-1], "confirm", [generation]
        )
        challenger.enough = max(2, min(_MIN_EPISODES, len(challenger.scores)))
    if incumbent and best < incumbent.agent.fitness[-1] and not challenger.meets(goal):
        return incumbent
    challenger.agent = challenger.agent.clone()
    return challenger


def _best_member(
    population: Trainable, fitness: Sequence[float], goal: float, generation: int
) -> Algorithm:
    """A ranking's few episodes cannot tell good members apart, so those at the goal play off."""
    first, *rest = sorted(range(len(fitness)), key=lambda i: -fitness[i])[:_PLAYOFF_MEMBERS]
    agents = [population.members[i] for i in (first, *(i for i in rest if fitness[i] >= goal))]
    if len(agents) == 1:
        return agents[0]
    scores = population.evaluate(agents, _PLAYOFF_EPISODES, "confirm", [generation, 1])
    return max(zip(agents, scores, strict=True), key=lambda pair: sum(pair[1]))[0]
