"""Vector environments for hand-written loops, in which every step is a real transition.

They reset within the step that ends an episode, so the observations that it returns begin the next
one. Scripts store those as `next_obs` all the same, so the array itself carries the right ones.
"""

from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from numpy.typing import NDArray

from agilerl.envs._nested import flatten


class AfterReset(np.ndarray[Any, Any]):
    """Observations of a step that ended some episode. Arrays derived from it carry nothing."""

    reached: NDArray[Any] | None = None
    """Where each transition really led."""
    truncated: NDArray[np.bool_] | None = None
    """Where that has a value, though the episode ended."""

    @classmethod
    def of(cls, obs: Any, reached: Any, truncated: Any) -> "AfterReset":
        marked = obs.view(cls)
        marked.reached, marked.truncated = reached, truncated
        return marked


def _mark(obs: Any, finals: dict[int, Any], truncated: Any) -> Any:
    """Each leaf of `obs`, marked with the same leaf of the lanes' last observations."""

    def part(key: Any) -> Any:
        return _mark(obs[key], {lane: final[key] for lane, final in finals.items()}, truncated)

    if isinstance(obs, dict):
        return {key: part(key) for key in obs}
    if isinstance(obs, tuple):
        return tuple(map(part, range(len(obs))))
    reached = obs.copy()
    for lane, final in finals.items():
        reached[lane] = final
    return AfterReset.of(obs, reached, truncated)


class _Marking:
    def step(self: Any, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(actions)  # type: ignore[misc]
        if "final_obs" in info and _only_arrays(self.single_observation_space):
            finals = {lane: info["final_obs"][lane] for lane in info["_final_obs"].nonzero()[0]}
            obs = _mark(obs, finals, truncated & ~terminated)
        return obs, reward, terminated, truncated, info


def _only_arrays(space: Any) -> bool:
    return all(leaf.shape is not None for leaf in flatten(space).values())


class InProcess(_Marking, SyncVectorEnv):
    pass


class InSubprocesses(_Marking, AsyncVectorEnv):
    pass
