"""Action masks: where environments keep them, and the one form into which they are read."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from agilerl.envs.spaces import Array, Space
from agilerl.envs.wrappers import layers_of
from agilerl.errors import UsageError

Mask = NDArray[np.bool_]
NAMES = ("action_mask", "action_masks")
_Layout: TypeAlias = "tuple[int, ...] | list[_Layout] | dict[str, _Layout]"
"""The shape of one part's mask, or the layouts of several parts."""

# Reading a mask


def mask_width(space: Space) -> int:
    return _width(_layout(space))


def flat_mask(space: Space, value: object) -> Mask:
    """[..., width], from a flat array or from Gymnasium's form, single or batched."""
    layout = _layout(space)
    try:
        return _read(layout, value)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The action_mask does not fit the action space {space}: {error}. Give an array whose "
            f"last axis has {_width(layout)} entries, or one array for each part of the space."
        ) from None


def _layout(space: Space) -> _Layout:
    if isinstance(space, spaces.Discrete):
        return (int(space.n),)
    if isinstance(space, spaces.MultiDiscrete):
        return _counts(space.nvec)
    if isinstance(space, spaces.Dict):
        return {key: _layout(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return [_layout(part) for part in space]
    return space.shape if isinstance(space, spaces.MultiBinary) else (0,)


def _counts(nvec: Array) -> _Layout:
    return [_counts(part) for part in nvec] if nvec.ndim else (int(nvec),)


def _width(layout: _Layout) -> int:
    if isinstance(layout, tuple):
        return math.prod(layout)
    return sum(map(_width, layout.values() if isinstance(layout, dict) else layout))


def _read(layout: _Layout, value: object) -> Mask:
    width = _width(layout)
    if value is None or not width:
        return np.ones(width, bool)
    if isinstance(value, Mapping):
        return _by_key(layout, value)
    if hasattr(value, "cpu"):
        value = value.cpu().numpy()
    if isinstance(value, tuple):
        with contextlib.suppress(ValueError):
            return _by_position(layout, value)
    elif isinstance(value, np.ndarray | list) and _holds_rows(value):
        return np.stack([_read(layout, row) for row in value])
    try:
        return _flat(layout, value)
    except ValueError:
        if isinstance(layout, list) and isinstance(value, list | tuple):
            with contextlib.suppress(ValueError):
                return _by_position(layout, value)
        if isinstance(value, list) and any(row is None for row in value):
            return np.stack([_read(layout, row) for row in value])
        raise


def _holds_rows(value: Array | list[object]) -> bool:
    """A vector environment gathers values that are not arrays in an array of objects."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim == 1 and not any(map(np.isscalar, value))
    return any(isinstance(row, tuple | Mapping) for row in value)


def _flat(layout: _Layout, value: object) -> Mask:
    try:
        mask = np.array(value, np.float64) if np.asarray(value).dtype == object else np.array(value)
    except (TypeError, ValueError):
        raise ValueError("its parts have the wrong number or lengths") from None
    if mask.dtype.kind not in "biuf" or not (np.isfinite(mask) & (mask >= 0)).all():
        raise ValueError("its entries must be 1 for a legal choice and 0 for an illegal one")
    width = _width(layout)
    if isinstance(layout, tuple) and mask.shape[-len(layout) :] == layout:
        mask = mask.reshape(*mask.shape[: -len(layout)], width)
    if mask.shape[-1:] != (width,):
        raise ValueError(f"it has shape {mask.shape} where {width} entries belong")
    return mask.astype(bool)


def _by_position(layout: _Layout, value: Sequence[object]) -> Mask:
    if not isinstance(layout, list) or len(layout) != len(value):
        raise ValueError(f"it has {len(value)} parts")
    return _join([_read(*pair) for pair in zip(layout, value, strict=True)])


def _by_key(layout: _Layout, value: Mapping[str, object]) -> Mask:
    if not isinstance(layout, dict):
        raise ValueError("it has a dict where the space has none")
    for key in value.keys() - layout.keys() - {f"_{key}" for key in layout}:
        raise ValueError(f"the space has no part {key!r}")
    parts = []
    for key, part in layout.items():
        mask = _read(part, value.get(key))
        # A vector environment notes under `_key` which of its environments gave `key` at all.
        if f"_{key}" in value and f"_{key}" not in layout:
            mask = mask | ~np.asarray(value[f"_{key}"], bool)[:, None]
        parts.append(mask)
    return _join(parts)


def _join(parts: list[Mask]) -> Mask:
    rows = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return np.concatenate([np.broadcast_to(part, (*rows, part.shape[-1])) for part in parts], -1)


# Finding a mask


def in_info(info: Mapping[str, object]) -> str | None:
    return NAMES[0] if NAMES[0] in info else NAMES[1] if NAMES[1] in info else None


def mask_method(env: object, actions: Space) -> Callable[[], object] | None:
    """Of an environment that has been reset: the outermost method that needs no argument, as
    Stable-Baselines3's `action_masks`, or a reader of such an attribute.
    """
    for layer in layers_of(env) if mask_width(actions) else ():
        for name in reversed(NAMES):
            found = getattr(layer, name, None)
            if callable(found) and _needs_nothing(found):
                return found
            if isinstance(found, np.ndarray | list | tuple):
                with contextlib.suppress(UsageError):
                    flat_mask(actions, found)
                    return functools.partial(getattr, layer, name)
    return None


def _needs_nothing(method: Callable[..., object]) -> bool:
    try:
        inspect.signature(method).bind()
    except (TypeError, ValueError):
        return False
    return True


def vector_mask_method(env: object, actions: Space) -> Callable[[], object] | None:
    """The same for a vector environment: its own, or else that of each one within it."""
    call = getattr(layers_of(env)[-1], "call", None)
    if (method := mask_method(env, actions)) or not call or not mask_width(actions):
        return method
    if not all(call("has_wrapper_attr", NAMES[1])):
        return None
    return lambda: list(call(NAMES[1]))


def key_in_space(observed: Space, actions: Space) -> str | None:
    """The part of a Dict observation that has the size of a mask, and the name of one."""
    parts = observed.spaces if isinstance(observed, spaces.Dict) else {}
    for key in (key for key in NAMES if key in parts):
        part = parts[key]
        pieces = part.spaces if isinstance(part, spaces.Tuple) else (part,)
        shapes = [piece.shape or () for piece in pieces]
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
    if isinstance(observation, Mapping) and width:
        for part in map(observation.get, NAMES):
            if not isinstance(part, Mapping) and _joined(part).shape[-1:] == (width,):
                return as_mask(part)
    return None


def _joined(values: object) -> NDArray[np.generic]:
    """A tuple of arrays, as Gymnasium has for MultiDiscrete, stands end to end."""
    if isinstance(values, tuple) and all(np.ndim(part) for part in values):
        return np.concatenate(list(map(_joined, values)), -1)
    return np.asarray(values.cpu() if hasattr(values, "cpu") else values)
