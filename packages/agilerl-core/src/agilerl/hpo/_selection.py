"""The built-in selection rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agilerl._errors import UsageError
from agilerl.protocols import Algorithm


def standing(member: Algorithm, window: int = 1) -> float:
    """Recent fitness. A member that has diverged stands below any other."""
    if not member.fitness:
        raise UsageError(f"Member {member.index} has no fitness yet. Call `test` before `select`.")
    recent = [float(np.mean(fitness)) for fitness in member.fitness[-window:]]
    mean = sum(recent) / len(recent)
    return mean if math.isfinite(mean) and member.is_finite() else -math.inf


@dataclass
class Tournament:
    """Each place goes to the best of its holder and `size` - 1 rivals drawn at random.

    With `elitism` the best member has the first place. One that has diverged never competes.
    """

    size: int = 2
    elitism: bool = True
    window: int = 1
    places: int | None = None

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        scores = [standing(member, self.window) for member in members]
        ranked = sorted(range(len(members)), key=lambda i: -scores[i])
        healthy = [i for i in ranked if scores[i] > -math.inf] or ranked
        winners = []
        for place in range(self.places or len(members)):
            holder = ranked[place * len(members) // (self.places or len(members))]
            entrants = [holder] if holder in healthy else []
            rest = [i for i in healthy if i != holder]
            entrants += rng.permutation(rest)[: self.size - len(entrants)].tolist()
            if place == 0 and not self.elitism:
                entrants = rng.permutation(healthy)[: self.size].tolist()
            winners.append(max(entrants, key=lambda i: scores[i]))
        return winners


class KeepAll:
    """Everyone goes on, so nobody is copied or mutated."""

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        return list(range(len(members)))
