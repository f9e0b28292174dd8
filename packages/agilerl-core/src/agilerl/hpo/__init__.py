"""Ranges, search strategies and mutations."""

from typing import TYPE_CHECKING

from agilerl.plugins.paths import lazy_attributes

if TYPE_CHECKING:
    from agilerl.compat.evolution import Mutations, TournamentSelection

__all__ = ["Mutations", "TournamentSelection"]
__getattr__ = lazy_attributes(__name__)
