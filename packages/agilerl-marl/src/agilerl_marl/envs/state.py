"""An environment's `state()`: what it tells central critics and mixers, and no actor."""

import logging
from collections.abc import Callable

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from agilerl.plugin_api import Array, Space, UsageError
from agilerl_marl.envs.adapters import defines, layers
from agilerl_marl.envs.spaces import Leaf, blank, leaves, map_leaves

_log = logging.getLogger("agilerl")
_SMALL, _TIMES_OBSERVED = 4096, 4
"""Unless it is asked for, a state may have so many numbers, or so many times the observations'."""


class GlobalState:
    """Central networks also read the observations, so a step can do without a new state."""

    def __init__(self, space: Space, read: Callable[[], object]) -> None:
        self.space, self._read, self._has_warned = space, read, False
        self.blank = map_leaves(blank, space)

    def read(self, otherwise: object, is_over: bool) -> object:
        """At an episode's end, an environment may no longer have one."""
        try:
            return _checked(self.space, self._read())
        except Exception as error:
            if not (is_over or self._has_warned):
                _log.warning("Where `state()` fails, its last value is kept. %r", error)
                self._has_warned = True
            return otherwise


def _checked(space: Space, state: object) -> object:
    def copied(leaf: Leaf, value: object) -> Array:
        array = np.array(value, leaf.dtype).reshape(leaf.shape or ())
        if 0 in np.isfinite(array).tobytes():
            raise ValueError("It holds NaN or infinity.")
        return array

    return map_leaves(copied, space, state)


def global_state(env: ParallelEnv, observed: list[Space], required: bool) -> GlobalState | None:
    """This resets an environment that has the method, since only a call shows what it gives."""
    holder: ParallelEnv | None = next(
        (layer for layer in layers(env) if _has_own_state(layer)), None
    )
    found, cause = None, "It has none."
    if holder is not None:
        env.reset(seed=0)
        try:
            found = GlobalState(_space_of(holder), holder.state)
        except Exception as error:
            cause = repr(error)
            if not (required or isinstance(error, NotImplementedError)):
                _log.info("The environment's `state()` is left out: %s", cause)
    if found is None and required:
        raise UsageError(
            "global_state is true, as given or as in the team to start from, so it needs an "
            f"environment whose `state()` gives numbers. {cause}"
        )
    limit = max(_SMALL, _TIMES_OBSERVED * sum(map(_size, observed)))
    if found and not required and (size := _size(found.space)) > limit:
        _log.info("The environment's state has %d numbers, so it takes global_state=true.", size)
        return None
    return found


def _has_own_state(layer: object) -> bool:
    """PettingZoo's own bases and wrappers only raise, or pass the call on."""
    method = getattr(layer, "state", None) if defines(layer, "state") else None
    return callable(method) and not str(method.__module__).startswith("pettingzoo.utils")


def _space_of(holder: ParallelEnv) -> Space:
    """Numbers that are no picture are read as one vector, whatever Box is declared."""
    first, space = holder.state(), getattr(holder, "state_space", None)
    if isinstance(space, spaces.Box) or not all(isinstance(leaf, Leaf) for leaf in leaves(space)):
        value = np.asarray(first)
        if value.dtype.kind not in "biuf" or not value.size:
            raise TypeError(f"It gives a {type(first).__name__}.")
        is_picture = value.dtype == np.uint8 and value.ndim == 3
        vector = spaces.Box(-np.inf, np.inf, (value.size,))
        space = spaces.Box(0, 255, value.shape, np.uint8) if is_picture else vector
    assert isinstance(space, spaces.Space)
    _checked(space, first)
    return space


def _size(space: Space) -> int:
    return sum(blank(leaf).size for leaf in leaves(space))
