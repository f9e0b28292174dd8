"""Running statistics of what an agent meets, and the rescaling that follows from them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]


class RunningMeanStd(NamedTuple):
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

    def merge(self, other: "RunningMeanStd", keep: float = 1) -> "RunningMeanStd":
        """Here the extremes include zero."""
        rows = keep * self.rows + other.rows
        share, gap = other.rows / np.maximum(rows, 1e-9), other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        extremes = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return RunningMeanStd(rows, self.mean + share * gap, variance, *extremes)


def reward_moments(reward: Any, terminated: Any) -> RunningMeanStd:
    reward, terminated = np.ravel(reward), np.ravel(terminated)
    columns = np.maximum(reward, 0), np.maximum(-reward, 0), reward != 0, terminated != 0
    return RunningMeanStd.of([np.stack(columns, axis=1)])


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
    moments: RunningMeanStd
    """Without the outliers."""
    extent: Extent


def observed(
    tables: Sequence[NDArray[np.generic]], past: RunningMeanStd, extent: Extent
) -> Observed:
    """Of [many, columns] tables, side by side."""
    new = RunningMeanStd.of(tables)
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
                new, RunningMeanStd.of([values[ordinary, column, None]]), strict=True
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


_CUT = 10
"""A feature is cut at this many deviations if it is enlarged, and else times its usual reach."""
_NO_LIMIT = float(np.finfo(np.float32).max)
_RETURN_MEMORY = 0.9
"""The weight that returns' statistics keep at each rollout. Returns grow as an agent learns."""


def _excess(size: Array) -> Array:
    """1 for sizes from 0.1 to 10, the size itself beyond 0.01 and 100, and continuous between."""
    size = np.where(size > 0, size, 1)
    return size ** np.clip(np.abs(np.log10(size)) - 1, 0, 1)


class Normalizer:
    """Values of an ordinary size are left as they are, so that a network's meaning does not drift.

    With `standardise`, every observation is brought to mean 0 and deviation 1.
    """

    def __init__(self, features: int) -> None:
        self.standardise = False
        self._moments = {
            "observations": RunningMeanStd.none(features),
            "rewards": RunningMeanStd.none(4),
            "returns": RunningMeanStd.none(1),
        }
        self._extent = Extent.none(features)
        self._tensors: dict[Any, dict[str, Tensor]] = {}

    def measure(self, tables: Sequence[Array]) -> Observed:
        """Of observations, for `add`. Agents that have seen the same may share it."""
        return observed(tables, self._moments["observations"], self._extent)

    def add(self, observations: Observed | None = None, **moments: RunningMeanStd) -> None:
        if observations is not None:
            moments["observations"] = observations.moments
            self._extent = self._extent.merge(observations.extent)
        for name, new in moments.items():
            keep = _RETURN_MEMORY if name == "returns" else 1
            self._moments[name] = self._moments[name].merge(new, keep)
        self._tensors = {}

    @property
    def transitions(self) -> float:
        return float(self._moments["rewards"].rows[0])

    def returns(self) -> tuple[float, float]:
        """The mean and deviation of recent returns."""
        returns = self._moments["returns"]
        mean, deviation = float(returns.mean[0]), float(returns.variance[0] ** 0.5)
        return mean, max(deviation, 1e-2 * abs(mean)) or 1.0

    def tensors(self, rescale: bool, device: torch.device) -> dict[str, Tensor]:
        """What losses read, beside the hyperparameters. The rewards' figures are rescaled."""
        key = rescale, self.standardise, device
        if key not in self._tensors:
            rewards = self._moments["rewards"]
            gain, cost, rewarded, ending = rewards.mean
            scale = _excess((gain + cost) / max(rewarded, 1e-12)) if rescale else 1.0
            values = {
                "observation_scales": self._observations(rescale),
                "reward_scale": scale,
                "mean_rewards": np.array([-cost, gain]) / scale,
                "extreme_rewards": rewards.high[1::-1] * [-1, 1] / scale,
                "termination_rate": ending,
            }
            self._tensors[key] = {
                name: torch.tensor(value, dtype=torch.float32, device=device)
                for name, value in values.items()
            }
        return self._tensors[key]

    def _observations(self, rescale: bool) -> Array:
        seen = self._moments["observations"]
        # Rounding alone must not pass for variation.
        rounding = np.where(self._extent.reach > 0, 2.5e-7, 1e-6) * seen.mean
        deviation = np.where(seen.variance > rounding**2, seen.variance**0.5, 0)
        shift, scale = np.zeros_like(deviation), np.ones_like(deviation)
        if self.standardise:
            shift, scale = seen.mean, np.where(deviation > 0, deviation, 1)
        elif rescale:
            scale = _excess(deviation)
            shift = seen.mean * np.clip(np.abs(seen.mean) / (5 * scale) - 1, 0, 1)
        (reach, farthest, _), off_centre = self._extent, np.abs(seen.mean - shift)
        limit = _CUT * np.maximum((off_centre + reach) / scale, 1)
        limit[(reach == 0) | (not rescale)] = _NO_LIMIT
        limit[(scale < 1) | self.standardise] = _CUT
        tail, slope = limit, np.zeros_like(limit)
        if np.count_nonzero(farthest):
            # Known outliers keep their order: the farthest of them comes to twice the limit.
            tail = np.clip((off_centre + farthest) / scale * (farthest > 0), limit, _NO_LIMIT)
            np.divide(limit, np.maximum(tail - limit, limit), out=slope, where=tail > limit)
        return np.array([shift, 1 / scale, limit, tail, slope])

    def state_dict(self) -> dict[str, Any]:
        moments = {name: np.stack(value) for name, value in self._moments.items()}
        return {
            "standardise": self.standardise,
            "moments": moments,
            "extent": np.stack(self._extent),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.standardise = state["standardise"]
        self._moments = {
            name: RunningMeanStd(*value.copy()) for name, value in state["moments"].items()
        }
        unknown = Extent.none(len(self._moments["observations"].rows))
        self._extent = Extent(*state["extent"].copy()) if "extent" in state else unknown
        self._tensors = {}
