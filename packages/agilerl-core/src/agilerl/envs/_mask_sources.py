"""The usual places for an action mask: the info, a method, or a Dict observation."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from agilerl._errors import UsageError
from agilerl.envs._masks import Mask, flat_mask, mask_width
from agilerl.envs._statistics import layers_of

NAMES = ("action_mask", "action_masks")


def in_info(info: Mapping[str, object]) -> str | None:
    return NAMES[0] if NAMES[0] in info else NAMES[1] if NAMES[1] in info else None


def mask_method(env: object, actions: spaces.Space[object]) -> Callable[[], object] | None:
    """Of an environment that has been reset: the outermost method that needs no argument, as
    Stable-Baselines3's `action_masks`, or a reader of such an attribute.
    """
    for layer in layers_of(env) if mask_width(actions) else ():
        for name in reversed(NAMES):
            own = getattr(layer, name, None)
            if callable(own) and _needs_nothing(own):
                return own
            if isinstance(own, np.ndarray | list | tuple):
                with contextlib.suppress(UsageError):
                    flat_mask(actions, own)
                    return functools.partial(getattr, layer, name)
    return None


def _needs_nothing(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True


def vector_mask_method(env: object, actions: spaces.Space[object]) -> Callable[[], object] | None:
    """The same for a vector environment: its own, or else that of each one within it."""
    call = getattr(layers_of(env)[-1], "call", None)
    if (own := mask_method(env, actions)) or not call or not mask_width(actions):
        return own
    if not all(call("has_wrapper_attr", NAMES[1])):
        return None
    each = functools.partial(call, NAMES[1])
    return lambda: list(each())


def key_in_space(observed: spaces.Space[object], actions: spaces.Space[object]) -> str | None:
    """The part of a Dict observation that has the size of a mask, and the name of one."""
    parts = observed.spaces if isinstance(observed, spaces.Dict) else {}
    for key in (key for key in NAMES if key in parts):
        pieces = parts[key] if isinstance(parts[key], spaces.Tuple) else [parts[key]]
        shapes = [piece.shape or () for piece in pieces]  # type: ignore[union-attr]
        if set(map(len, shapes)) == {1} and sum(map(sum, shapes)) == mask_width(actions):
            return key
    return None


def as_mask(values: object) -> Mask:
    """[..., width]. A row of other numbers than 0 and 1, or without a 1, forbids nothing."""
    given = _joined(values)
    legal = given == 1
    is_mask = (legal | (given == 0)).all(-1, keepdims=True) & legal.any(-1, keepdims=True)
    return legal | ~is_mask


def in_observation(observation: object, width: int) -> Mask | None:
    """From one observation or a batch."""
    for name in NAMES if isinstance(observation, Mapping) and width else ():
        own = observation.get(name)  # type: ignore[attr-defined]
        if not isinstance(own, Mapping) and _joined(own).shape[-1:] == (width,):
            return as_mask(own)
    return None


def _joined(values: object) -> NDArray[np.generic]:
    """A tuple of arrays, as Gymnasium has for MultiDiscrete, stands end to end."""
    if isinstance(values, tuple) and all(np.ndim(part) for part in values):
        return np.concatenate(list(map(_joined, values)), -1)
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)
