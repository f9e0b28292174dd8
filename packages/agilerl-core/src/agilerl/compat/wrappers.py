"""`RSNorm` for agents, and `Skill` for environments."""

from typing import Any

import gymnasium

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.errors import UsageError
from agilerl.plugins.translation import translated


class _IsStandardised(type):
    def __instancecheck__(cls, agent: object) -> bool:
        return isinstance(agent, RLAlgorithm) and agent.learner.normalizer.standardise


class RSNorm(metaclass=_IsStandardised):
    """Standardise all of an agent's Box observations by their running mean and deviation.

    The statistics are the agent's own, so this switches them on and returns the agent itself.
    They are cloned and saved with it, and every training loop takes it.
    """

    @translated
    def __new__(cls, agent: RLAlgorithm) -> Any:
        if not isinstance(agent, RLAlgorithm):
            raise UsageError(f"RSNorm takes an agent, not {agent!r}.")
        agent.learner.normalizer.standardise = True
        return agent


class AsyncAgentsWrapper:
    """It returns the team itself, since any team takes agents that join and leave."""

    def __new__(cls, agent: RLAlgorithm) -> RLAlgorithm:  # type: ignore[misc]
        if not (isinstance(agent, RLAlgorithm) and agent.players):
            raise UsageError(f"AsyncAgentsWrapper takes a multi-agent algorithm, not {agent!r}.")
        return agent


class Skill(gymnasium.Wrapper):
    """Subclass it, and write `skill_reward`."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result = self.skill_reward(*self.env.step(action))
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise UsageError(
                f"{type(self).__name__}.skill_reward must return obs, reward, terminated, "
                f"truncated and info, not {result!r}."
            )
        obs, reward, terminated, truncated, info = result
        return obs, reward, terminated, truncated, info

    @translated
    def skill_reward(
        self, obs: Any, reward: Any, terminated: bool, truncated: bool, info: dict[str, Any]
    ) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """What one step gave, as the agent is to see it. This one changes nothing."""
        return obs, reward, terminated, truncated, info
