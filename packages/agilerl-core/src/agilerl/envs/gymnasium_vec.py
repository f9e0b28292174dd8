"""A `VecEnv` over a Gymnasium vector environment, in any autoreset mode."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from agilerl.envs import records
from agilerl.envs.checks import Precision
from agilerl.envs.make import Task
from agilerl.envs.masks import NAMES, as_mask, in_info, key_in_space, vector_mask_method
from agilerl.envs.resume import Replayed
from agilerl.envs.spaces import flatten, nest
from agilerl.envs.stepper import OLD_TRUNCATION, Traits, time_limit
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.errors import UsageError
from agilerl.reopening import is_reopening


class GymnasiumVecEnv(VecEnv):
    """Any Gymnasium vector environment, with its wrappers. It keeps no log to resume from."""

    independent = False

    def __init__(self, env: VectorEnv, swap_channels: bool = False) -> None:
        spaces = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, *spaces, swap_channels, Traits.of(env))
        self._env, self._seed = env, 0
        self._write = records.writer(env.single_observation_space, swap_channels)
        self._precision = None if is_reopening() else Precision(env.single_observation_space)
        self._mask_key = key_in_space(*spaces)
        # Sync and async envs of one task share their metadata, so the attribute is the safer.
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))
        self._live = np.arange(self.count)  # the lanes whose next step is not a reset

    @functools.cached_property
    def _mask_method(self) -> Callable[[], object] | None:
        return vector_mask_method(self._env, self.action_space)

    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        # One seed is all that every vector env takes. VecEnv derive theirs from it.
        self._seed, self._live = int(seeds[0]), np.arange(self.count)
        self._show(*self._env.reset(seed=self._seed))

    def renew(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        """Nothing is left to do: `step` has seen to it."""

    def step(self, actions: Array, active: Array) -> Step:
        lanes, before = self._live, self.obs.take(self._live, 0)
        self._before_step(lanes, before)
        given = records.several(self.action_space, actions)
        obs, reward, terminated, truncated, info = self._env.step(given)
        terminated = np.asarray(terminated, bool)
        ended = np.logical_or(terminated, truncated)
        last = info.get("final_info", info)
        if OLD_TRUNCATION in last:
            terminated = terminated & ~np.asarray(last[OLD_TRUNCATION], bool)
        self._show(obs, info)
        if self._precision:
            self._precision.see(obs, int(ended.sum()))
        after, mask = self.obs, self.mask
        if self._mode is AutoresetMode.NEXT_STEP:
            self._live = (~ended).nonzero()[0]
        elif ended.any():
            after, mask = self._finish(ended, info)
        columns = (actions, np.asarray(reward, np.float64), after, mask, terminated, ended)
        return self._mended(Step(lanes, before, *[column.take(lanes, 0) for column in columns]))

    def _finish(self, ended: Array, info: Mapping[str, Any]) -> tuple[Array, Array]:
        """Returns where the step led, and leaves the next episodes' starts in `obs` and `mask`."""
        after, mask = self.obs.copy(), self.mask.copy()
        if self._mode is AutoresetMode.SAME_STEP:
            for lane in ended.nonzero()[0]:
                self._write(after, lane, info["final_obs"][lane])
            final = self._masks(after, info.get("final_info", {}), ask=False)
            np.copyto(mask, final, where=ended[:, None])
        else:
            self._show(*self._env.reset(options={"reset_mask": ended.copy()}))
            self.obs[~ended], self.mask[~ended] = after[~ended], mask[~ended]
        return after, mask

    def _show(self, obs: Any, info: Mapping[str, Any]) -> None:
        self._write(self.obs, slice(None), obs)
        self.mask[:] = self._masks(self.obs, info)

    def _masks(self, obs: Array, info: Mapping[str, Any], ask: bool = True) -> Array | bool:
        if key := in_info(info):
            masks = records.flat_mask(self.action_space, info[key])
            return masks | ~info[f"_{key}"][:, None] if f"_{key}" in info else masks
        if self._mask_key:
            return as_mask(nest(flatten(obs))[self._mask_key])
        if self._mask_method and ask:
            return records.flat_mask(self.action_space, self._mask_method())
        return True

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        self.start(range(self.count), [state["seed"]])
        return list(range(self.count))

    def close(self) -> None:
        self._env.close()


class NoNativeError(UsageError):
    def __init__(self, reason: str) -> None:
        super().__init__(f'Vectorization "native" cannot run this task: {reason}. Use "auto".')


class NativeVecEnv(Replayed, GymnasiumVecEnv):
    def __init__(self, task: Task, count: int) -> None:
        if task.id is None:
            raise NoNativeError("it is a function, not a registered id")
        if task.wrappers:
            raise NoNativeError("wrappers apply only to single environments")
        with task() as single:
            spaces = single.observation_space, single.action_space
            spec, self.time_limit = single.unwrapped.spec, time_limit(single)
            if any(hasattr(type(single.unwrapped), name) for name in NAMES):
                raise NoNativeError("its action mask comes from a method")
        if spec is None or spec.vector_entry_point is None:
            raise NoNativeError(f"{task.id} has no vector_entry_point")
        with contextlib.ExitStack() as undo:
            env = self._make(task, gymnasium.spec(spec.id), count)
            undo.callback(env.close)
            if (env.single_observation_space, env.single_action_space) != spaces:
                raise NoNativeError("the spaces of its vector environment are different ones")
            if "autoreset_mode" not in env.metadata:
                raise NoNativeError("its vector environment does not state its autoreset_mode")
            super().__init__(env)
            undo.pop_all()

    def _make(self, task: Task, spec: gymnasium.envs.registration.EnvSpec, count: int) -> VectorEnv:
        config = {key: value for key, value in task.config.items() if key != "disable_env_checker"}
        if config.pop("max_episode_steps", None) == -1:
            raise NoNativeError("its vector environment cannot run without a time limit")
        try:
            if self.time_limit:
                # No TimeLimit wrapper goes around it, and `**kwargs` might swallow the limit.
                entry = spec.vector_entry_point
                creator = entry if callable(entry) else load_env_creator(str(entry))
                if "max_episode_steps" not in inspect.signature(creator).parameters:
                    raise TypeError("it takes no max_episode_steps")
                config["max_episode_steps"] = self.time_limit
            return gymnasium.make_vec(spec, count, "vector_entry_point", **config)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise NoNativeError(f"its vector environment could not be made ({cause})") from error
