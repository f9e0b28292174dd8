"""Tries a throw-away environment, to see whether worker processes would repay their cost."""

import contextlib
import copy
import logging
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from agilerl.envs import records
from agilerl.envs.make import Task
from agilerl.envs.processes import pack, worker_count
from agilerl.envs.randomness import own_randomness
from agilerl.envs.spaces import flatten
from agilerl.envs.stepper import Env
from agilerl.envs.subprocess import SubprocVecEnv
from agilerl.envs.vec import SyncVecEnv, VecEnv

_log = logging.getLogger("agilerl")
LEAST_SAVING = 1.5e-3
"""Seconds that workers must save in a step of all lanes.

The exchange itself takes about 0.3 ms. The margin is for the cores that workers take from updates.
"""
LEAST_STEP = 1e-4
"""Seconds below which one environment's step is fast, however many lanes there are."""
_FEWEST_STEPS, _MOST_STEPS, _MOST_SECONDS = 3, 16, 0.25


class _Timed(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self.times: list[float] = []

    def step(self, action: Any) -> Any:
        began = time.perf_counter()
        result = self.env.step(action)
        self.times.append(time.perf_counter() - began)
        return result

    def typical(self) -> float:
        return statistics.median_low(self.times)


def trial_steps(count: int) -> int:
    """The steps that `workers_repay` takes whatever the clock says. A fast task takes no more."""
    return _FEWEST_STEPS if worker_count(count) > 1 else 0


def workers_repay(task: Task, count: int) -> bool:
    """True only if they are also seen to give the same results, as the clock has a say here."""
    workers = worker_count(count)
    if workers < 2:
        return False
    slow = max(LEAST_STEP, LEAST_SAVING / (count - math.ceil(count / workers)))

    def measured(steps: int) -> bool:
        known = steps >= _FEWEST_STEPS and (env.typical() < slow or sum(env.times) > _MOST_SECONDS)
        return known or steps == _MOST_STEPS

    try:
        with undisturbed():
            env = _Timed(task(checked=False))
            seen = _walk(env, measured)
            if env.typical() < slow:
                return False
            # Each worker gets a copy of the task, so it must not remember what it has made.
            before, as_far = pack(task), len(seen).__eq__
            if _walk(task(), as_far) != seen or pack(task) != before:
                return False
            return _walk(SubprocVecEnv(task, 1), as_far) == seen
    except Exception as error:  # a fault of the task itself shows again when lanes are opened
        _log.debug("The environments stay in this process: %s", error)
        return False


def _walk(source: Env | VecEnv, enough: Callable[[int], bool]) -> list[Any]:
    """What seeded random steps give, until there are `enough`. Closes `source`."""
    seen: list[Any] = []
    with contextlib.closing(source):
        lanes = source if isinstance(source, VecEnv) else SyncVecEnv([source])
        lanes.start([0], [0])
        while not enough(len(seen)):
            step = lanes.step(_legal_actions(lanes, len(seen)), np.ones(1, bool))
            leaves = [*flatten(step.next_obs).values(), step.reward, step.ended]
            seen.append([leaf.tobytes() for leaf in leaves])
            if step.ended[0]:
                lanes.renew([0], [len(seen)])
    return seen


def _legal_actions(lanes: VecEnv, seed: int) -> Any:
    actions = records.empty_actions(lanes.action_space, 1)
    rng, mask = np.random.default_rng(seed), lanes.mask[0]
    for leaf, out in zip(
        flatten(lanes.action_space).values(), flatten(actions).values(), strict=True
    ):
        own, mask = np.split(mask, [records.mask_width(leaf)])
        if isinstance(leaf, spaces.Box):
            leaf = copy.deepcopy(leaf)  # environments may share one space, and its generator
            leaf.seed(seed)
            out[0] = leaf.sample()
        elif not isinstance(leaf, spaces.MultiBinary):
            counts = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec)
            parts = np.split(own, counts.cumsum()[:-1])
            chosen = [np.argmax(part + rng.random(len(part))) for part in parts]
            out[0] = np.reshape(chosen, leaf.shape) + leaf.start
    return actions


@contextlib.contextmanager
def undisturbed() -> Iterator[None]:
    """An environment may draw from the global generators, or even seed them."""
    with own_randomness(), warnings.catch_warnings(action="ignore"):
        yield
