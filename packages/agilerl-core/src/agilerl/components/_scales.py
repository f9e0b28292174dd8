"""Running statistics of what an agent meets, and the rescaling that follows from them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl.components._moments import Array, Moments
from agilerl.components._outliers import Extent, Observed, observed

_CUT = 10
"""A feature is cut at this many deviations if it is enlarged, and else times its usual reach."""
_NO_LIMIT = float(np.finfo(np.float32).max)
_RETURN_MEMORY = 0.9
"""The weight that returns' statistics keep at each rollout. Returns grow as an agent learns."""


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
        self._extent = Extent.none(features)
        self._tensors: dict[Any, dict[str, Tensor]] = {}

    def measure(self, tables: Sequence[Array]) -> Observed:
        """Of observations, for `add`. Agents that have seen the same may share it."""
        return observed(tables, self._moments["observations"], self._extent)

    def add(self, observations: Observed | None = None, **moments: Moments) -> None:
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
        self._moments = {name: Moments(*value.copy()) for name, value in state["moments"].items()}
        unknown = Extent.none(len(self._moments["observations"].rows))
        self._extent = Extent(*state["extent"].copy()) if "extent" in state else unknown
        self._tensors = {}
