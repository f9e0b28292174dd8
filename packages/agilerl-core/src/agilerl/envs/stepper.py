"""Steps single environments one after another: the same code in this process and in a worker."""

import contextlib
import random
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit

from agilerl.envs.checks import Precision, first_reset, first_step
from agilerl.envs.make import Task
from agilerl.envs.masks import as_mask, in_info, key_in_space, mask_method
from agilerl.envs.randomness import seed_globals
from agilerl.envs.records import Array, flat_mask, one, writer
from agilerl.envs.running_stats import layers_of, left_out
from agilerl.errors import UsageError
from agilerl.reopening import is_reopening, reopening

Env = gymnasium.Env[Any, Any]
OLD_TRUNCATION = "TimeLimit.truncated"


def refuse_repeats(envs: Iterable[Env], seen: set[int] | None = None) -> None:
    """`seen` holds the `id` of each unwrapped environment so far, and gains those of `envs`."""
    seen = set() if seen is None else seen
    for env in envs:
        if id(env.unwrapped) in seen:
            raise UsageError(
                "The task's function returns one environment again and again. It must make a new "
                "one at each call."
            )
        seen.add(id(env.unwrapped))


def make_envs(task: Task, count: int, in_use: Sequence[Env] = ()) -> list[Env]:
    """New environments, none of them among those `in_use`. A failure leaves none open."""
    envs: list[Env] = []
    seen = {id(env.unwrapped) for env in in_use}
    try:
        while len(envs) < count:
            env = task(checked=not envs)
            refuse_repeats([env], seen)
            envs.append(env)
            for space in (env.observation_space, env.action_space):  # it may sample from them
                space.seed(random.getrandbits(31))
    except BaseException:
        close_all(envs)
        raise
    return envs


def close_all(envs: Iterable[Env]) -> None:
    with contextlib.ExitStack() as stack:  # goes on after one that fails
        for env in envs:
            stack.callback(env.close)


def time_limit(env: Any) -> int | None:
    return env.spec.max_episode_steps if env.spec else None


class Traits(NamedTuple):
    has_time_limit: bool
    left_out: Sequence[str] = ()
    """Wrappers whose running statistics the agent keeps instead."""

    @classmethod
    def of(cls, env: object) -> "Traits":
        # An environment that was not made from an id has no spec to hold its limit.
        wrapped = any(isinstance(layer, TimeLimit) for layer in layers_of(env))
        return cls(wrapped or bool(time_limit(env)), left_out(env))


class EnvStepper:
    """Writes what each environment shows into its row of `obs` and `mask`."""

    def __init__(self, envs: Sequence[Env], obs: Array, mask: Array, swap_channels: bool) -> None:
        refuse_repeats(envs)
        self.envs, self.obs, self.mask = envs, obs, mask
        self._space = envs[0].action_space
        self._write = writer(envs[0].observation_space, swap_channels)
        self._precision = None if is_reopening() else Precision(envs[0].observation_space)
        self._methods: dict[int, Callable[[], object] | None] = {}
        self._mask_key = key_in_space(envs[0].observation_space, self._space)
        # Until a mask is seen, none needs clearing.
        self._masked = bool(self._mask_key)
        self._stepped = False  # until then, what the environments return is checked

    def reset(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        for lane, seed in zip(lanes, seeds, strict=True):
            env = self.envs[lane]
            obs, info = env.reset(seed=seed) if self._stepped else first_reset(env, seed=seed)
            self._write(self.obs, lane, obs)
            if lane not in self._methods:
                self._methods[lane] = mask_method(env, self._space)
                self._masked = self._masked or bool(self._methods[lane])
            if self._masked or in_info(info):
                self._read_mask(lane, obs, info)
            if self._precision is not None:
                self._watch(obs, False)

    def step(self, lanes: Array, actions: Array) -> tuple[Array, Array, Array]:
        """Rewards, and which episodes terminated and which ended in any way."""
        envs, rows, write = self.envs, self.obs, self._write
        rewards, terminals, ends = [], [], []
        for lane, action in zip(lanes.tolist(), self._values(actions), strict=True):
            result = envs[lane].step(action) if self._stepped else first_step(envs[lane], action)
            obs, reward, terminated, truncated, info = result
            write(rows, lane, obs)
            if self._masked or (info and in_info(info)):
                self._read_mask(lane, obs, info, terminated)
            if self._precision is not None:
                self._watch(obs, terminated or truncated)
            rewards.append(reward.item() if type(reward) is np.ndarray else reward)
            # Environments written for Gym end in one way, and say in the info if time ran out.
            terminals.append(bool(terminated and not info.get(OLD_TRUNCATION)))
            ends.append(bool(terminated or truncated))
        self._stepped = True
        return np.array(rewards, np.float64), np.array(terminals, bool), np.array(ends, bool)

    def _values(self, actions: Array) -> Any:
        """Copies, since an environment may change its action in place."""
        if isinstance(self._space, spaces.Discrete):
            return actions.tolist()
        if actions.ndim > 1:
            return actions.copy()
        return [one(self._space, row) for row in actions]

    def _watch(self, obs: Any, ended: bool) -> None:
        if self._precision:
            self._precision.see(obs, bool(ended))
        else:
            self._precision = None

    def _read_mask(self, lane: int, obs: Any, info: dict[str, Any], over: bool = False) -> None:
        if (shape := self.mask.shape[1:]) == (0,):
            return
        given = info[key] if (key := in_info(info)) else None
        if given is None and self._mask_key:
            given = as_mask(obs[self._mask_key])
        if given is None and not over and (method := self._methods.get(lane)):
            given = method()
        if type(given) is not np.ndarray or given.shape != shape or given.dtype.kind not in "biu":
            given = True if given is None else flat_mask(self._space, given)
            if np.size(given) > shape[0]:
                raise UsageError(
                    f"One environment gave a batch of action masks: {np.shape(given)}."
                )
        self.mask[lane], self._masked = given, True


class Hosted:
    """A group in a worker. Arrays travel as bare bytes, which is far quicker than pickle."""

    def __init__(self, task: Task, count: int, seed: int, reopened: bool) -> None:
        seed_globals([seed])  # this process's generators are the environments' alone
        self._envs, self._reopened = make_envs(task, count), reopened

    def describe(self) -> tuple[Any, Any, Traits]:
        first = self._envs[0]
        return first.observation_space, first.action_space, Traits.of(first)

    def arrange(self, obs: Array, mask: Array, no_actions: Array) -> None:
        with reopening(self._reopened):
            self._group, self._no_actions = EnvStepper(self._envs, obs, mask, False), no_actions

    def reset(self, lanes: list[int], seeds: list[int]) -> list[bytes]:
        self._group.reset(lanes, seeds)
        return self._shown(lanes)

    def step(self, lanes: list[int], actions: bytes) -> list[bytes]:
        rows = np.array(lanes)
        results = self._group.step(rows, rows_from(actions, self._no_actions, len(lanes)))
        return self._shown(rows) + [column.tobytes() for column in results]

    def _shown(self, lanes: Any) -> list[bytes]:
        return [column.take(lanes, 0).tobytes() for column in (self._group.obs, self._group.mask)]

    def close(self) -> None:
        close_all(self._envs)


def rows_from(data: bytes, like: Array, rows: int) -> Array:
    return np.ndarray((rows, *like.shape[1:]), like.dtype, data)
