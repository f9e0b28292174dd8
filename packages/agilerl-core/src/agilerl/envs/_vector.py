"""Vector environments for hand-written loops, in which every step is a real transition.

They reset within the step that ends an episode, so the observations that it returns begin the next
one. `AfterReset` carries the last ones.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from agilerl.envs._after_reset import AfterReset, Ending, Info, note_step
from agilerl.envs._fidelity import Precision, WholeNumbers
from agilerl.envs._group import OLD_TRUNCATION, Env
from agilerl.envs._nested import flatten, pick
from agilerl.envs._spaces import ARRAY_SPACES


class _Guard(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Keeps an environment's answers from being overwritten by its reset, or cut by their type."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._precision = Precision(env.observation_space)
        self._checks = {
            path: WholeNumbers(leaf, path)
            for path, leaf in flatten(env.observation_space).items()
            if isinstance(leaf, ARRAY_SPACES) and np.dtype(leaf.dtype).kind in "iu"
        }

    def step(self, action: Any) -> Any:
        obs, reward, terminated, truncated, info = self.env.step(action)
        for path, check in self._checks.items():
            check(pick(obs, path))
        if self._precision:
            self._precision.see(obs, bool(terminated or truncated))
        if terminated or truncated:
            obs, info = copy.deepcopy(obs), {k: _own(v) for k, v in info.items()}
            if info.get(OLD_TRUNCATION):
                terminated, truncated = False, True
        return obs, reward, terminated, truncated, info


def _own(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray) else value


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
    _before: object = None

    def reset(self: Any, **options: Any) -> Any:
        self._before, info = super().reset(**options)  # type: ignore[misc]
        return self._before, info

    def step(self: Any, actions: Any) -> Any:
        obs, reward, terminated, truncated, info = super().step(actions)  # type: ignore[misc]
        ending = None
        if "final_obs" in info and _only_arrays(self.single_observation_space):
            finals = {lane: info["final_obs"][lane] for lane in info["_final_obs"].nonzero()[0]}
            obs, info = _mark(obs, finals, truncated & ~terminated), Info(info)
            ending = Ending(flatten(self._before), flatten(obs), reward.copy(), info)
        note_step(ending)
        self._before = obs
        return obs, reward, terminated, truncated, info


def _only_arrays(space: gymnasium.Space[Any]) -> bool:
    return all(leaf.shape is not None for leaf in flatten(space).values())


class InProcess(_Marking, SyncVectorEnv):
    """Its `envs` are the caller's own, with no wrapper around them."""

    _guards: Sequence[_Guard] = ()

    def step(self, actions: Any) -> Any:
        envs = self.envs
        if [guard.env for guard in self._guards] != envs:
            self._guards = list(map(_Guard, envs))
        try:
            self.envs = list(self._guards)
            return super().step(actions)
        finally:
            self.envs = envs


class InSubprocesses(_Marking, AsyncVectorEnv):
    def __init__(self, makers: Sequence[Callable[[], Env]], **options: Any) -> None:
        super().__init__([functools.partial(_guarded, make) for make in makers], **options)


def _guarded(make: Callable[[], Env]) -> Env:
    return _Guard(make())
