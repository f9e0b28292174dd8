"""Moved to parallel.py."""

from typing import Any

from agilerl.training.parallel import join_scores as scores_of
from agilerl.training.parallel import split_evaluation

__all__ = ["PopulationWrapper", "scores_of"]


class PopulationWrapper:
    def __init__(self, inner: object) -> None:
        self._errands: Any = lambda a, e, k, p: split_evaluation(a, e, k, p, False)
