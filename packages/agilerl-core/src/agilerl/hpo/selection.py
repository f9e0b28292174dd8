"""Moved to strategies.py."""

from agilerl.hpo.strategies import Halving, KeepAll, Tournament
from agilerl.hpo.strategies import recent_fitness as standing

__all__ = ["Halving", "KeepAll", "Tournament", "standing"]
