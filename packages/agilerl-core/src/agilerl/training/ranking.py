"""How many episodes a generation's members play: the usual number, perhaps none, or a race."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from agilerl.protocols import Algorithm, Lead, Purpose, Trainable
from agilerl.training.clock import Clock

Scores = list[list[float]]
"""For each agent, a score for each episode. All begin with the same episodes."""

_USUAL_SHARE, _MOST_EPISODES = 0.25, 16
"""The usual ranking takes this share of a generation's training steps, in so many episodes each."""
_LONE_SHARE = 0.1
"""The same for a single member, whose episodes only show whether it may be a new champion."""
_OPTIONAL_SHARE, _RACE_SHARE, _LAST_SHARE = 0.09, 0.15, 0.17
"""Of a run's training steps: up to where optional rankings, races and those at its end take its
evaluation. That allowance grows with the root of the steps so far, since agents change fastest
at first.
"""
_CHECK_SHARE, _CHECKS = 0.13, 8
"""Up to this share, so many of a run's generations are scored even after races have taken more."""
_ONE_RACE = 0.03
"""The most that one close call may take, so that some is left for the rest of the run."""
_FIRST_LOOK, _LONGEST_RACE = 4, 128
_ALIKE = 32
"""Fewer episodes may all give the same gap by chance, as when they only succeed or fail."""


@dataclass
class Referee:
    population: Trainable
    episodes: int | None
    """For each member in a usual ranking. None is as many as its share pays for."""
    planned_steps: int
    episode_steps: float = 0.0
    """The mean length of the latest episodes, or 0 before any."""
    clock: Clock | None = None

    def has_time_for(self, episodes: int) -> bool:
        return self.clock is None or episodes <= self.clock.episodes_left()

    def opening(self, agent: Algorithm) -> list[float]:
        """For an agent that was trained before the run."""
        return self._play([agent], self.episodes or _FIRST_LOOK, "select", [0])[0]

    def final(
        self, agent: Algorithm, episodes: int, key: Sequence[int], fixed: bool
    ) -> list[float]:
        """Against the clock they come in growing batches, since earlier ones may have been short.

        `fixed` episodes would be the same in each batch.
        """
        if (clock := self.clock) is None:
            return self.population.evaluate([agent], episodes, "score", key)[0]
        first = min(episodes, max(2, clock.episodes_left(scoring=True) // (1 if fixed else 8)))
        (scores,) = self._play([agent], first, "score", key)
        while not fixed and len(scores) < episodes and (left := clock.episodes_left(scoring=True)):
            count = min(episodes - len(scores), -(-left // 2), 4 * len(scores))
            scores += self._play([agent], count, "score", [*key, 0, len(scores)])[0]
        return scores

    def usual(
        self, agents: Sequence[Algorithm], generation: int, steps: int, alone: bool
    ) -> Scores:
        """Unless their number is fixed, the first episode shows how many are affordable."""
        scores = self._play(agents, self.episodes or 1, "select", [generation])
        budget = (_LONE_SHARE if alone else _USUAL_SHARE) * steps
        affordable = min(self._affordable(budget, len(agents)), _MOST_EPISODES)
        if self.episodes or affordable < 2:
            return scores
        more = self._play(agents, affordable - 1, "select", [generation, 1])
        return [[*first, *rest] for first, rest in zip(scores, more, strict=True)]

    def optional(self, agents: Sequence[Algorithm], generation: int, steps: int) -> Scores | None:
        """None if no episode is affordable. An untried agent and the last one play all the same."""
        needed = self.population.steps >= self.planned_steps or not all(a.fitness for a in agents)
        if generation % max(1, self.planned_steps // (_CHECKS * steps)) == 0:
            needed |= self._affordable(self._allowance(_CHECK_SHARE), len(agents)) > 0
        count = self._affordable(self._allowance(_OPTIONAL_SHARE), len(agents))
        if count < 1 and not needed:
            return None
        return self._play(agents, min(max(count, 1), _MOST_EPISODES), "select", [generation])

    def race(
        self,
        agents: Sequence[Algorithm],
        purpose: Purpose,
        generation: int,
        steps: int | None = None,
    ) -> Scores:
        """The episodes double for those that are not yet clearly above or below the first agent.

        That may take as many `steps`, or without them what is left of the run's allowance.
        """
        population = self.population
        share = _RACE_SHARE if population.steps < self.planned_steps else _LAST_SHARE
        allowed = min(self._allowance(share), _ONE_RACE * self.planned_steps)
        limit = population.evaluation_steps + (steps or allowed)

        def affordable(players: int) -> int:
            return self._affordable(limit - population.evaluation_steps, players)

        count = max(2, self.episodes or min(affordable(len(agents)), _FIRST_LOOK))
        scores = self._play(agents, count, purpose, [generation])
        close = list(range(1, len(agents)))
        while not self.episodes:
            close = [i for i in close if _is_close(lead_of(scores[i], scores[0]))]
            played = len(scores[0])
            count = min(played, _LONGEST_RACE - played, affordable(len(close) + 1))
            if not close or count < 1:
                break
            players = [0, *close]
            more = self._play([agents[i] for i in players], count, purpose, [generation, 0, played])
            for i, own in zip(players, more, strict=True):
                scores[i] += own
        return scores

    def _allowance(self, share: float) -> float:
        population = self.population
        return share * (population.steps * self.planned_steps) ** 0.5 - population.evaluation_steps

    def _affordable(self, steps: float, agents: int) -> int:
        count = int(steps / (agents * self.episode_steps) + 1e-9) if self.episode_steps else 0
        return min(count, self.clock.episodes_left() // agents) if self.clock else count

    def _play(
        self, agents: Sequence[Algorithm], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> Scores:
        before, began = self.population.evaluation_steps, time.monotonic()
        scores = self.population.evaluate(agents, episodes, purpose, key)
        if self.clock:
            self.clock.note_episodes(sum(map(len, scores)), time.monotonic() - began)
        cost = max(self.population.evaluation_steps - before, 1)
        self.episode_steps = cost / (len(agents) * episodes)
        return scores


def _is_close(lead: Lead | None) -> bool:
    if lead is None:
        return False
    return abs(lead.mean) < lead.margin or (not lead.margin and lead.episodes < _ALIKE)


def gaps_between(scores: Sequence[float], others: Sequence[float]) -> list[float]:
    """Over the episodes that both have played."""
    return [own - other for own, other in zip(scores, others, strict=False)]


def lead_of(scores: Sequence[float], others: Sequence[float]) -> Lead | None:
    """None if there are no common episodes, or any is not finite."""
    gaps = gaps_between(scores, others)
    if not gaps or not all(map(math.isfinite, gaps)):
        return None
    if len(gaps) == 1:  # one held-out row shows nothing
        return Lead(gaps[0], 2 * abs(gaps[0]), 1)
    # Student's t at 95%, as a series in the degrees of freedom. It is never more than 1% off.
    t = sum(c / (len(gaps) - 1) ** n for n, c in enumerate((1.645, 1.524, 1.42, 0.983, 0.742)))
    return Lead(statistics.fmean(gaps), t * statistics.stdev(gaps) / len(gaps) ** 0.5, len(gaps))
