"""Running statistics of what an agent meets, and the rescaling that follows from them."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]
_RETURN_MEMORY = 0.9
"""The weight that returns' statistics keep at each rollout. Returns grow as an agent learns."""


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


def _excess(size: Array) -> Array:
    """1 for sizes from 0.1 to 10, the size itself beyond 0.01 and 100, and continuous between."""
    size = np.where(size > 0, size, 1)
    return size ** np.clip(np.abs(np.log10(size)) - 1, 0, 1)


class Scales:
    """Values of an ordinary size are left as they are, so that a network's meaning does not drift.

    With `standardise`, every observation is brought to mean 0 and deviation 1.
    """

    def __init__(self, features: int) -> None:
        self.standardise = False
        self._moments = {
            "observations": Moments.none(features),
            "rewards": Moments.none(4),
            "returns": Moments.none(1),
        }
        self._tensors: dict[Any, dict[str, Tensor]] = {}

    def add(self, **moments: Moments) -> None:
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
        deviation = np.where(seen.variance > (1e-6 * seen.mean) ** 2, seen.variance**0.5, 0)
        shift, scale = np.zeros_like(deviation), np.ones_like(deviation)
        if self.standardise:
            shift, scale = seen.mean, np.where(deviation > 0, deviation, 1)
        elif rescale:
            scale = _excess(deviation)
            shift = seen.mean * np.clip(np.abs(seen.mean) / (5 * scale) - 1, 0, 1)
        return np.stack([shift, 1 / scale, (scale < 1) | self.standardise])

    def state_dict(self) -> dict[str, Any]:
        moments = {name: np.stack(value) for name, value in self._moments.items()}
        return {"standardise": self.standardise, "moments": moments}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.standardise = state["standardise"]
        self._moments = {name: Moments(*value.copy()) for name, value in state["moments"].items()}
        self._tensors = {}
