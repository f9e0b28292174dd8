"""Vector environments for hand-written loops, in which every step is a real transition.

They reset within the step that ends an episode, so the observations that it returns begin the next
one. Scripts store those as `next_obs` all the same, so the array itself carries the right ones.
"""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy.typing import NDArray


class AfterReset(np.ndarray[Any, Any]):
    """Observations of a step that ended some episode. Arrays derived from it carry nothing."""

    reached: NDArray[Any] | None = None
    """Where each transition really led."""
    truncated: NDArray[np.bool_] | None = None

    @classmethod
    def of(cls, obs: Any, reached: Any, truncated: Any) -> "AfterReset":
        marked = obs.view(cls)
        marked.reached, marked.truncated = reached, truncated
        return marked


def _marked(obs: Any, reward: Any, terminated: Any, truncated: Any, info: Any) -> Any:
    if "final_obs" in info and isinstance(obs, np.ndarray):
        reached, ended = obs.copy(), info["_final_obs"]
        reached[ended] = list(info["final_obs"][ended])
        obs = AfterReset.of(obs, reached, truncated.copy())
    return obs, reward, terminated, truncated, info


class InProcess(SyncVectorEnv):
    def step(self, actions: Any) -> Any:
        return _marked(*super().step(actions))


class InSubprocesses(AsyncVectorEnv):
    def step(self, actions: Any) -> Any:
        return _marked(*super().step(actions))
