"""Gymnasium's environments as a `VecEnv`: a list of single ones, or a vector environment."""

import contextlib
import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from agilerl.envs.checks import (
    OLD_TRUNCATION,
    Precision,
    checked_reset,
    checked_step,
    observation_writer,
)
from agilerl.envs.faults import Handling
from agilerl.envs.goals import goal_rewards
from agilerl.envs.make import Task, close_all, refuse_repeats
from agilerl.envs.masks import (
    NAMES,
    as_mask,
    flat_mask,
    in_info,
    key_in_space,
    mask_method,
    vector_mask_method,
)
from agilerl.envs.spaces import Array, Env, env_value, flatten, nest, vector_value
from agilerl.envs.vec import Outcome, Step, VecEnv
from agilerl.envs.wrappers import EnvProperties, layers_of, time_limit
from agilerl.errors import UsageError
from agilerl.reopening import is_reopening

if TYPE_CHECKING:
    from torch import Tensor

Info = Mapping[str, Any]


class SyncVecEnv(VecEnv):
    """Steps single environments one by one. That is faster than Gymnasium's `SyncVectorEnv`."""

    def __init__(
        self, envs: Sequence[Env], swap_channels: bool = False, task: Task | None = None
    ) -> None:
        """`task` is what made them, and makes another in the place of one that stays broken."""
        super().__init__(len(envs), EnvProperties.of(envs[0]), swap_channels)
        refuse_repeats(envs)
        self._task, self._handling = task, task.handling if task else Handling()
        self.envs, observed = list(map(self._handling.wrap, envs)), envs[0].observation_space
        self.infos: list[Info] = [{}] * len(envs)
        self._strikes: dict[int, int] = {}
        """By environment, the faults since it last ended an episode."""
        self._write = observation_writer(observed, swap_channels)
        self._precision = None if is_reopening() else Precision(observed)
        self._discrete = isinstance(self.action_space, spaces.Discrete)
        named = self.action_space if isinstance(self.action_space, spaces.Dict) else {}
        are_choices = all(isinstance(part, spaces.Discrete) for part in named.values())
        self._choices = list(named.keys()) if are_choices else []
        self._mask_key = key_in_space(observed, self.action_space)
        self._mask_methods: dict[int, Callable[[], object] | None] = {}
        self._has_masks = bool(self._mask_key)  # until a mask is seen, none needs clearing
        self._checked = False  # whether the first step has been held to Gymnasium's interface

    def reset_simulator(self, indices: list[int], seeds: list[int]) -> None:
        for index, seed in zip(indices, seeds, strict=True):
            try:
                env = self._renewed(index) if self._strikes.get(index, 0) > 1 else self.envs[index]
                obs, info = env.reset(seed=seed) if self._checked else checked_reset(env, seed)
            except Exception as error:
                self._fail(index, error, "reset")
                continue
            self._write(self.obs, index, obs)
            if index not in self._mask_methods:
                self._mask_methods[index] = mask_method(env, self.action_space)
                self._has_masks |= bool(self._mask_methods[index])
            if self._has_masks or (info and in_info(info)):
                self._read_mask(index, obs, info, terminated=False)
            if self._precision is not None:
                self._watch_precision(obs, ended=False)

    def _fail(self, index: int, error: Exception, method: str) -> None:
        self.failures.append(([index], self._handling.cause_of(error, method)))
        self._strikes[index] = self._strikes.get(index, 0) + 1

    def _renewed(self, index: int) -> Env:
        """A reset has not mended it."""
        if self._task and not self._task.is_lent:
            with contextlib.suppress(Exception):
                self.envs[index].close()
            self.envs[index] = self._handling.wrap(_made_again(self._task))
            self._mask_methods.pop(index, None)
            self._strikes[index] = 0
        return self.envs[index]

    def step_simulator(self, indices: Array, actions: Array) -> Outcome:
        envs, rows, write, checked = self.envs, self.obs, self._write, self._checked
        values, infos = self._action_values(actions), self.infos
        rewards: list[object] = []
        terminals, ends = np.zeros(len(indices), bool), np.zeros(len(indices), bool)
        for index in indices.tolist():
            env, action = envs[index], values[index]
            try:
                obs, reward, terminated, truncated, info = (
                    env.step(action) if checked else checked_step(env, action)
                )
            except Exception as error:
                self._fail(index, error, "step")
                rewards.append(0)
                continue
            write(rows, index, obs)
            infos[index] = info
            if self._has_masks or (info and in_info(info)):
                self._read_mask(index, obs, info, terminated)
            if self._precision is not None:
                self._watch_precision(obs, terminated or truncated)
            if terminated or truncated:
                ends[len(rewards)] = True
                terminals[len(rewards)] = bool(terminated and not info.get(OLD_TRUNCATION))
                self._strikes.pop(index, None)
            rewards.append(reward.item() if type(reward) is np.ndarray else reward)
        self._checked = True
        return np.array(rewards, np.float64), terminals, ends

    def _action_values(self, actions: Array) -> Sequence[object] | Array:
        """Copies, since an environment may change its action in place."""
        if self._discrete:
            return actions.tolist()
        if actions.ndim > 1:
            return actions.copy()
        if self._choices:
            return [dict(zip(self._choices, row, strict=True)) for row in actions.tolist()]
        return [env_value(self.action_space, row) for row in actions]

    def _watch_precision(self, obs: object, ended: bool) -> None:
        if self._precision:
            self._precision.see(obs, bool(ended))
        else:
            self._precision = None

    def _read_mask(
        self, index: int, obs: Mapping[str, object], info: Info, terminated: bool
    ) -> None:
        if (shape := self.mask.shape[1:]) == (0,):
            return
        given = info[key] if (key := in_info(info)) else None
        if given is None and self._mask_key:
            given = as_mask(obs[self._mask_key])
        if given is None and not terminated and (method := self._mask_methods.get(index)):
            given = method()
        if type(given) is not np.ndarray or given.shape != shape or given.dtype.kind not in "biu":
            given = True if given is None else flat_mask(self.action_space, given)
            if np.size(given) > shape[0]:
                raise UsageError(
                    f"One environment gave a batch of action masks: {np.shape(given)}."
                )
        self.mask[index], self._has_masks = given, True

    def info(self, index: int) -> Info:
        return self.infos[index]

    def goal_rewards(self, achieved: Array, desired: Array) -> Array | None:
        return goal_rewards(self.envs[0], achieved, desired)

    def close(self) -> None:
        envs, self.envs = self.envs, []
        close_all(() if self._task and self._task.is_lent else envs)


def _made_again(task: Task) -> Any:
    """It has been made before, so a failure is no fault of the user's settings."""
    try:
        return task.build(checked=False)
    except UsageError as error:
        raise error.__cause__ or error from None


class GymnasiumVecEnv(VecEnv):
    """Any Gymnasium vector environment, with its wrappers, in any autoreset mode.

    It may return torch tensors. Then it is given tensors too, if it has a `device` attribute or
    its tensors are not on the CPU.
    """

    independent = seeds_per_env = resumable = False

    def __init__(
        self,
        env: VectorEnv,
        swap_channels: bool = False,
        properties: EnvProperties | None = None,
        task: Task | None = None,
    ) -> None:
        super().__init__(env.num_envs, properties or EnvProperties.of(env), swap_channels)
        self._task, self._handling = task, task.handling if task else Handling()
        self._strikes = 0  # faults since an episode last ended
        self._info: Info = {}
        self._ended = np.zeros(env.num_envs, bool)
        self._env, observed = env, env.single_observation_space
        self._write = observation_writer(observed, swap_channels)
        self._precision = None if is_reopening() else Precision(observed)
        self._mask_key = key_in_space(observed, self.action_space)
        # Sync and async envs of one task share their metadata, so the attribute is the safer.
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))
        self._resets_next_step = self._mode is AutoresetMode.NEXT_STEP
        self._running = np.arange(self.num_envs)
        """The indices whose next step is a transition, and not a reset."""
        self._has_masks = False  # until a mask is seen, none needs clearing
        self._gives_tensors = False
        self._device: object = None
        """Where it takes tensors, if it does."""

    @functools.cached_property
    def _mask_method(self) -> Callable[[], object] | None:
        return vector_mask_method(self._env, self.action_space)

    def reset_simulator(self, indices: list[int], seeds: list[int]) -> None:
        self._running = np.arange(self.num_envs)
        try:
            if self._strikes > 1 and self._task and not self._task.is_lent:
                with contextlib.suppress(Exception):
                    self._handling.call(self._env.close)
                self._env, self._strikes = _made_again(self._task), 0
                vars(self).pop("_mask_method", None)
            # One seed is all that every vector environment takes.
            obs, info = self._handling.call(self._env.reset, **self._handling.seeding(seeds[0]))
        except Exception as error:
            self._fail(error, "reset")
            return
        if tensor_devices := [leaf.device for leaf in flatten(obs).values() if _is_tensor(leaf)]:
            self._gives_tensors = True
            declared = any(hasattr(layer, "device") for layer in layers_of(self._env))
            if declared or tensor_devices[0].type != "cpu":
                self._device = tensor_devices[0]
        self._has_masks = self._has_masks or bool(self._mask_key or self._mask_method)
        self._read(*self._received(obs, info))

    def _fail(self, error: Exception, method: str) -> None:
        self.failures.append((list(range(self.num_envs)), self._handling.cause_of(error, method)))
        self._strikes += 1

    def stepping(self, active: Array) -> Array:
        return self._running

    def step_simulator(self, indices: Array, actions: Array) -> Outcome:
        values = vector_value(self.action_space, actions)
        given = values if self._device is None else _to_torch(values, self._device)
        try:
            result = self._handling.call(self._env.step, given)
        except Exception as error:
            self._fail(error, "step")
            never = np.zeros(len(indices), bool)
            return np.zeros(len(indices)), never, never
        obs, reward, terminated, truncated, info = (
            self._received(*result) if self._gives_tensors else result
        )
        terminated = np.asarray(terminated, bool)
        ended = np.logical_or(terminated, truncated)
        self._info, self._ended = result[-1], ended
        if self._strikes and ended.any():
            self._strikes = 0
        if info and OLD_TRUNCATION in (final := info.get("final_info", info)):
            terminated = terminated & ~np.asarray(final[OLD_TRUNCATION], bool)
        self._read(obs, info)
        if self._precision is not None:
            self._precision.see(obs, int(ended.sum()))
            self._precision = self._precision or None
        if self._resets_next_step:
            self._running = (~ended).nonzero()[0]
        elif self._mode is AutoresetMode.SAME_STEP and ended.any():
            self._read_final(ended, info)
        reward = np.asarray(reward, np.float64)
        return reward.take(indices, 0), terminated.take(indices, 0), ended.take(indices, 0)

    def _read_final(self, ended: Array, info: Info) -> None:
        """Put the episodes' last observations in place of the first ones of those that follow."""
        self._next_episodes = self.obs[ended], self.mask[ended]
        for index in ended.nonzero()[0]:
            self._write(self.obs, index, info["final_obs"][index])
        final = self._masks(info.get("final_info", {}), ask=False)
        np.copyto(self.mask, final, where=ended[:, None])

    def autoreset(self, step: Step) -> None:
        if self._resets_next_step or not (ended := step.ended).any():
            return
        if self._mode is AutoresetMode.SAME_STEP:
            self.obs[ended], self.mask[ended] = self._next_episodes
            return
        others = ~ended
        kept = self.obs[others], self.mask[others]
        reset_mask = ended.copy() if self._device is None else _to_torch(ended.copy(), self._device)
        try:
            result = self._handling.call(self._env.reset, options={"reset_mask": reset_mask})
        except Exception as error:
            self._fail(error, "reset")
            return
        self._read(*self._received(*result))
        self.obs[others], self.mask[others] = kept

    def _received(self, *result: Any) -> tuple[Any, ...]:
        """What `reset` or `step` returned, without tensors."""
        if not self._gives_tensors:
            return result
        return *map(_to_numpy, result[:-1]), _numpy_info(result[-1])

    def _read(self, obs: object, info: Info) -> None:
        self._write(self.obs, slice(None), obs)
        if self._has_masks or (info and in_info(info)):
            self.mask[...], self._has_masks = self._masks(info), True

    def _masks(self, info: Info, ask: bool = True) -> Array | bool:
        if info and (key := in_info(info)):
            masks = flat_mask(self.action_space, info[key])
            # Gymnasium notes under `_key` which environments gave `key` at all.
            return masks | ~info[f"_{key}"][:, None] if f"_{key}" in info else masks
        if self._mask_key:
            return as_mask(nest(flatten(self.obs))[self._mask_key])
        if self._mask_method and ask:
            return flat_mask(self.action_space, self._mask_method())
        return True

    def info(self, index: int) -> Info:
        is_final = self._mode is AutoresetMode.SAME_STEP and self._ended[index]
        return row_of(self._info.get("final_info", self._info) if is_final else self._info, index)

    def goal_rewards(self, achieved: Array, desired: Array) -> Array | None:
        return goal_rewards(self._env, achieved, desired)

    def close(self) -> None:
        if not (self._task and self._task.is_lent):
            self._env.close()


def row_of(info: Info, index: int) -> Info:
    """One environment's part of a vector environment's info. `_key` says which have `key`."""
    row: dict[str, object] = {}
    for key, value in info.items():
        is_flag = isinstance(key, str) and key.startswith("_") and key[1:] in info
        if is_flag or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        if isinstance(value, Mapping):
            row[key] = row_of(value, index)
        else:
            by_env = isinstance(value, list | tuple) or bool(getattr(value, "shape", ()))
            row[key] = _to_numpy(value[index] if by_env else value)
    return row


def _is_tensor(value: object) -> TypeGuard["Tensor"]:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def _to_numpy(value: object) -> object:
    if _is_tensor(value):
        return value.numpy(force=True)
    if isinstance(value, Mapping):
        return {key: _to_numpy(part) for key, part in value.items()}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype == object):
        return list(map(_to_numpy, value))
    return tuple(map(_to_numpy, value)) if isinstance(value, tuple) else value


def _numpy_info(info: Info) -> Info:
    """Only the entries that are read. The others may be large, and stay on their device."""
    read = (*NAMES, *(f"_{name}" for name in NAMES), OLD_TRUNCATION, "final_obs")
    final = {"final_info": _numpy_info(info["final_info"])} if "final_info" in info else {}
    return {key: _to_numpy(info[key]) for key in read if key in info} | final


def _to_torch(value: object, device: object) -> object:
    as_tensor = sys.modules["torch"].as_tensor
    return nest({name: as_tensor(leaf, device=device) for name, leaf in flatten(value).items()})


class NoNativeError(UsageError):
    def __init__(self, reason: str) -> None:
        super().__init__(f'Vectorization "native" cannot run this task: {reason}. Use "auto".')


class NativeVecEnv(GymnasiumVecEnv):
    """A registered id's own vector environment, if that is the same task as its single one."""

    resumable = True

    def __init__(self, task: Task, num_envs: int) -> None:
        if task.id is None:
            raise NoNativeError("it is a function, not a registered id")
        if task.wrappers:
            raise NoNativeError("wrappers apply only to single environments")
        with task() as single:
            expected = single.observation_space, single.action_space
            spec, limit = single.unwrapped.spec, time_limit(single)
            if any(hasattr(type(single.unwrapped), name) for name in NAMES):
                raise NoNativeError("its action mask comes from a method")
        if spec is None or spec.vector_entry_point is None:
            raise NoNativeError(f"{task.id} has no vector_entry_point")
        with contextlib.ExitStack() as undo:
            env = _make_vector_env(task, gymnasium.spec(spec.id), num_envs, limit)
            undo.callback(env.close)
            if (env.single_observation_space, env.single_action_space) != expected:
                raise NoNativeError("the spaces of its vector environment are different ones")
            if "autoreset_mode" not in env.metadata:
                raise NoNativeError("its vector environment does not state its autoreset_mode")
            properties = dataclasses.replace(EnvProperties.of(env), time_limit=limit)
            super().__init__(env, properties=properties)
            undo.pop_all()


def _make_vector_env(task: Task, spec: EnvSpec, num_envs: int, limit: int | None) -> VectorEnv:
    config = {key: value for key, value in task.config.items() if key != "disable_env_checker"}
    if config.pop("max_episode_steps", None) == -1:
        raise NoNativeError("its vector environment cannot run without a time limit")
    try:
        if limit:
            # No TimeLimit wrapper goes around it, and `**kwargs` might swallow the limit.
            entry = spec.vector_entry_point
            creator = entry if callable(entry) else load_env_creator(str(entry))
            if "max_episode_steps" not in inspect.signature(creator).parameters:
                raise TypeError("it takes no max_episode_steps")
            config["max_episode_steps"] = limit
        return gymnasium.make_vec(spec, num_envs, "vector_entry_point", **config)
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise NoNativeError(f"its vector environment could not be made ({cause})") from error
