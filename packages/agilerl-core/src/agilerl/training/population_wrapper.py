"""What a population does that stands for another, whose work it divides."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from agilerl.distributed import spans
from agilerl.protocols import Divisible, Population

COUNTS = ("steps", "evaluation_steps", "updates")


class Request(NamedTuple):
    """A part of an evaluation."""

    agents: slice
    episodes: int
    key: list[int]


class PopulationWrapper:
    def __init__(self, inner: Population) -> None:
        self.inner = inner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    @property
    def members(self) -> list[Any]:
        return self.inner.members

    @members.setter
    def members(self, members: list[Any]) -> None:
        self.inner.members = members

    def _errands(
        self, agents: int, episodes: int, key: Sequence[int], parts: int
    ) -> dict[int, Request]:
        """By who does it. With too few agents to go round, the episodes are shared out instead."""
        if agents >= parts or getattr(self.inner, "fixed_episodes", False):
            shares = enumerate(spans(agents, parts))
            return {
                i: Request(own, episodes, list(key)) for i, own in shares if own.stop > own.start
            }
        counts = enumerate(own.stop - own.start for own in spans(episodes, parts))
        return {i: Request(slice(agents), count, [*key, i + 1]) for i, count in counts if count}


def scores_of(agents: int, errands: dict[int, Request], results: Any) -> list[list[float]]:
    """`results[i]` is what `evaluate` gave for errand i."""
    scores: list[list[float]] = [[] for _ in range(agents)]
    for i, errand in errands.items():
        for own, more in zip(scores[errand.agents], results[i], strict=True):
            own += more
    return scores


def branch(population: Population, *key: int) -> None:
    if isinstance(population, Divisible):
        population.branch([population.steps, *key])
