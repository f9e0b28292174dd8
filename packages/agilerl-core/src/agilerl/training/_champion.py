"""The best agent so far, judged on episodes that played no part in ranking it."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agilerl.protocols import Population

_LOOKS = (10, 30, 60, 100)
"""Episodes after which a challenger is looked at. One with no prospect is dropped there."""
_ENOUGH = 30


@dataclass
class Champion:
    agent: Any
    scores: list[float]
    generation: int

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    def bound(self, errors: float) -> float:
        """The mean, moved by this many standard errors."""
        return self.mean + errors * statistics.stdev(self.scores) / len(self.scores) ** 0.5

    def meets(self, target: float | None) -> bool:
        return target is not None and len(self.scores) >= _ENOUGH and self.bound(-2) >= target


def challenge(
    holder: Champion | None,
    population: Population,
    fitness: Sequence[float],
    target: float | None,
    generation: int,
) -> Champion | None:
    """Try the generation's best member on fresh episodes, and return whoever is champion then."""
    best = max(range(len(fitness)), key=fitness.__getitem__)
    goal = math.inf if target is None else target
    if holder and fitness[best] < min(holder.bound(-1), goal):
        return holder
    rival = Champion(population.members[best].clone(), [], generation)
    for look in _LOOKS:
        more = look - len(rival.scores)
        rival.scores += population.evaluate([rival.agent], more, "confirm", [generation, look])[0]
        if not all(map(math.isfinite, rival.scores)):
            return holder
        if rival.meets(target):
            return rival
        if rival.mean < goal:
            break
    return rival if holder is None or rival.bound(-1) >= holder.bound(-1) else holder
