"""Wrappers of agents."""

from typing import Any

from agilerl._errors import UsageError
from agilerl.algorithms.core._agent import RLAlgorithm

__all__ = ["RSNorm"]


class _Switch(type):
    def __instancecheck__(cls, agent: Any) -> bool:
        return isinstance(agent, RLAlgorithm) and agent._learner.scales.standardise


class RSNorm(metaclass=_Switch):
    """Standardise all of an agent's Box observations by their running mean and deviation.

    The statistics are the agent's own, so this returns the agent itself, switched over. They are
    cloned and saved with it, and every training loop takes it.
    """

    def __new__(cls, agent: RLAlgorithm) -> Any:
        if not isinstance(agent, RLAlgorithm):
            raise UsageError(f"RSNorm takes an agent, not {agent!r}.")
        agent._learner.scales.standardise = True
        return agent
