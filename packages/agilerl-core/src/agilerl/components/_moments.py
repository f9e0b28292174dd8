"""Running means, variances and extremes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Moments(NamedTuple):
    """Of each column of some rows. It is never changed, so copies may share it."""

    rows: Array
    mean: Array
    variance: Array
    low: Array
    high: Array

    @classmethod
    def none(cls, columns: int) -> Self:
        return cls(*np.zeros((5, columns)))

    @classmethod
    def of(cls, tables: Sequence[Array]) -> Self:
        """Of [many, columns] tables, side by side. Rows that are not finite are left out."""
        parts = [np.zeros((5, 0))]
        for table in tables:
            table = table[np.isfinite(table).all(1)].astype(np.float64)
            parts.append(np.zeros((5, table.shape[1])))
            if len(table):
                parts[-1][0] = len(table)
                parts[-1][1:] = table.mean(0), table.var(0), table.min(0), table.max(0)
        return cls(*np.concatenate(parts, axis=1))

    def merge(self, other: "Moments", keep: float = 1) -> "Moments":
        """Here the extremes include zero."""
        rows = keep * self.rows + other.rows
        share, gap = other.rows / np.maximum(rows, 1e-9), other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        extremes = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return Moments(rows, self.mean + share * gap, variance, *extremes)


def reward_moments(reward: Any, terminated: Any) -> Moments:
    reward, terminated = np.ravel(reward), np.ravel(terminated)
    columns = np.maximum(reward, 0), np.maximum(-reward, 0), reward != 0, terminated != 0
    return Moments.of([np.stack(columns, axis=1)])
