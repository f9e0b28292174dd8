"""Brings arrays into the form that their spaces ask for, or says which row does not fit."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from agilerl.data.datasets.arrays import Stored
from agilerl.data.datasets.dataset import Array
from agilerl.envs.checks import Precision
from agilerl.envs.spaces import flatten, raw_dtype
from agilerl.errors import UsageError
from agilerl.reopening import is_reopening

_log = logging.getLogger("agilerl")
REWARD = spaces.Box(-np.inf, np.inf, ())
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SLACK = 0.01
"""The share of its range by which rounding may have taken an action past a bound."""
_ENOUGH = 100
"""Rows whose range shows whether an observation varies too little for float32."""
_SAMPLE, _STRAYS = 1000, 0.1
"""Rows that are compared with a Box's bounds, and the share of them that may lie far outside."""


def refuse_unsupported(
    observation_space: spaces.Space[Any], action_space: spaces.Space[Any]
) -> None:
    for leaf in (*flatten(observation_space).values(), action_space):
        if not isinstance(leaf, _ARRAY_SPACES):
            raise UsageError(
                f"The space {leaf} is not supported. Datasets take Box, Discrete, MultiDiscrete "
                "and MultiBinary, and for observations also Dict and Tuple of those."
            )


def observations(
    given: Mapping[str, Stored], space: spaces.Space[Any], idle: Array
) -> dict[str, Array]:
    """Nothing is learned from the rows that `idle` flags, so they need not be finite."""
    return {path: values(given[path], leaf, idle) for path, leaf in flatten(space).items()}


def point_out_strays(obs: Mapping[str, Array], space: spaces.Space[Any]) -> None:
    """Tasks often pass their own bounds a little. Data that is far beyond has other units."""
    for path, leaf in flatten(space).items():
        if isinstance(leaf, spaces.Box):
            sample, low, high = obs[path][:: len(obs[path]) // _SAMPLE + 1], leaf.low, leaf.high
            with np.errstate(over="ignore"):
                width = high.astype(float) - low
            margin = np.where(np.isfinite(width), width / 2, 1)
            far = (sample < low - margin) | (sample > high + margin)
            if (share := far.reshape(len(far), -1).any(1).mean()) > _STRAYS:
                _log.warning(
                    f"In {share:.0%} of the dataset's rows, observations{path} lie far outside the "
                    f"task's {leaf}, as with {sample[far][0]:g}. If the data was scaled otherwise "
                    "than the task is, what is learned will not carry over."
                )


def actions(stored: Stored, space: spaces.Space[Any]) -> Array:
    data = values(stored, space)
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(float), space.high.astype(float)
        slack = _SLACK * np.where(np.isfinite(high - low), high - low, 1)
        outside = (data < low - slack) | (data > high + slack)
        _refuse(stored, data, outside, f"lies outside the action space {space}")
        data = data.clip(low, high).astype(data.dtype)
    return data if _floating(space) else data.astype(np.int64)


def flags(stored: Stored) -> Array:
    data = _shaped(stored, ())
    _refuse(stored, data, (data != 0) & (data != 1), "is neither 0 nor 1")
    return data != 0


def values(stored: Stored, space: spaces.Space[Any], idle: Array | None = None) -> Array:
    """[N, *space.shape] in the space's raw type. Observations often pass a Box's bounds."""
    data, dtype = _shaped(stored, space.shape or ()), raw_dtype(space)
    if data.dtype.kind == "f":
        if (lost := ~np.isfinite(data)).any() and idle is not None:
            spare = lost & idle[: len(data)].reshape(-1, *[1] * (data.ndim - 1))
            data, lost = np.where(spare, getattr(space, "start", 0), data), lost & ~spare
        _refuse(stored, data, lost, "is not finite")
        if not _floating(space):
            _refuse(stored, data, data != data.round(), f"is not a whole number, as {space} needs")
        if data.dtype.itemsize > 4:
            largest = np.finfo(np.float32).max
            _refuse(stored, data, (data > largest) | (data < -largest), "is too large for float32")
    if idle is not None and len(data) >= _ENOUGH and not is_reopening():
        Precision(space).see(np.stack([data.min(0), data.max(0)]), ended=len(data))
    if bounds := _whole_bounds(space, data):
        _refuse(stored, data, (data < bounds[0]) | (data > bounds[1]), f"lies outside {space}")
    return np.ascontiguousarray(data, dtype)


def _floating(space: spaces.Space[Any]) -> bool:
    return np.dtype(space.dtype).kind == "f"


def _whole_bounds(space: spaces.Space[Any], data: Array) -> tuple[Any, Any] | None:
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return np.int64(0), np.int64(1)
    would_wrap = space.dtype == np.uint8 and data.dtype != np.uint8
    return (np.int64(0), np.int64(255)) if would_wrap else None


def _shaped(stored: Stored, shape: tuple[int, ...]) -> Array:
    """Axes of length 1 may come and go, and an image's channels may move from last to first."""
    row = stored.shape[1:]
    if [size for size in row if size != 1] == [size for size in shape if size != 1]:
        return stored.read().reshape(stored.length, *shape)
    if len(row) == 3 and (row[2], row[0], row[1]) == shape:
        return np.moveaxis(stored.read(), -1, 1)
    raise UsageError(f"The rows of `{stored.name}` have shape {row}, but the task needs {shape}.")


def _refuse(stored: Stored, data: Array, wrong: Array, cause: str) -> None:
    if wrong.any():
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        raise UsageError(f"Row {first[0]} of `{stored.name}` holds {data[first]!s}, which {cause}.")
