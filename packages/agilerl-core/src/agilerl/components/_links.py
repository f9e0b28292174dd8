"""Where each row of a ring leads, so that no observation is stored twice."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from agilerl.components._columns import Indices, put, resized, take


class Links:
    """A row's `next_obs` is its successor's `obs`. A row without one has a slot in a side pool.

    A successor is newer than its row, so the ring never overwrites it first.
    """

    def __init__(self, capacity: int, observations: Mapping[str, Tensor]) -> None:
        self._capacity = capacity
        self.pool = {"next_" + name: resized(leaf, 0) for name, leaf in observations.items()}
        self.clear()

    def clear(self) -> None:
        self.successor = np.zeros(self._capacity, np.int64)
        """By place: the successor's place or, if negative, the complement of the row's slot."""
        self._slots = 0  # how many have ever been in use
        self._free: list[int] = []

    def write(
        self, places: Indices, sources: Indices, targets: Indices, rows: Mapping[str, Tensor]
    ) -> None:
        """Note that `rows` now lie at `places`, and that `sources` lead to `targets`."""
        before = self.successor[np.concatenate([places, sources])]
        self._free += set((~before[before < 0]).tolist())
        self.successor[places] = -1
        self.successor[sources] = targets
        ends = (self.successor[places] < 0).nonzero()[0]
        slots = self._claim(len(ends))
        self.successor[places[ends]] = ~slots
        for name, leaf in self.pool.items():
            put(leaf, slots, take(rows[name], ends))

    def next_obs(
        self, columns: Mapping[str, Tensor], places: Indices, only: str | None = None
    ) -> dict[str, Tensor]:
        following = self.successor.take(places.ravel())
        ends = (following < 0).nonzero()[0]
        slots = ~following[ends]
        following[ends] = 0
        found = {}
        for name in [only] if only else self.pool:
            leaf = self.pool[name]
            values = take(columns[name.removeprefix("next_")], following)
            put(values, ends, take(leaf, slots))
            found[name] = values.view(*places.shape, *leaf.shape[1:])
        return found

    def saved(self, filled: int) -> tuple[Indices, dict[str, Tensor]]:
        """Successors with -1 for none, and those rows' `next_obs` in order: no trace of slots."""
        successor = self.successor[:filled]
        slots = ~successor[successor < 0]
        ends = {name: take(leaf, slots) for name, leaf in self.pool.items()}
        return np.maximum(successor, -1), ends

    def restore(self, successor: Indices, ends: Mapping[str, Tensor]) -> None:
        places = (successor < 0).nonzero()[0]
        slots = self._claim(len(places))
        self.successor[: len(successor)] = successor
        self.successor[places] = ~slots
        for name, leaf in self.pool.items():
            put(leaf, slots, ends[name])

    def _claim(self, count: int) -> Indices:
        if (short := count - len(self._free)) > 0:
            needed = self._slots + short
            for name, leaf in self.pool.items():
                if len(leaf) < needed:
                    length = min(max(needed, 2 * len(leaf)), len(self.successor))
                    self.pool[name] = resized(leaf, length, self._slots)
            self._free += range(self._slots, needed)
            self._slots = needed
        rest = len(self._free) - count
        slots = np.array(self._free[rest:], np.int64)
        del self._free[rest:]
        return slots
