"""Old names."""

from agilerl.training.on_policy import RolloutSource


class RolloutCollector(RolloutSource):
    lanes = property(lambda self: self.envs)
    finished = property(RolloutSource.finished_returns)
    clear_memories, gather = RolloutSource.clear_states, RolloutSource.collect
