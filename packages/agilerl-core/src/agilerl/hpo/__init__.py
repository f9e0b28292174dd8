"""Selection and mutation."""

from agilerl.hpo.mutation import Mutations
from agilerl.hpo.tournament import TournamentSelection

__all__ = ["Mutations", "TournamentSelection"]
