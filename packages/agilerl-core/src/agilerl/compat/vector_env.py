"""Vector environments for hand-written loops, in which every step is a real transition."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from torch import Tensor

from agilerl.compat.final_obs import AfterReset, EndingStep, Info, note_step
from agilerl.envs.checks import OLD_TRUNCATION, Precision, WholeNumbers
from agilerl.envs.make import make_registered
from agilerl.envs.spaces import ARRAY_SPACES, Array, Env, channels_first, flatten, pick
from agilerl.errors import UsageError, integer
from agilerl.plugins.extras import import_extra
from agilerl.plugins.translation import translated

_Step = tuple[object, Array, Array, Array, dict[str, Any]]


def make_vect_envs(
    env_name: str | None = None,
    num_envs: int = 1,
    *,
    make_env: Callable[..., Env] | None = None,
    should_async_vector: bool = False,
    **env_kwargs: object,
) -> VectorEnv:
    """A vector environment in this process, or in subprocesses with `should_async_vector`.

    It resets within the step that ends an episode, so every step is a real transition. The
    episode's last observation is then in `info["final_obs"]`, and `Transition` finds it by itself.
    """
    if make_env is None:
        if env_name is None:
            raise UsageError("Give env_name or make_env.")
        make_env = functools.partial(make_registered, env_name)
    make = functools.partial(make_env, **env_kwargs)
    kind = InSubprocesses if should_async_vector else InProcess
    return kind([make] * integer("num_envs", num_envs), autoreset_mode=AutoresetMode.SAME_STEP)


def _check_box2d_available(env_name: str) -> None:
    if env_name.startswith(("BipedalWalker", "CarRacing", "LunarLander")):
        import_extra("Box2D", env_name, "box2d")


def make_skill_vect_envs(env_name: str, skill: Callable[..., Env], num_envs: int = 1) -> VectorEnv:
    """As `make_vect_envs`, with each environment wrapped in `skill`, a subclass of `Skill`."""
    if not callable(skill):
        raise UsageError(
            f"skill must be a subclass of Skill, not {skill!r}. Pass the class itself."
        )
    return make_vect_envs(num_envs=num_envs, make_env=lambda: skill(make_registered(env_name)))


@translated
def observation_space_channels_to_first(space: spaces.Space[object]) -> spaces.Space[object]:
    """Image spaces from [H, W, C] to [C, H, W], also inside Dict and Tuple."""
    return channels_first(space)


@translated
def obs_channels_to_first(obs: Any, expand_dims: bool = False) -> Any:
    """Images, batched or not, from [..., H, W, C] to [..., C, H, W]. Anything else is unchanged.

    `expand_dims` first gives an array a batch axis.
    """
    if expand_dims and isinstance(obs, np.ndarray):
        obs = obs[None]
    if isinstance(obs, Mapping):
        return {key: obs_channels_to_first(part) for key, part in obs.items()}
    if isinstance(obs, tuple):
        return tuple(map(obs_channels_to_first, obs))
    if isinstance(obs, AfterReset) and obs.reached is not None:
        moved, reached = map(obs_channels_to_first, (np.asarray(obs), obs.reached))
        return AfterReset.of(moved, reached, obs.truncated)
    if np.ndim(obs) < 3:
        return obs
    return obs.movedim(-1, -3) if isinstance(obs, Tensor) else np.moveaxis(obs, -1, -3)


class _Guard(gymnasium.Wrapper[object, object, object, object]):
    """Copies a final observation before the reset overwrites it, and checks lossy casts."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._precision = Precision(env.observation_space)
        self._checks = {
            path: WholeNumbers(leaf, path)
            for path, leaf in flatten(env.observation_space).items()
            if isinstance(leaf, ARRAY_SPACES) and np.dtype(leaf.dtype).kind in "iu"
        }

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        obs, reward, terminated, truncated, info = self.env.step(action)
        for path, check in self._checks.items():
            check(pick(obs, path))
        if self._precision:
            self._precision.see(obs, bool(terminated or truncated))
        if terminated or truncated:
            obs, info = copy.deepcopy(obs), {k: _copied(v) for k, v in info.items()}
            if info.get(OLD_TRUNCATION):
                terminated, truncated = False, True
        return obs, reward, terminated, truncated, info


def _copied(value: object) -> object:
    return value.copy() if isinstance(value, np.ndarray) else value


def _mark(obs: Any, finals: dict[int, Any], truncated: Array) -> object:
    """Each leaf of `obs`, marked with the same leaf of the final observations, by env index."""

    def part(key: object) -> object:
        return _mark(obs[key], {index: final[key] for index, final in finals.items()}, truncated)

    if isinstance(obs, dict):
        return {key: part(key) for key in obs}
    if isinstance(obs, tuple):
        return tuple(map(part, range(len(obs))))
    reached = obs.copy()
    for index, final in finals.items():
        reached[index] = final
    return AfterReset.of(obs, reached, truncated)


class _Marking(VectorEnv):
    """Returns `AfterReset` observations from a step that ends an episode."""

    _before: object = None

    def reset(self, **options: Any) -> tuple[object, dict[str, Any]]:
        self._before, info = super().reset(**options)
        return self._before, info

    def step(self, actions: object) -> _Step:
        obs, reward, terminated, truncated, info = super().step(actions)
        ending = None
        if "final_obs" in info and _only_arrays(self.single_observation_space):
            finals = {index: info["final_obs"][index] for index in info["_final_obs"].nonzero()[0]}
            obs, info = _mark(obs, finals, truncated & ~terminated), Info(info)
            ending = EndingStep(flatten(self._before), flatten(obs), reward.copy(), info)
        note_step(ending)
        self._before = obs
        return obs, reward, terminated, truncated, info


def _only_arrays(space: spaces.Space[object]) -> bool:
    return all(leaf.shape is not None for leaf in flatten(space).values())


class InProcess(_Marking, SyncVectorEnv):
    """Between steps, its `envs` are the caller's own, with no wrapper around them."""

    agilerl_steps_envs_as_given = True
    _guards: Sequence[_Guard] = ()

    def step(self, actions: object) -> _Step:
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
