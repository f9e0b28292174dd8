"""Tournament selection, for `train_off_policy` and hand-written loops."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from agilerl._errors import integer
from agilerl.algorithms.core._networked import agree
from agilerl.hpo._evolution import offspring
from agilerl.hpo._selection import Tournament, standing
from agilerl.protocols import Algorithm

__all__ = ["TournamentSelection"]

_Agent = TypeVar("_Agent", bound=Algorithm)


class TournamentSelection:
    """Ranks members by the mean of the last `eval_loop` entries of their `fitness`."""

    def __init__(
        self, tournament_size: int, elitism: bool, population_size: int, eval_loop: int = 1
    ) -> None:
        self.tournament_size = integer("tournament_size", tournament_size)
        self.elitism = bool(elitism)
        self.population_size = integer("population_size", population_size)
        self.eval_loop = integer("eval_loop", eval_loop)

    def parents(self, members: Sequence[Algorithm], rng: np.random.Generator) -> list[int]:
        """The winner of each place, as a position in `members`."""
        rule = Tournament(
            self.tournament_size, self.elitism, window=self.eval_loop, places=self.population_size
        )
        return rule.parents(members, rng)

    def select(self, population: Sequence[_Agent]) -> tuple[_Agent, list[_Agent]]:
        """Copies of the best member and of the winners. With elitism the best comes first."""
        elite = max(population, key=lambda member: standing(member, self.eval_loop))
        # Drawn from the members' own generators, so that their seed fixes the whole search.
        rng = np.random.default_rng([member.rng.integers(2**63) for member in population])
        elite, winners = elite.clone(), offspring(population, self.parents(population, rng))
        agree([elite, *winners])
        return elite, winners
