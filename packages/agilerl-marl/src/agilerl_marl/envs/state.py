"""An environment's `state()`: what it tells central critics and mixers, and no actor."""

import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from agilerl.plugin_api import Space, UsageError
from agilerl_marl.envs.adapters import defines, layers
from agilerl_marl.envs.spaces import Leaf, blank, leaves

_log = logging.getLogger("agilerl")
_SMALL, _TIMES_OBSERVED = 4096, 4
"""Unless it is asked for, a state may have so many numbers, or so many times the observations'."""


class GlobalState(NamedTuple):
    space: Space
    read: Callable[[], object]


def global_state(env: ParallelEnv, observed: list[Space], required: bool) -> GlobalState | None:
    """This resets an environment that has the method, since only a call shows what it gives."""
    holder = next((layer for layer in layers(env) if _has_own_state(layer)), None)
    found = None if holder is None else _probed(env, holder)
    if found is None and required:
        raise UsageError("global_state needs an environment whose `state()` gives numbers.")
    limit = max(_SMALL, _TIMES_OBSERVED * sum(map(_size, observed)))
    if found and not required and (size := _size(found.space)) > limit:
        _log.info("The environment's state has %d numbers, so it takes global_state=true.", size)
        return None
    return found


def _has_own_state(layer: object) -> bool:
    """PettingZoo's own bases and wrappers only raise, or pass the call on."""
    method = getattr(layer, "state", None) if defines(layer, "state") else None
    return callable(method) and not str(method.__module__).startswith("pettingzoo.utils")


def _probed(env: ParallelEnv, holder: ParallelEnv) -> GlobalState | None:
    env.reset(seed=0)
    try:
        first = holder.state()
    except NotImplementedError:
        return None
    declared = getattr(holder, "state_space", None)
    is_usable = all(isinstance(leaf, Leaf) for leaf in leaves(declared))
    if is_usable and not isinstance(declared, spaces.Box):
        assert isinstance(declared, spaces.Space)
        return GlobalState(declared, holder.state)
    is_ragged = isinstance(first, list | tuple) and len(set(map(np.shape, first))) > 1
    if is_ragged or (value := np.asarray(first)).dtype.kind not in "biuf" or not value.size:
        return None
    if value.dtype == np.uint8 and value.ndim == 3:
        return GlobalState(spaces.Box(0, 255, value.shape, np.uint8), holder.state)
    return GlobalState(spaces.Box(-np.inf, np.inf, (value.size,)), lambda: np.ravel(holder.state()))


def _size(space: Space) -> int:
    return sum(blank(leaf).size for leaf in leaves(space))
