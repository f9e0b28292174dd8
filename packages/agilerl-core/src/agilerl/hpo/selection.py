"""The built-in selection rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agilerl.errors import UsageError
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
    """A place goes to the best of its holder and `size` - 1 rivals drawn at random.

    Only the worst `turnover` of the places are contested, and any whose holder has diverged. With
    `elitism` the best member has the first place; without it, that place goes to a random field.
    """

    size: int = 2
    elitism: bool = True
    turnover: float = 1.0
    window: int = 1
    places: int | None = None

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        scores = [standing(member, self.window) for member in members]
        ranked = sorted(range(len(members)), key=lambda i: -scores[i])
        healthy = [i for i in ranked if scores[i] > -math.inf] or ranked
        places = self.places or len(members)
        safe = places - math.ceil(self.turnover * places)
        winners = []
        for place in range(places):
            holder = ranked[place * len(members) // places]
            field = rng.permutation(healthy).tolist()
            if holder in healthy and (place or self.elitism):
                if place < safe or place == 0:
                    field = [holder]
                elif self.size > 1:  # with no rival, the place is drawn at random instead
                    field.sort(key=lambda i: i != holder)
            winners.append(max(field[: self.size], key=scores.__getitem__))
        return winners


@dataclass
class Halving:
    """Successive halving (Jamieson and Talwalkar, 2016), in cycles of `period` generations.

    The better half goes on, with any that tie with its last, until two are left. Nobody is mutated
    meanwhile: two members' few episodes are mostly luck, and following it spoils good values. A
    cycle ends by filling all `places` again with copies of the better half.
    """

    places: int
    period: int = 12

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        scores = list(map(standing, members))
        ranked = sorted(range(len(members)), key=lambda i: -scores[i])
        healthy = [i for i in ranked if scores[i] > -math.inf] or ranked
        half = -(-len(members) // 2)
        if len(members[0].fitness) % self.period == 0:
            size, best = self.places, healthy[:half]
        else:
            size = max(half, min(2, len(members)))
            best = [i for i in healthy if scores[i] >= scores[ranked[size - 1]]]
        return [best[place % len(best)] for place in range(max(size, len(best)))]


class KeepAll:
    """Everyone goes on, so nobody is copied or mutated."""

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        return list(range(len(members)))
