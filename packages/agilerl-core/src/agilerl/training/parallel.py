"""Populations that spread another's work over processes: their base, and Accelerate's ranks."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from agilerl import storage
from agilerl.algorithms.agent import RLAlgorithm
from agilerl.distributed import Ranks, spans
from agilerl.protocols import (
    Algorithm,
    Capabilities,
    Divisible,
    Metrics,
    Purpose,
    Share,
    State,
    Trainable,
)
from agilerl.training.loop import train_members
from agilerl.training.ranking import Scores

T = TypeVar("T")


class _Forwarded(Generic[T]):
    """An attribute that is read from and written to the wrapped population."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, wrapper: "PopulationWrapper", owner: type) -> T:
        return getattr(wrapper.inner, self._name)

    def __set__(self, wrapper: "PopulationWrapper", value: T) -> None:
        setattr(wrapper.inner, self._name, value)


class PopulationWrapper:
    """It has the inner population's members, counts, state and `Capabilities`, and nothing else."""

    members = _Forwarded[list[Algorithm]]()
    steps = _Forwarded[int]()
    evaluation_steps = _Forwarded[int]()
    updates = _Forwarded[int]()

    def __init__(self, inner: Trainable) -> None:
        self.inner = inner

    @property
    def fixed_episodes(self) -> bool:
        return Capabilities.of(self.inner).fixed_episodes

    @property
    def drifting_scores(self) -> bool:
        return Capabilities.of(self.inner).drifting_scores

    @property
    def measure(self) -> str:
        return Capabilities.of(self.inner).measure

    @property
    def pools_experience(self) -> bool:
        return Capabilities.of(self.inner).pools_experience

    @property
    def steps_are_updates(self) -> bool:
        return Capabilities.of(self.inner).steps_are_updates

    @property
    def caveat(self) -> str:
        return Capabilities.of(self.inner).caveat

    @property
    def faults(self) -> int:
        return Capabilities.of(self.inner).faults

    def forget_experience(self) -> None:
        if forget := Capabilities.of(self.inner).forget_experience:
            forget()

    @property
    def assemble(self) -> Callable[[Algorithm, float], Algorithm] | None:
        return Capabilities.of(self.inner).assemble

    def resolved(self) -> dict[str, dict[str, object]]:
        return self.inner.resolved()

    def state_dict(self) -> State:
        return self.inner.state_dict()

    def load_state_dict(self, state: State) -> None:
        self.inner.load_state_dict(state)

    def close(self) -> None:
        self.inner.close()


class Request(NamedTuple):
    """One process's part of an evaluation."""

    agents: slice
    episodes: int
    key: list[int]


def split_evaluation(
    agents: int, episodes: int, key: Sequence[int], processes: int, fixed_episodes: bool
) -> dict[int, Request]:
    """By process. The agents are divided, or the episodes if there are too few agents."""
    if agents >= processes or fixed_episodes:
        parts = enumerate(spans(agents, processes))
        return {i: Request(s, episodes, list(key)) for i, s in parts if s.stop > s.start}
    counts = enumerate(span.stop - span.start for span in spans(episodes, processes))
    return {i: Request(slice(agents), count, [*key, i + 1]) for i, count in counts if count}


def join_scores(
    agents: int, requests: Mapping[int, Request], results: Mapping[int, Scores]
) -> Scores:
    scores: Scores = [[] for _ in range(agents)]
    for process, request in requests.items():
        for collected, more in zip(scores[request.agents], results[process], strict=True):
            collected += more
    return scores


def branch(population: Trainable, *key: int) -> None:
    """Make a population that was restored from another's state train on different data."""
    if isinstance(population, Divisible):
        population.branch([population.steps, *key])


class DataParallel(PopulationWrapper):
    """One population in each launched process, with its own environments and pooled gradients.

    The main process's members and state are the ones that count. All see the same scores.
    """

    def __init__(self, inner: Trainable, ranks: Ranks) -> None:
        super().__init__(inner)
        self._ranks = ranks
        self._branch()

    def train(self, steps: int) -> Sequence[Metrics]:
        return self._in_sync(lambda: self.inner.train(steps))

    def train_shares(self, steps: int, shares: Sequence[Share]) -> Sequence[Metrics]:
        return self._in_sync(lambda: train_members(self.inner, steps, shares))

    def evaluate(
        self, agents: Sequence[Algorithm], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> Scores:
        inner, ranks = self.inner, self._ranks
        # Evaluating may change its state, and then every process does all of it.
        if self.drifting_scores or (self.fixed_episodes and self.steps_are_updates):
            return ranks.each(inner.evaluate(agents, episodes, purpose, key))[0]
        requests = split_evaluation(len(agents), episodes, key, ranks.count, self.fixed_episodes)
        before, scores = inner.evaluation_steps, []
        if request := requests.get(ranks.index):
            scores = inner.evaluate(agents[request.agents], request.episodes, purpose, request.key)
        results, steps = zip(*ranks.each((scores, inner.evaluation_steps - before)), strict=True)
        inner.evaluation_steps = before + sum(steps)
        return join_scores(len(agents), requests, dict(enumerate(results)))

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._branch()

    def _in_sync(self, train: Callable[[], Sequence[Metrics]]) -> Sequence[Metrics]:
        sync_members(self.members)
        metrics = train()
        sync_members(self.members)  # their weights agree already, but not their statistics
        return self._ranks.on_main(lambda: metrics)

    def _branch(self) -> None:
        if not self._ranks.is_main:
            branch(self.inner, self._ranks.index)


def sync_members(members: Sequence[object]) -> None:
    """Copy the main process's members to all the others, except for their random generators."""
    agents = [member for member in members if isinstance(member, RLAlgorithm)]
    if agents and (ranks := agents[0].ranks).count > 1:
        sent = ranks.on_main(lambda: storage.dumps([agent.state_dict() for agent in agents]))
        for agent, state in zip(agents, storage.loads(sent), strict=True):
            agent.load_state_dict(state)
            agent.reseed_for_rank()
