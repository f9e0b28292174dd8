"""Action masks: where environments keep them, and the one form into which they are read."""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from agilerl.envs.running_stats import layers_of
from agilerl.errors import UsageError

Mask = NDArray[np.bool_]


def mask_width(space: spaces.Space[Any]) -> int:
    return _width(_outline(space))


def flat_mask(space: spaces.Space[Any], value: Any) -> Mask:
    """[..., width], from a flat array or from Gymnasium's form, single or batched."""
    outline = _outline(space)
    try:
        return _read(outline, value)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"The action_mask does not fit the action space {space}: {error}. Give an array whose "
            f"last axis has {_width(outline)} entries, or one array for each part of the space."
        ) from None


def _outline(space: Any) -> Any:
    """A dict or list of the parts' outlines, or the shape of one part's mask."""
    if isinstance(space, spaces.Discrete):
        return (int(space.n),)
    if isinstance(space, spaces.MultiDiscrete):
        return _counts(space.nvec)
    if isinstance(space, spaces.Dict):
        return {key: _outline(part) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return [_outline(part) for part in space]
    return space.shape if isinstance(space, spaces.MultiBinary) else (0,)


def _counts(nvec: Any) -> Any:
    return [_counts(part) for part in nvec] if nvec.ndim else (int(nvec),)


def _width(outline: Any) -> int:
    if isinstance(outline, tuple):
        return math.prod(outline)
    return sum(map(_width, outline.values() if isinstance(outline, dict) else outline))


def _read(outline: Any, value: Any) -> Mask:
    width = _width(outline)
    if value is None or not width:
        return np.ones(width, bool)
    if isinstance(value, Mapping):
        return _by_key(outline, value)
    if hasattr(value, "cpu"):
        value = value.cpu().numpy()
    if isinstance(value, tuple):
        with contextlib.suppress(ValueError):
            return _by_position(outline, value)
    elif _holds_rows(value):
        return np.stack([_read(outline, row) for row in value])
    try:
        return _flat(outline, value)
    except ValueError:
        if isinstance(outline, list) and isinstance(value, list | tuple):
            with contextlib.suppress(ValueError):
                return _by_position(outline, value)
        if isinstance(value, list) and any(row is None for row in value):
            return np.stack([_read(outline, row) for row in value])
        raise


def _holds_rows(value: Any) -> bool:
    """A vector environment gathers values that are not arrays in an array of objects."""
    if isinstance(value, np.ndarray):
        return value.dtype == object and value.ndim == 1 and not any(map(np.isscalar, value))
    return isinstance(value, list) and any(isinstance(row, tuple | Mapping) for row in value)


def _flat(outline: Any, value: Any) -> Mask:
    try:
        mask = np.array(value, np.float64) if np.asarray(value).dtype == object else np.array(value)
    except (TypeError, ValueError):
        raise ValueError("its parts have the wrong number or lengths") from None
    if mask.dtype.kind not in "biuf" or not (np.isfinite(mask) & (mask >= 0)).all():
        raise ValueError("its entries must be 1 for a legal choice and 0 for an illegal one")
    width = _width(outline)
    if isinstance(outline, tuple) and mask.shape[-len(outline) :] == outline:
        mask = mask.reshape(*mask.shape[: -len(outline)], width)
    if mask.shape[-1:] != (width,):
        raise ValueError(f"it has shape {mask.shape} where {width} entries belong")
    return mask.astype(bool)


def _by_position(outline: Any, value: Any) -> Mask:
    if not isinstance(outline, list) or len(outline) != len(value):
        raise ValueError(f"it has {len(value)} parts")
    return _join([_read(*pair) for pair in zip(outline, value, strict=True)])


def _by_key(outline: Any, value: Mapping[Any, Any]) -> Mask:
    if not isinstance(outline, dict):
        raise ValueError("it has a dict where the space has none")
    for key in value.keys() - outline.keys() - {f"_{key}" for key in outline}:
        raise ValueError(f"the space has no part {key!r}")
    parts = []
    for key, part in outline.items():
        mask = _read(part, value.get(key))
        # A vector environment notes under `_key` which of its lanes gave `key` at all.
        if f"_{key}" in value and f"_{key}" not in outline:
            mask = mask | ~np.asarray(value[f"_{key}"], bool)[:, None]
        parts.append(mask)
    return _join(parts)


def _join(parts: list[Mask]) -> Mask:
    rows = np.broadcast_shapes(*(part.shape[:-1] for part in parts))
    return np.concatenate([np.broadcast_to(part, (*rows, part.shape[-1])) for part in parts], -1)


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
