"""From a task, or an environment that the user has made, to the right kind of `VecEnv`."""

import contextlib
import copy
import logging
import math
import statistics
import time
import weakref
from collections.abc import Callable
from typing import SupportsFloat

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv, VectorEnv

from agilerl.envs.envpool import EnvPoolVecEnv, envpool_spec
from agilerl.envs.gymnasium_vec import GymnasiumVecEnv, NativeVecEnv, NoNativeError, SyncVecEnv
from agilerl.envs.make import (
    EnvFactory,
    Task,
    VectorOnlyError,
    as_task,
    build_vec_env,
    close_all,
    make_envs,
)
from agilerl.envs.masks import mask_width
from agilerl.envs.randomness import undisturbed
from agilerl.envs.spaces import Array, Env, categories, empty_actions, flatten
from agilerl.envs.subprocess import SubprocVecEnv
from agilerl.envs.vec import VecEnv
from agilerl.envs.workers import pack, worker_count
from agilerl.envs.wrappers import Bypass
from agilerl.errors import UsageError, integer, refuse_unknown

_log = logging.getLogger("agilerl")

KINDS = ("sync", "native", "subprocess", "shared", "envpool")
OPEN_EPISODES = "_agilerl_open_episodes"
"""The attribute under which a user's environment keeps the collector that is playing it."""
_FEWEST_NATIVE = 8
"""With fewer environments, stepping them one by one is quicker than array operations."""
_opened: weakref.WeakSet[SyncVecEnv] = weakref.WeakSet()
"""So that no environment belongs to two of them at once."""


def make_vec_env(task: EnvFactory, num_envs: int, kind: str, *, evaluation: bool = False) -> VecEnv:
    """For `evaluation`, each environment takes a seed and can sit out a step.

    A task that makes a vector environment gives that, whatever its size.
    """
    refuse_unknown("vectorization", [kind], KINDS)
    task, num_envs = as_task(task), integer("num_envs", num_envs)
    if task.is_vec_env:
        return build_vec_env(task, num_envs)
    if kind == "subprocess" or (kind == "shared" and worker_count(num_envs) > 1):
        return SubprocVecEnv(task, num_envs, share=kind == "shared")
    if kind == "envpool":
        return EnvPoolVecEnv(task, num_envs, announce=not evaluation)
    if kind == "native" and not evaluation:
        return NativeVecEnv(task, num_envs)
    try:
        singles = make_envs(task, num_envs, [env for other in _opened for env in other.envs])
    except VectorOnlyError:
        return GymnasiumVecEnv(task.vector_envs.pop(), task=task)
    try:
        envs = SyncVecEnv(singles, task=task)
    except BaseException:
        close_all(() if task.is_lent else singles)
        raise
    _opened.add(envs)
    return envs


def as_vec_env(env: object, swap_channels: bool = False, bypass: Bypass | None = None) -> VecEnv:
    """Around a Gymnasium environment or vector environment.

    The single environments of a `SyncVectorEnv` are stepped directly. A subclass allows that by
    setting `agilerl_steps_envs_as_given` in its own body, since it may override `step`.
    """
    bypass, kind = bypass or Bypass(), type(env)
    direct = kind is SyncVectorEnv or vars(kind).get("agilerl_steps_envs_as_given")
    envs: VecEnv
    if isinstance(env, SyncVectorEnv) and direct:
        envs = SyncVecEnv([bypass(single) for single in env.envs], swap_channels)
    elif isinstance(env, VectorEnv):
        envs = GymnasiumVecEnv(bypass(env), swap_channels)
    elif isinstance(env, gymnasium.Env):
        envs = SyncVecEnv([bypass(env)], swap_channels)
    else:
        raise UsageError(f"Expected a Gymnasium environment or vector environment, not {env!r}.")
    vars(env).pop(OPEN_EPISODES, None)  # the new VecEnv will reset it
    envs.keep_horizon_on(env)
    return envs


def choose_vectorization(task: EnvFactory, wanted: str, num_envs: int, steps: int = 0) -> str:
    """One of `KINDS`, for a run of so many `steps`. A kind that is asked for by name and cannot run
    the task is an error.
    """
    refuse_unknown("vectorization", [wanted], ("auto", *KINDS))
    task, num_envs = as_task(task), integer("num_envs", num_envs)
    if wanted == "auto" and task.handling.timeout and not (task.is_lent or task.instances):
        return "subprocess"  # only a process can be ended from any kind of hang
    if wanted == "auto" and (task.is_vec_env or task.instances or not task.handling.seeded):
        return "sync"
    if wanted == "auto":
        with contextlib.suppress(NoNativeError, VectorOnlyError):
            if num_envs >= _FEWEST_NATIVE:
                return choose_vectorization(task, "native", num_envs)
        return _by_trial(task, num_envs, steps)
    if wanted == "native":
        with undisturbed():
            NativeVecEnv(task, num_envs).close()
    elif wanted in ("subprocess", "shared"):
        pack(task)
    elif wanted == "envpool":
        envpool_spec(task)
    return wanted


# The trial by which "auto" decides on worker processes

_LEAST_SAVING = 1.5e-3
"""Seconds that workers must save in a step of all environments.

The exchange itself takes about 0.3 ms. The margin is for the cores that workers take from updates.
"""
_LEAST_STEP = 1e-4
"""Seconds below which one environment's step is fast, however many there are."""
_SHARED_STEP, _SHARED_SAVING, _SHARED_SECONDS = 3e-5, 1e-4, 5
"""The same two, if this process steps a share itself and the other cores are idle; and what that
must save in the whole run, to make up for starting the workers.
"""
_SHARED_TIME, _TIMED_STEPS = 0.85, 50
"""Sharing must be seen to take at most this part of the time, over so many steps."""
_FEWEST_STEPS, _MOST_STEPS, _MOST_SECONDS = 3, 16, 0.25


def trial_steps(num_envs: int) -> int:
    """The steps that the trial takes whatever the clock says. A fast task takes no more."""
    return _FEWEST_STEPS if worker_count(num_envs) > 1 else 0


class _Timed(gymnasium.Wrapper[object, object, object, object]):
    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.times: list[float] = []

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict[str, object]]:
        began = time.perf_counter()
        result = self.env.step(action)
        self.times.append(time.perf_counter() - began)
        return result

    def median(self) -> float:
        return statistics.median_low(self.times)


def _by_trial(task: Task, num_envs: int, steps: int) -> str:
    """The clock has a say here, so workers must also be seen to give the same results."""
    workers = worker_count(num_envs)
    if workers < 2:
        return "sync"
    moved = num_envs - math.ceil(num_envs / workers)
    very_slow = max(_LEAST_STEP, _LEAST_SAVING / moved)
    repaid = _SHARED_SECONDS * num_envs / moved / max(steps, 1)
    slow = min(very_slow, max(_SHARED_STEP, _SHARED_SAVING / moved, repaid))

    def measured(steps: int) -> bool:
        known = steps >= _FEWEST_STEPS and (env.median() < slow or sum(env.times) > _MOST_SECONDS)
        return known or steps == _MOST_STEPS

    try:
        with undisturbed():
            env = _Timed(task(checked=False))
            seen = _random_steps(env, measured)
            if env.median() < slow:
                return "sync"
            # Each worker gets a copy of the task, so it must not remember what it has made.
            before, as_many = pack(task), len(seen).__eq__
            if _random_steps(task(), as_many) != seen or pack(task) != before:
                return "sync"
            if _random_steps(SubprocVecEnv(task, 1), as_many) != seen:
                return "sync"
            if env.median() >= very_slow:
                return "subprocess"
            # On some virtual machines, waking a worker takes longer than its share of the steps.
            shared, alone = (seconds_per_step(task, num_envs, kind) for kind in ("shared", "sync"))
            return "shared" if shared < _SHARED_TIME * alone else "sync"
    except Exception as error:  # a fault of the task itself shows again when the run makes it
        _log.debug("The environments stay in this process: %s", error)
        return "sync"


def seconds_per_step(task: Task, num_envs: int, kind: str) -> float:
    """Of all the environments, under random actions. The first half of the steps only warms up."""
    times = []
    with contextlib.closing(make_vec_env(task, num_envs, kind)) as envs:
        envs.reset(list(range(num_envs)), list(range(num_envs)))
        for seed in range(2 * _TIMED_STEPS):
            actions = np.concatenate([legal_action(envs, seed, i) for i in range(num_envs)])
            began = time.perf_counter()
            step = envs.step(actions, np.ones(num_envs, bool))
            times.append(time.perf_counter() - began)
            if ended := step.indices[step.ended].tolist():
                envs.reset_done(ended, ended)
    return statistics.fmean(times[_TIMED_STEPS:])


def _random_steps(source: Env | VecEnv, enough: Callable[[int], bool]) -> list[list[bytes]]:
    """What seeded random steps give, until there are `enough`. Closes `source`."""
    seen: list[list[bytes]] = []
    with contextlib.closing(source):
        envs = source if isinstance(source, VecEnv) else SyncVecEnv([source])
        envs.reset([0], [0])
        while not enough(len(seen)):
            step = envs.step(legal_action(envs, len(seen)), np.ones(1, bool))
            leaves = [*flatten(step.next_obs).values(), step.reward, step.ended]
            seen.append([leaf.tobytes() for leaf in leaves])
            if step.ended[0]:
                envs.reset_done([0], [len(seen)])
    return seen


def legal_action(envs: VecEnv, seed: int, index: int = 0) -> Array:
    action = empty_actions(envs.action_space, 1)
    rng, mask, columns = np.random.default_rng(seed), envs.mask[index], flatten(action)
    for name, leaf in flatten(envs.action_space).items():
        legal, mask = np.split(mask, [mask_width(leaf)])
        if isinstance(leaf, spaces.Box):
            leaf = copy.deepcopy(leaf)  # environments may share one space, and its generator
            leaf.seed(seed)
            columns[name][0] = leaf.sample()
        elif counts := [count for _, count in categories(leaf)]:
            parts = np.split(legal, np.cumsum(counts)[:-1])
            chosen = [np.argmax(part + rng.random(len(part))) for part in parts]
            columns[name][0] = np.reshape(chosen, leaf.shape) + leaf.start
    return action
