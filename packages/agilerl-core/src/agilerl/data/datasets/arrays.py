"""Arrays whose shape and type are known before they are read."""

import contextlib
import math
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from agilerl.data.datasets.dataset import Array
from agilerl.errors import UsageError
from agilerl.plugins.extras import missing_extra
from agilerl.storage import DamagedFileError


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


class Member:
    """One file of an npz archive."""

    def __init__(self, archive: zipfile.ZipFile, name: str) -> None:
        self._archive, self._name = archive, name

    def header(self) -> tuple[tuple[int, ...], np.dtype[Any]]:
        npy = np.lib.format
        with self._archive.open(self._name) as file:
            first = npy.read_magic(file) == (1, 0)
            shape, _, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(
                file
            )
        return shape, dtype

    def read(self) -> Array:
        with self._archive.open(self._name) as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def members(archive: zipfile.ZipFile) -> dict[str, Member]:
    return {name.removesuffix(".npy"): Member(archive, name) for name in archive.namelist()}


class Stored:
    """An array of numbers in an archive, an HDF5 file or memory, under the user's name for it."""

    def __init__(self, name: str, value: Any) -> None:
        if isinstance(value, Tensor):
            value = value.numpy(force=True)
        elif not isinstance(value, Member) and not isinstance(getattr(value, "dtype", 0), np.dtype):
            try:
                value = np.asarray(value)
            except ValueError:
                raise UsageError(f"The rows of `{name}` differ in shape.") from None
        self.name, self._value = name, value
        with reading(f"`{name}`"):
            shape, dtype = (
                value.header() if isinstance(value, Member) else (value.shape, value.dtype)
            )
        self.shape: tuple[int, ...] = tuple(shape or ())
        self.dtype: np.dtype[Any] = dtype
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

    def cost(self, dtype: np.dtype[Any]) -> int:
        """The bytes that it takes to read it and have it as `dtype`."""
        return math.prod(self.shape) * (
            self.dtype.itemsize + dtype.itemsize * (dtype != self.dtype)
        )

    def read(self) -> Array:
        with reading(f"`{self.name}`"):
            return (
                self._value.read() if isinstance(self._value, Member) else np.asarray(self._value)
            )
