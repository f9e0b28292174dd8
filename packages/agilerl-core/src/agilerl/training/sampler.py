"""Old names."""

from typing import Any

from agilerl.training.off_policy import ReplayUpdater


class Sampler(ReplayUpdater):
    def __init__(self, memory: Any, engine: Any, members: Any, alpha: Any) -> None:
        super().__init__(memory, members, alpha)
        self._given = engine

    def begin(self, members: Any, engine: Any = None) -> None:
        super().begin(members, self._given)

    settle = ReplayUpdater.update_priorities
    priorities = property(lambda self: self.prioritized.priorities)
