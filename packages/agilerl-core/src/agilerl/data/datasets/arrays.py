"""Arrays that are read only once their size is known, and checked against their spaces."""

import contextlib
import logging
import math
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike
from torch import Tensor

from agilerl.envs.checks import Precision
from agilerl.envs.spaces import Array, flatten, raw_dtype
from agilerl.errors import UsageError
from agilerl.plugins.extras import missing_extra
from agilerl.reopening import is_reopening
from agilerl.storage import DamagedFileError

_log = logging.getLogger("agilerl")

REWARD = spaces.Box(-np.inf, np.inf, ())
_ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_SLACK = 0.01
"""The share of its range by which rounding may have taken an action past a bound."""
_MIN_ROWS = 100
"""From this many rows, their range shows whether an observation varies too little for float32."""
_SAMPLE_ROWS, _MAX_OUTSIDE = 1000, 0.1
"""Rows that are compared with a Box's bounds, and the share of them that may lie far outside."""


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """For calls into a format's library, which may answer damage with any kind of error."""
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except ImportError as error:
        raise missing_extra(f"Reading {what} ({error})", "offline") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise DamagedFileError(f"Cannot read {what}; it may be damaged ({cause}).") from None


class NpzMember:
    """One file of an npz archive."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name = archive, name

    def header(self) -> tuple[tuple[int, ...], np.dtype[np.generic]]:
        npy = np.lib.format
        with self._archive.open(self._name) as file:
            version_1 = npy.read_magic(file) == (1, 0)
            read = npy.read_array_header_1_0 if version_1 else npy.read_array_header_2_0
            shape, _, dtype = read(file)
        return shape, dtype

    def read(self) -> Array:
        with self._archive.open(self._name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def npz_members(archive: zipfile.ZipFile) -> dict[str, NpzMember]:
    return {name.removesuffix(".npy"): NpzMember(archive, name) for name in archive.namelist()}


class LazyArray:
    """An array of numbers in an archive, an HDF5 file or memory, under the user's name for it."""

    def __init__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            value = value.numpy(force=True)
        elif not isinstance(value, NpzMember) and not isinstance(
            getattr(value, "dtype", 0), np.dtype
        ):
            try:
                value = np.asarray(value)
            except ValueError:
                raise UsageError(f"The rows of `{name}` differ in shape.") from None
        self.name, self._value = name, value
        with reading(f"`{name}`"):
            shape, dtype = (
                value.header() if isinstance(value, NpzMember) else (value.shape, value.dtype)
            )
        self.shape: tuple[int, ...] = tuple(shape or ())
        self.dtype: np.dtype[np.generic] = dtype
        if dtype.hasobject:
            raise UsageError(
                f"`{name}` holds Python objects, which are never unpickled. Save plain arrays of "
                f"numbers, with one for each part of a nested observation, as `{name}/part`."
            )
        if dtype.kind not in "biuf":
            raise UsageError(f"`{name}` must hold real numbers, not values of type {dtype}.")
        if not self.shape:
            raise UsageError(f"`{name}` is a single value, but must have one row for each step.")

    @property
    def length(self) -> int:
        return self.shape[0]

    def bytes_as(self, dtype: np.dtype[np.generic]) -> int:
        """The memory that reading it and converting it to `dtype` takes."""
        return math.prod(self.shape) * (
            self.dtype.itemsize + dtype.itemsize * (dtype != self.dtype)
        )

    def read(self) -> Array:
        with reading(f"`{self.name}`"):
            return (
                self._value.read()
                if isinstance(self._value, NpzMember)
                else np.asarray(self._value)
            )


def refuse_unsupported(
    observation_space: spaces.Space[object], action_space: spaces.Space[object]
) -> None:
    for leaf in (*flatten(observation_space).values(), action_space):
        if not isinstance(leaf, _ARRAY_SPACES):
            raise UsageError(
                f"The space {leaf} is not supported. Datasets take Box, Discrete, MultiDiscrete "
                "and MultiBinary, and for observations also Dict and Tuple of those."
            )


def read_observations(
    given: Mapping[str, LazyArray], space: spaces.Space[object], unused: Array
) -> dict[str, Array]:
    """Nothing is learned from the rows that `unused` flags, so they need not be finite."""
    return {path: read_values(given[path], leaf, unused) for path, leaf in flatten(space).items()}


def warn_out_of_bounds(obs: Mapping[str, Array], space: spaces.Space[object]) -> None:
    """Tasks often pass their own bounds a little. Data far beyond them probably has other units."""
    for path, leaf in flatten(space).items():
        if isinstance(leaf, spaces.Box):
            sample, low, high = (
                obs[path][:: len(obs[path]) // _SAMPLE_ROWS + 1],
                leaf.low,
                leaf.high,
            )
            with np.errstate(over="ignore"):
                width = high.astype(float) - low
            margin = np.where(np.isfinite(width), width / 2, 1)
            far = (sample < low - margin) | (sample > high + margin)
            if (share := far.reshape(len(far), -1).any(1).mean()) > _MAX_OUTSIDE:
                _log.warning(
                    f"In {share:.0%} of the dataset's rows, observations{path} lie far outside the "
                    f"task's {leaf}, as with {sample[far][0]:g}. If the data was scaled otherwise "
                    "than the task is, what is learned will not carry over."
                )


def read_actions(array: LazyArray, space: spaces.Space[object]) -> Array:
    data = read_values(array, space)
    if isinstance(space, spaces.Box):
        low, high = space.low.astype(float), space.high.astype(float)
        slack = _SLACK * np.where(np.isfinite(high - low), high - low, 1)
        outside = (data < low - slack) | (data > high + slack)
        _refuse(array, data, outside, f"lies outside the action space {space}")
        data = data.clip(low, high).astype(data.dtype)
    return data if _floating(space) else data.astype(np.int64)


def read_flags(array: LazyArray) -> Array:
    data = _shaped(array, ())
    _refuse(array, data, (data != 0) & (data != 1), "is neither 0 nor 1")
    return data != 0


def read_values(
    array: LazyArray, space: spaces.Space[object], unused: Array | None = None
) -> Array:
    """[N, *space.shape] in the space's raw type. Observations often pass a Box's bounds."""
    data, dtype = _shaped(array, space.shape or ()), raw_dtype(space)
    if data.dtype.kind == "f":
        if (lost := ~np.isfinite(data)).any() and unused is not None:
            spare = lost & unused[: len(data)].reshape(-1, *[1] * (data.ndim - 1))
            data, lost = np.where(spare, getattr(space, "start", 0), data), lost & ~spare
        _refuse(array, data, lost, "is not finite")
        if not _floating(space):
            _refuse(array, data, data != data.round(), f"is not a whole number, as {space} needs")
        if data.dtype.itemsize > 4:
            largest = np.finfo(np.float32).max
            _refuse(array, data, (data > largest) | (data < -largest), "is too large for float32")
    if unused is not None and len(data) >= _MIN_ROWS and not is_reopening():
        Precision(space).see(np.stack([data.min(0), data.max(0)]), ended=len(data))
    if bounds := _whole_bounds(space, data):
        _refuse(array, data, (data < bounds[0]) | (data > bounds[1]), f"lies outside {space}")
    return np.ascontiguousarray(data, dtype)


def _floating(space: spaces.Space[object]) -> bool:
    return np.dtype(space.dtype).kind == "f"


def _whole_bounds(space: spaces.Space[object], data: Array) -> tuple[ArrayLike, ArrayLike] | None:
    if isinstance(space, spaces.Discrete):
        return space.start, space.start + space.n - 1
    if isinstance(space, spaces.MultiDiscrete):
        return space.start, space.start + space.nvec - 1
    if isinstance(space, spaces.MultiBinary):
        return np.int64(0), np.int64(1)
    would_wrap = space.dtype == np.uint8 and data.dtype != np.uint8
    return (np.int64(0), np.int64(255)) if would_wrap else None


def _shaped(array: LazyArray, shape: tuple[int, ...]) -> Array:
    """Axes of length 1 may come and go, and an image's channels may move from last to first."""
    row = array.shape[1:]
    if [size for size in row if size != 1] == [size for size in shape if size != 1]:
        return array.read().reshape(array.length, *shape)
    if len(row) == 3 and (row[2], row[0], row[1]) == shape:
        return np.moveaxis(array.read(), -1, 1)
    raise UsageError(f"The rows of `{array.name}` have shape {row}, but the task needs {shape}.")


def _refuse(array: LazyArray, data: Array, wrong: Array, cause: str) -> None:
    if wrong.any():
        first = np.unravel_index(wrong.argmax(), wrong.shape)
        raise UsageError(f"Row {first[0]} of `{array.name}` holds {data[first]!s}, which {cause}.")
