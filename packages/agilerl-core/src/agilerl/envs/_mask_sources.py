"""The usual places for an action mask: the info, a method, or a Dict observation."""

import functools
import inspect
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces

from agilerl.envs._masks import Mask, mask_width
from agilerl.envs._statistics import layers_of

NAMES = ("action_mask", "action_masks")


def in_info(info: Mapping[str, object]) -> str | None:
    return NAMES[0] if NAMES[0] in info else NAMES[1] if NAMES[1] in info else None


def mask_method(env: object) -> Callable[[], object] | None:
    """The outermost one that needs no argument, as Stable-Baselines3's `action_masks`."""
    for layer in layers_of(env):
        for name in reversed(NAMES):
            if callable(method := getattr(layer, name, None)) and _needs_nothing(method):
                return method
    return None


def _needs_nothing(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True


def vector_mask_method(env: object) -> Callable[[], object] | None:
    """The same for a vector environment: its own, or else that of each one within it."""
    call = getattr(layers_of(env)[-1], "call", None)
    if (own := mask_method(env)) or not call or not all(call("has_wrapper_attr", NAMES[1])):
        return own
    each = functools.partial(call, NAMES[1])
    return lambda: list(each())


def key_in_space(observed: spaces.Space[object], actions: spaces.Space[object]) -> str | None:
    """The part of a Dict observation that has the size of a mask, and the name of one."""
    parts = observed.spaces if isinstance(observed, spaces.Dict) else {}
    shape = (mask_width(actions),)
    return next((k for k in NAMES if k in parts and parts[k].shape == shape != (0,)), None)


def as_mask(values: object) -> Mask:
    """[..., width]. A row of other numbers than 0 and 1, or without a 1, forbids nothing."""
    given = np.asarray(values.cpu() if hasattr(values, "cpu") else values)
    legal = given == 1
    is_mask = (legal | (given == 0)).all(-1, keepdims=True) & legal.any(-1, keepdims=True)
    return legal | ~is_mask


def in_observation(observation: object, width: int) -> Mask | None:
    """From one observation or a batch."""
    for name in NAMES if isinstance(observation, Mapping) and width else ():
        own = observation.get(name)  # type: ignore[attr-defined]
        if not isinstance(own, Mapping | tuple) and np.shape(own)[-1:] == (width,):
            return as_mask(own)
    return None
