"""Running statistics of observations and rewards, and the rescaling that follows from them.

Outliers are kept out of both, so that one faulty reading does not ruin what is learned.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from agilerl.protocols import State

_log = logging.getLogger("agilerl")
Floats = NDArray[np.float64]
Samples = NDArray[np.generic]
"""[rows, columns]"""


class RunningMeanStd(NamedTuple):
    """Statistics of each column of some rows. It is never changed, so copies may share it."""

    rows: Floats
    mean: Floats
    variance: Floats
    low: Floats
    high: Floats

    @classmethod
    def none(cls, columns: int) -> Self:
        return cls(*np.zeros((5, columns)))

    @classmethod
    def of(cls, tables: Sequence[Samples]) -> Self:
        """Of the tables' columns, side by side. Rows that are not finite are left out."""
        moments, start = np.zeros((5, sum(table.shape[1] for table in tables))), 0
        for table in map(_finite_rows, tables):
            part, start = moments[:, start : start + table.shape[1]], start + table.shape[1]
            if rows := len(table):
                mean = table.sum(0) / rows
                part[0], part[1], part[2] = rows, mean, np.square(table - mean).sum(0) / rows
                columns = np.ascontiguousarray(table.T)  # far faster to search if rows are short
                part[3], part[4] = columns.min(1), columns.max(1)
        return cls(*moments)

    def merge(self, other: "RunningMeanStd", keep: float = 1) -> "RunningMeanStd":
        """Earlier rows count `keep` times. The extremes include zero, from which they start."""
        rows = keep * self.rows + other.rows
        share, gap = other.rows / np.maximum(rows, 1e-9), other.mean - self.mean
        variance = (1 - share) * (self.variance + share * gap**2) + share * other.variance
        extremes = np.minimum(self.low, other.low), np.maximum(self.high, other.high)
        return RunningMeanStd(rows, self.mean + share * gap, variance, *extremes)


def _finite_rows(table: Samples) -> Floats:
    finite = np.isfinite(table)
    return (table if finite.all() else table[finite.all(1)]).astype(np.float64, order="C")


def reward_moments(reward: ArrayLike, terminated: ArrayLike) -> RunningMeanStd:
    """Of four columns: gains, costs, whether there was a reward, and whether the episode ended."""
    reward, terminated = np.asarray(reward).ravel(), np.asarray(terminated).ravel()
    columns = np.maximum(reward, 0), np.maximum(-reward, 0), reward != 0, terminated != 0
    return RunningMeanStd.of([np.array(columns).T])


_FAR = 30
"""A reading is an outlier this many times as far from the centre as the others reach."""
_RARE, _MEMORY = 0.4, 256
"""Once they are this share of a batch and of so many rows before it, they are the new normal."""
_KNOWN = 16
"""Readings of a feature, or rewards other than zero, from which their usual size is known."""


class Extent(NamedTuple):
    """How far each feature's readings lie from its centre. It is never changed in place."""

    reach: Floats
    """The greatest distance of an ordinary reading from the centre."""
    farthest: Floats
    """The same for outliers, or 0."""
    share: Floats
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


def _without_outliers(tables: Sequence[Samples], past: RunningMeanStd, extent: Extent) -> Observed:
    moments = RunningMeanStd.of(tables)
    rows, mean, _, low, high = moments
    reach = np.maximum(extent.reach, 3 * past.variance**0.5)
    known = (past.rows >= _KNOWN) & (reach > 0)
    centre = np.where(past.rows > 0, past.mean, mean)
    distance = np.maximum(high - centre, centre - low) * (rows > 0)
    found = Extent(distance, np.zeros(len(rows)), extent.share * _MEMORY / (_MEMORY + rows))
    doubtful = np.where(known, distance > _FAR * reach, high > low)
    end = 0
    for table in tables if np.count_nonzero(doubtful) else ():
        start, end = end, end + table.shape[1]
        features = start + doubtful[start:end].nonzero()[0]
        if not len(features) or not len(values := _finite_rows(table)[:, features - start]):
            continue
        middle, edge = centre[features], reach[features]
        if not known[features].all():
            middle, edge = np.where(known[features], (middle, edge), _bulk(values))
        distances = np.abs(values - middle)
        far = distances > _FAR * edge
        found.share[features] += far.sum(0) / (_MEMORY + len(values))
        for column in (far.any(0) & (found.share[features] <= _RARE)).nonzero()[0]:
            i, ordinary = features[column], ~far[:, column]
            found.reach[i] = distances[ordinary, column].max(initial=edge[column])
            found.farthest[i] = distances[:, column].max()
            cleaned = RunningMeanStd.of([values[ordinary, column, None]])
            for moment, (value,) in zip(moments, cleaned, strict=True):
                moment[i] = value
    return Observed(moments, found)


def _bulk(values: Floats) -> tuple[Floats, Floats]:
    """Each column's median, and how far most of the readings reach that differ from it."""
    middle = np.sort(values, 0)[len(values) // 2]
    distances = np.sort(np.abs(values - middle), 0)
    differing = np.count_nonzero(distances, 0)
    ranks = len(values) - differing + ((differing - 1) * (1 - _RARE)).astype(int)
    return middle, distances[np.minimum(ranks, len(values) - 1), np.arange(len(middle))]


_CUT = 10
"""A feature is cut at this many deviations if it is enlarged, and else times its usual reach."""
_NO_LIMIT = float(np.finfo(np.float32).max)
_RETURN_MEMORY = 0.9
"""The weight that returns' statistics keep at each rollout. Returns grow as an agent learns."""


def _ramp(x: Floats) -> Floats:
    """0 up to 1, then rising to 1 at 2."""
    return np.minimum(np.maximum(x - 1, 0), 1)


def _excess(size: Floats) -> Floats:
    """1 for sizes from 0.1 to 10, the size itself beyond 0.01 and 100, and continuous between."""
    size = np.where(size > 0, size, 1)
    return size ** _ramp(np.abs(np.log10(size)))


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
        self._tensors: dict[tuple[bool, bool, torch.device], dict[str, Tensor]] = {}

    def measure(self, tables: Sequence[Samples]) -> Observed:
        """Of observations, for `add`. Agents that have seen the same may share it."""
        return _without_outliers(tables, self._moments["observations"], self._extent)

    def add(self, observations: Observed | None = None, **moments: RunningMeanStd) -> None:
        if observations is not None:
            moments["observations"] = observations.moments
            self._extent = self._extent.merge(observations.extent)
        for name, new in moments.items():
            keep = _RETURN_MEMORY if name == "returns" else 1
            self._moments[name] = self._moments[name].merge(new, keep)
        self._tensors = {}

    def take_features(self, other: "Normalizer", features: NDArray[np.bool_]) -> None:
        """Use its statistics for the observed features that are marked."""
        own, theirs = self._moments["observations"], other._moments["observations"]
        self._moments["observations"] = RunningMeanStd(*np.where(features, theirs, own))
        self._extent, self._tensors = Extent(*np.where(features, other._extent, self._extent)), {}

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
                name: torch.from_numpy(np.array(value, np.float32)).to(device)
                for name, value in values.items()
            }
        return self._tensors[key]

    def _observations(self, rescale: bool) -> Floats:
        """[5, features]: shift, factor, limit, and the end and slope of a flatter tail."""
        seen = self._moments["observations"]
        # Rounding alone must not pass for variation.
        rounding = np.where(self._extent.reach > 0, 2.5e-7, 1e-6) * seen.mean
        deviation = np.where(seen.variance > rounding**2, seen.variance**0.5, 0)
        shift, scale = np.zeros(len(deviation)), np.ones(len(deviation))
        if self.standardise:
            shift, scale = seen.mean, np.where(deviation > 0, deviation, 1)
        elif rescale:
            scale = _excess(deviation)
            shift = seen.mean * _ramp(np.abs(seen.mean) / (5 * scale))
        (reach, farthest, _), off_centre = self._extent, np.abs(seen.mean - shift)
        limit = _CUT * np.maximum((off_centre + reach) / scale, 1)
        limit[(reach == 0) | (not rescale)] = _NO_LIMIT
        limit[(scale < 1) | self.standardise] = _CUT
        tail, slope = limit, np.zeros(len(limit))
        if np.count_nonzero(farthest):
            # Known outliers keep their order: the farthest of them comes to twice the limit.
            tail = np.clip((off_centre + farthest) / scale * (farthest > 0), limit, _NO_LIMIT)
            np.divide(limit, np.maximum(tail - limit, limit), out=slope, where=tail > limit)
        return np.array([shift, 1 / scale, limit, tail, slope])

    def state_dict(self) -> State:
        moments = {name: np.stack(value) for name, value in self._moments.items()}
        return {
            "standardise": self.standardise,
            "moments": moments,
            "extent": np.stack(self._extent),
        }

    def load_state_dict(self, state: State) -> None:
        self.standardise = state["standardise"]
        self._moments = {
            name: RunningMeanStd(*value.copy()) for name, value in state["moments"].items()
        }
        unknown = Extent.none(len(self._moments["observations"].rows))
        self._extent = Extent(*state["extent"].copy()) if "extent" in state else unknown
        self._tensors = {}


_ABSURD, _ABSURD_CUT = 3000, 30
"""A reward this many times the largest so far is learned as so many times that."""
_ORDINARY_PRIZE = 1000
"""A reward up to this is never doubted, however small the costs of the steps before it."""
_CHANCES = 2
"""An absurd reward that comes more often than this is real, and counts in full from then on."""


class RewardGuard:
    """Cuts one or two absurd rewards, such as a faulty sensor gives, before they are learned."""

    def __init__(self) -> None:
        self._largest, self._seen, self._doubted = 0.0, 0, 0

    def __call__(self, rewards: Floats) -> Floats:
        sizes = np.abs(rewards)
        if self._seen >= _KNOWN and (largest := sizes.max(initial=0)) <= _ABSURD * self._largest:
            self._largest = max(self._largest, float(largest))
            return rewards
        sizes = np.where(np.isfinite(sizes), sizes, 0)
        ordered = np.sort(sizes[sizes > 0])
        self._seen += len(ordered)
        usual = max(self._largest, ordered[: max(len(ordered) - _CHANCES, 0)].max(initial=0))
        absurd = (
            (sizes > max(_ABSURD * usual, _ORDINARY_PRIZE)) & (self._seen >= _KNOWN) & (usual > 0)
        )
        self._doubted += int(absurd.sum())
        absurd &= self._doubted <= _CHANCES
        self._largest = max(self._largest, float(sizes[~absurd].max(initial=0)))
        for reward in rewards[absurd]:
            _log.warning(
                "A reward of %.3g is far beyond all others, so it is learned as %.3g. If it comes "
                "three times, it counts in full. Scores always have it in full.",
                reward,
                np.sign(reward) * _ABSURD_CUT * usual,
            )
        return np.where(absurd, np.sign(rewards) * _ABSURD_CUT * usual, rewards)

    def state_dict(self) -> State:
        return {"largest": self._largest, "seen": self._seen, "doubted": self._doubted}

    def load_state_dict(self, state: State) -> None:
        self._largest, self._seen, self._doubted = (state[key] for key in self.state_dict())
