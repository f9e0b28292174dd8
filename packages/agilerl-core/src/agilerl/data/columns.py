"""What the replay keeps its rows in: plain columns, pools of slots, and stacks of frames."""

import math
from collections.abc import Mapping
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from agilerl.devices import upload
from agilerl.errors import UsageError
from agilerl.protocols import State

Indices = NDArray[np.int64]

_LEAST_STACK_BYTES, _MOST_FRAMES = 2048, 16


def resized(rows: Tensor, length: int, dtype: torch.dtype | None = None) -> Tensor:
    """A new column that begins with `rows`. The rest is left uninitialised."""
    dtype = dtype or rows.dtype
    try:
        column = rows.new_empty((length, *rows.shape[1:]), dtype=dtype)
    except RuntimeError:
        size = length * math.prod(rows.shape[1:]) * dtype.itemsize
        raise UsageError(
            f"The replay buffer needs another {size / 1e9:,.1f} GB, which is not available. "
            "Lower max_size."
        ) from None
    column[: len(rows)] = rows
    return column


def take(column: "Tensor | FrameStacks", indices: Indices) -> Tensor:
    if isinstance(column, FrameStacks):
        return column.take(indices)
    if column.is_cpu:  # NumPy is several times as fast as torch for short rows
        return torch.from_numpy(column.numpy().take(indices, axis=0))
    return column[upload(indices, column.device)]


def put(column: Tensor, indices: Indices, values: Tensor) -> None:
    if column.is_cpu:
        column.numpy()[indices] = values.numpy(force=True)
    else:
        column[upload(indices, column.device)] = upload(values, column.device).to(column.dtype)


class Pool:
    """Columns for the few rows that need more than the others. They grow as slots are claimed."""

    def __init__(self, examples: Mapping[str, Tensor], capacity: int) -> None:
        self.columns = {name: resized(example[:0], 0) for name, example in examples.items()}
        self._capacity = capacity
        self.clear()

    def clear(self) -> None:
        self._slots = 0  # how many have ever been in use
        self._free: list[int] = []

    def add(self, rows: Mapping[str, Tensor], count: int) -> Indices:
        """Returns their slots."""
        if (short := count - len(self._free)) > 0:
            needed = self._slots + short
            for name, column in self.columns.items():
                if len(column) < needed:
                    length = max(needed, min(2 * len(column), self._capacity))
                    self.columns[name] = resized(column[: self._slots], length)
            self._free += range(self._slots, needed)
            self._slots = needed
        rest = len(self._free) - count
        slots = np.array(self._free[rest:], np.int64)
        del self._free[rest:]
        for name, column in self.columns.items():
            put(column, slots, rows[name])
        return slots

    def release(self, links: Indices) -> None:
        """The slots whose complements are the negative entries of `links`."""
        self._free += set((~links[links < 0]).tolist())


def frame_axis(rows: Tensor) -> int | None:
    """The axis along which these observations might be stacks of frames: 1, -1 or none."""
    if rows.ndim < 4 or math.prod(rows.shape[1:]) * rows.itemsize < _LEAST_STACK_BYTES:
        return None
    return next((axis for axis in (1, -1) if 1 < rows.shape[axis] <= _MOST_FRAMES), None)


class FrameStacks:
    """A column of observations that each hold the last few frames. A frame is stored once.

    A row keeps its newest frame. The others are its predecessor's if they are equal to those, and
    lie in a pool if not. So any observations come back exactly, but only stacks save memory.
    """

    def __init__(self, example: Tensor, axis: int, capacity: int) -> None:
        self.axis, self.dtype, self.shape = axis, example.dtype, (capacity, *example.shape[1:])
        frames = example[:0].movedim(axis, 1)
        self._depth, self._newest = frames.shape[1], resized(frames[:, -1], capacity)
        self._pool = Pool({"older": frames[:, :-1]}, capacity)
        self.clear()

    def clear(self) -> None:
        self._pool.clear()
        self._previous = np.arange(len(self._newest))
        """By index: the predecessor's or, if negative, the complement of the row's slot."""
        self._next = self._previous.copy()
        self.hits = self.misses = 0
        """The rows with a predecessor that did, and did not, continue its frames."""

    def take(self, indices: Indices) -> Tensor:
        frames = self._frames(indices.ravel()).movedim(1, self.axis)
        return frames.contiguous().view(*indices.shape, *self.shape[1:])

    def _frames(self, rows: Indices) -> Tensor:
        """[rows, depth, ...], oldest first."""
        sources = np.repeat(rows[:, None], self._depth, 1)
        for back in range(self._depth - 2, -1, -1):
            later = sources[:, back + 1]
            sources[:, back] = np.where(later < 0, later, self._previous[np.maximum(later, 0)])
        frames, pooled = take(self._newest, np.maximum(sources, 0)), sources < 0
        if pooled.any():  # a row's pooled frames are the last of its slot's
            row, place = pooled.nonzero()
            older = self._pool.columns["older"].flatten(0, 1)
            spots = (~sources[pooled] + 1) * (self._depth - 1) - pooled.sum(1)[row] + place
            put(frames.flatten(0, 1), row * self._depth + place, take(older, spots))
        return frames

    def put(self, indices: Indices, values: Tensor, previous: Indices) -> None:
        """`indices` follow each other round the ring. `previous` are indices too, or -1."""
        if not len(indices):
            return
        frames, count = values.to(self._newest).movedim(self.axis, 1), len(indices)

        def position(rows: Indices) -> Indices:
            return (rows - indices[0]) % len(self._newest)

        linked = (previous >= 0).nonzero()[0]
        before = take(frames, np.minimum(position(previous[linked]), count - 1))
        stored = (position(previous[linked]) >= count).nonzero()[0]
        put(before, stored, self._frames(previous[linked[stored]]))
        equal = (before[:, 1:] == take(frames, linked)[:, :-1]).flatten(1).all(1).numpy(force=True)
        self.hits, self.misses = self.hits + equal.sum(), self.misses + (~equal).sum()

        # The successors of the rows that are overwritten take their frames along.
        heirs = self._next[indices]
        heirs = heirs[(self._previous[heirs] == indices) & (position(heirs) >= count)]
        self._previous[heirs] = ~self._pool.add({"older": self._frames(heirs)[:, :-1]}, len(heirs))
        self._pool.release(self._previous[indices])

        put(self._newest, indices, frames[:, -1])
        follow, alone = linked[equal], np.setdiff1d(np.arange(count), linked[equal])
        self._previous[indices[follow]], self._next[previous[follow]] = (
            previous[follow],
            indices[follow],
        )
        slots = self._pool.add({"older": take(frames, alone)[:, :-1]}, len(alone))
        self._previous[indices[alone]] = ~slots

    def state_dict(self, filled: int) -> State:
        previous = self._previous[:filled]
        return {
            "axis": self.axis,
            "newest": self._newest[:filled].clone(),
            "previous": np.maximum(previous, -1),
            "older": take(self._pool.columns["older"], ~previous[previous < 0]),
        }

    @classmethod
    def from_state(cls, state: State, capacity: int, device: torch.device) -> Self:
        newest, older, previous = state["newest"], state["older"], np.array(state["previous"])
        example = torch.cat([older[:0], newest[:0, None]], 1).movedim(1, state["axis"])
        column, linked = cls(example.to(device), state["axis"], capacity), previous >= 0
        column._newest[: len(newest)] = newest
        column._next[previous[linked]] = linked.nonzero()[0]
        previous[~linked] = ~column._pool.add({"older": older}, len(older))
        column._previous[: len(previous)] = previous
        return column
