"""Environments that teach one part of a task."""

from typing import Any

import gymnasium

from agilerl._errors import UsageError
from agilerl.plugins._paths import plugin_attributes

__all__ = ["Skill"]
__getattr__ = plugin_attributes(__name__)


class Skill(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Subclass it, and write `skill_reward`."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        result: Any = self.skill_reward(*self.env.step(action))
        if not isinstance(result, tuple | list) or len(result) != 5:
            raise UsageError(
                f"{type(self).__name__}.skill_reward must return obs, reward, terminated, "
                f"truncated and info, not {result!r}."
            )
        return tuple(result)

    def skill_reward(
        self, obs: Any, reward: Any, terminated: bool, truncated: bool, info: dict[str, Any]
    ) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        """What one step gave, as the agent is to see it. This one changes nothing."""
        return obs, reward, terminated, truncated, info
