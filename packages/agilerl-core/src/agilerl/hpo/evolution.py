"""Moved to strategies.py and mutations.py."""

from collections.abc import Sequence
from typing import Any

from agilerl.hpo.mutations import NO_MUTATION, Mutator
from agilerl.hpo.strategies import evolve
from agilerl.protocols import Proposal

__all__ = ["NO_MUTATION", "Mutator", "offspring"]


def offspring(members: Sequence[Any], parents: Sequence[int]) -> list[Any]:
    return evolve(members, list(map(Proposal, parents)))
