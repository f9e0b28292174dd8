"""One population in each launched process, with environments of its own and pooled gradients."""

from collections.abc import Sequence
from typing import Any

from agilerl._ranks import Ranks
from agilerl.algorithms.core._networked import agree
from agilerl.protocols import Population, Purpose, State
from agilerl.training._scale._around import Around, branch, scores_of


class DataParallel(Around):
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
