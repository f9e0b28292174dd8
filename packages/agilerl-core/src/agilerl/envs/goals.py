"""Goal-conditioned environments, which can say what any step would have paid for another goal."""

import contextlib
import itertools
from collections.abc import Callable

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv

from agilerl.envs.spaces import Array, Env, Space, signature
from agilerl.envs.wrappers import layers_of

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_METHOD = "compute_reward"


def has_goals(space: Space) -> bool:
    if not isinstance(space, spaces.Dict) or not {ACHIEVED, DESIRED} <= space.keys():
        return False
    is_array = space[ACHIEVED].shape is not None
    return is_array and signature(space[ACHIEVED]) == signature(space[DESIRED])


def goal_rewards(env: Env | VectorEnv, achieved: Array, desired: Array) -> Array | None:
    """`compute_reward` for each row, with empty infos. None if it is missing or fails on those.

    Reward wrappers change it as they change a step's.
    """
    compute = _find(env)
    rewards = None if compute is None else _computed(compute, achieved, desired)
    layers = layers_of(
        getattr(env.unwrapped, "envs", [env])[0] if isinstance(env, VectorEnv) else env
    )
    outer = itertools.takewhile(lambda layer: not hasattr(layer, _METHOD), layers)
    for layer in reversed(list(outer)):
        if rewards is not None and isinstance(layer, gymnasium.RewardWrapper):
            distinct, places = np.unique(rewards, return_inverse=True)
            rewards = np.array(list(map(layer.reward, distinct)), np.float64)[places]
    return rewards


def _computed(compute: Callable[..., object], achieved: Array, desired: Array) -> Array | None:
    def row_by_row(rows: int | None = None) -> Array:
        pairs = zip(achieved[:rows], desired[:rows], strict=True)
        return np.array([compute(*pair, {}) for pair in pairs], np.float64).reshape(-1)

    with contextlib.suppress(Exception):  # many are written for one row alone
        rewards = np.asarray(compute(achieved, desired, np.full(len(achieved), {})), np.float64)
        if rewards.shape == (len(achieved),) and np.allclose(rewards[:4], row_by_row(4)):
            return rewards
    with contextlib.suppress(Exception):
        return row_by_row().reshape(len(achieved))
    return None


def _find(env: Env | VectorEnv) -> Callable[..., object] | None:
    layers = layers_of(env)
    if own := next((layer for layer in layers if hasattr(layer, _METHOD)), None):
        return getattr(own, _METHOD)
    if singles := getattr(layers[-1], "envs", None):
        return _find(singles[0])
    call = getattr(layers[-1], "call", None)
    if call and isinstance(env, VectorEnv) and all(call("has_wrapper_attr", _METHOD)):
        return lambda *arguments: call(_METHOD, *arguments)[0]
    return None
