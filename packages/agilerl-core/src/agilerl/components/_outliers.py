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
    if np.count_nonzero(doubtful):
        columns = [column for table in tables for column in table[np.isfinite(table).all(1)].T]
        for i in doubtful.nonzero()[0]:
            values = columns[i].astype(np.float64)
            middle, edge = (centre[i], reach[i]) if known[i] else _bulk(values)
            distances = np.abs(values - middle)
            far = distances > _FAR * edge
            found.share[i] += far.sum() / (_MEMORY + len(values))
            if far.any() and found.share[i] <= _RARE:
                found.reach[i] = distances[~far].max(initial=edge)
                found.farthest[i] = distances.max()
                for own, (value,) in zip(new, Moments.of([values[~far, None]]), strict=True):
                    own[i] = value
    return Observed(new, found)


def _bulk(values: Array) -> tuple[float, float]:
    """The centre, and how far most of the readings reach that differ from it."""
    middle = float(np.median(values))
    distances = np.abs(values - middle)
    return middle, float(np.quantile(distances[distances > 0], 1 - _RARE, method="lower"))
