"""Finds the rare readings that are far beyond all others, so that they do not set the scale."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from agilerl.components._moments import Moments

Array = NDArray[np.float64]
_FAR = 30
"""A reading is an outlier this many times as far from the centre as the others reach."""
_RARE, _MEMORY = 0.4, 256
"""Once they are this share of a batch and of so many rows before it, they are the new normal."""
_KNOWN = 16
"""Rows from which a feature's usual range is taken to be known."""


class Extent(NamedTuple):
    """Of each feature. It is never changed, so copies may share it."""

    reach: Array
    """The greatest distance of an ordinary reading from the centre."""
    farthest: Array
    """The same for outliers, or 0."""
    share: Array
    """Of outliers among recent readings."""

    @classmethod
    def none(cls, columns: int) -> Self:
        return cls(*np.zeros((3, columns)))

    def merge(self, new: "Extent") -> "Extent":
        return Extent(
            np.maximum(self.reach, new.reach), np.maximum(self.farthest, new.farthest), new.share
        )


class Observed(NamedTuple):
    moments: Moments
    """Without the outliers."""
    extent: Extent


def observed(tables: Sequence[NDArray[np.generic]], past: Moments, extent: Extent) -> Observed:
    """Of [many, columns] tables, side by side."""
    new = Moments.of(tables)
    rows, mean, _, low, high = new
    reach = np.maximum(extent.reach, 3 * past.variance**0.5)
    known = (past.rows >= _KNOWN) & (reach > 0)
    centre = np.where(past.rows > 0, past.mean, mean)
    distance = np.maximum(high - centre, centre - low) * (rows > 0)
    found = Extent(distance, np.zeros_like(rows), extent.share * _MEMORY / (_MEMORY + rows))
    doubtful = np.where(known, distance > _FAR * reach, high > low)
    if not np.count_nonzero(doubtful):
        return Observed(new, found)
    ends = np.cumsum([table.shape[1] for table in tables])
    for table, end in zip(tables, ends, strict=True):
        first = end - table.shape[1]
        own = first + doubtful[first:end].nonzero()[0]
        values = table[np.isfinite(table).all(1)][:, own - first].astype(np.float64)
        if not values.size:
            continue
        middle, edge = np.where(known[own], (centre[own], reach[own]), _bulk(values))
        distances = np.abs(values - middle)
        far = distances > _FAR * edge
        found.share[own] += far.sum(0) / (_MEMORY + len(values))
        for column in (far.any(0) & (found.share[own] <= _RARE)).nonzero()[0]:
            i, ordinary = own[column], ~far[:, column]
            found.reach[i] = distances[ordinary, column].max(initial=edge[column])
            found.farthest[i] = distances[:, column].max()
            for moment, (value,) in zip(
                new, Moments.of([values[ordinary, column, None]]), strict=True
            ):
                moment[i] = value
    return Observed(new, found)


def _bulk(values: Array) -> tuple[Array, Array]:
    """Each column's median, and how far most of the readings reach that differ from it."""
    middle = np.sort(values, 0)[len(values) // 2]
    distances = np.sort(np.abs(values - middle), 0)
    differing = np.count_nonzero(distances, 0)
    places = len(values) - differing + ((differing - 1) * (1 - _RARE)).astype(int)
    return middle, distances[np.minimum(places, len(values) - 1), np.arange(len(middle))]
