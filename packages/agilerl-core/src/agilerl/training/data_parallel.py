"""One population in each launched process, with environments of its own and pooled gradients."""

from collections.abc import Sequence
from typing import Any

from agilerl import storage
from agilerl.algorithms.agent import RLAlgorithm
from agilerl.distributed import Ranks
from agilerl.protocols import Population, Purpose, State
from agilerl.training.population_wrapper import PopulationWrapper, branch, scores_of


class DataParallel(PopulationWrapper):
    """The main process's members count, and so does its state. All see the same scores."""

    def __init__(self, inner: Population, ranks: Ranks) -> None:
        super().__init__(inner)
        self._ranks = ranks
        self._go_apart()

    def _go_apart(self) -> None:
        if not self._ranks.is_main:
            branch(self.inner, self._ranks.index)

    def train(self, steps: int) -> list[dict[str, Any]]:
        agree(self.members)
        metrics = self.inner.train(steps)
        agree(self.members)  # their weights do already, but not their statistics and records
        return self._ranks.on_main(lambda: metrics)

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        inner, ranks = self.inner, self._ranks
        if getattr(inner, "drifting_scores", False):  # evaluating is part of how they drift
            return ranks.each(inner.evaluate(agents, episodes, purpose, key))[0]
        errands = self._errands(len(agents), episodes, key, ranks.count)
        before, own = inner.evaluation_steps, errands.get(ranks.index)
        found = own and inner.evaluate(agents[own.agents], own.episodes, purpose, own.key)
        results, steps = zip(*ranks.each((found, inner.evaluation_steps - before)), strict=True)
        inner.evaluation_steps = before + sum(steps)
        return scores_of(len(agents), errands, results)

    def load_state_dict(self, state: State) -> None:
        self.inner.load_state_dict(state)
        self._go_apart()


def agree(members: Sequence[object]) -> None:
    """Make every process's members what the main one's are, but for their random numbers."""
    agents = [member for member in members if isinstance(member, RLAlgorithm)]
    if agents and (ranks := agents[0].ranks).count > 1:
        sent = ranks.on_main(lambda: storage.dumps([agent.state_dict() for agent in agents]))
        for agent, state in zip(agents, storage.loads(sent), strict=True):
            agent.load_state_dict(state)
            agent.reseed_for_rank()
