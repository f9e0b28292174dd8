"""What an agent keeps of its pulls: their history, its confidence, and a summary to share."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from agilerl.plugin_api import Array
from agilerl.protocols import State
from agilerl_bandits.tables.encoding import Feature

_MAX_RANK, _MAX_ENTRIES = 128, 2**21
"""The most features in `Confidence`, and the most entries in it. A wider layer is projected, so
the cost of a pull is at most linear in its width.
"""
_MIN_PULLS = 10
"""The mean of fewer pulls would reveal too much about each."""

Predict = Callable[[Array], Array]
"""From [pulls, width] contexts to [pulls, arms] rewards."""


class History:
    """The newest pulls, as columns `obs`, `action` and `reward`, oldest first.

    A pending reward is NaN. Stored contexts are never written over, so copies share them.
    """

    def __init__(self) -> None:
        self.count = 0
        """Pulls so far, forgotten ones included. It also numbers them."""
        self._columns: dict[str, Tensor] = {}
        self._start = self._end = 0

    def __len__(self) -> int:
        return self._end - self._start

    def __getitem__(self, name: str) -> Tensor:
        return self._columns[name][self._start : self._end]

    @property
    def oldest(self) -> int:
        """The number of the first pull that is remembered."""
        return self.count - len(self)

    def add(self, pulls: Mapping[str, Array], limit: int) -> None:
        new = {name: torch.as_tensor(column)[-limit:] for name, column in pulls.items()}
        added = len(new["reward"])
        self._start = max(self._start, self._end + added - limit)
        if self._end + added > len(self._columns.get("reward", ())):
            grown = {
                k: v.new_empty((2 * (len(self) + added), *v.shape[1:])) for k, v in new.items()
            }
            for name in self._columns:
                grown[name][: len(self)] = self[name]
            self._columns, self._start, self._end = grown, 0, len(self)
        for name, column in new.items():
            self._columns[name][self._end : self._end + added] = column
        self._end += added
        self.count += len(pulls["reward"])

    def up_to(self, count: int) -> "History":
        """A copy without the pulls from that number on."""
        earlier, kept = History(), max(0, count - self.oldest)
        earlier.load_state_dict(
            {"count": count, "columns": {k: self[k][:kept] for k in self._columns}}
        )
        return earlier

    def state_dict(self) -> State:
        if self._columns and len(self) < len(self._columns["reward"]):
            # With no spare capacity, `add` must reallocate, so it never writes to shared columns.
            trimmed = {name: self[name].clone() for name in self._columns}
            self._columns, self._start, self._end = trimmed, 0, len(self)
        return {"count": self.count, "columns": _with_copied_rewards(self._columns)}

    def load_state_dict(self, state: State) -> None:
        self.count, self._columns = state["count"], _with_copied_rewards(state["columns"])
        self._start, self._end = 0, len(self._columns.get("reward", ()))


def _with_copied_rewards(columns: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: v.clone() if name == "reward" else v for name, v in columns.items()}


class Confidence:
    """How far predicted rewards may be off, by ridge regression on the network's last layer.

    The gradient of an output by that layer's parameters is g = [features, 1], which the papers
    divide by the root of the width. With Z = lamb I + the sum of g gᵀ over the pulls, the deviation
    of a prediction is the root of lamb gᵀ Z⁻¹ g. `inverse` is Z⁻¹: [outputs, rank + 1, rank + 1].
    """

    def __init__(self, inverse: Array, width: int, lamb: float) -> None:
        self.inverse, self.width, self.lamb = inverse, width, lamb

    @classmethod
    def of(cls, features: Array, pulled: Array, outputs: int, lamb: float) -> Self:
        """After pulls with these [pulls, width] features, each of the output `pulled`."""
        width = features.shape[1]
        rank = min(width, _MAX_RANK, max(int((_MAX_ENTRIES / outputs) ** 0.5) - 1, 1))
        total = lamb * torch.eye(rank + 1, dtype=torch.float64).repeat(outputs, 1, 1)
        gradients = _gradients(features, width, rank)
        for output in np.unique(pulled):
            rows = torch.from_numpy(gradients[pulled == output])
            total[output] += rows.T @ rows
        return cls(torch.linalg.inv_ex(total).inverse.contiguous().numpy(), width, lamb)

    def gradients(self, features: Array) -> Array:
        """Columns past the width are the engine's padding."""
        return _gradients(features[:, : self.width], self.width, self.inverse.shape[1] - 1)

    def deviations(self, gradients: Array) -> Array:
        """One for each arm, where the arms are either the rows or the outputs."""
        variances = self.lamb * (gradients @ self.inverse * gradients).sum(-1).ravel()
        return np.sqrt(np.maximum(variances, 0))

    def add(self, gradient: Array, output: int) -> None:
        """One more pull, by the Sherman-Morrison formula."""
        direction = self.inverse[output] @ gradient
        self.inverse[output] -= direction[:, None] * (direction / (1 + gradient @ direction))


def _gradients(features: Array, width: int, rank: int) -> Array:
    gradients = np.ones((len(features), rank + 1))
    gradients[:, :rank] = features if rank == width else features @ _projection(width, rank)
    return gradients * width**-0.5


@functools.lru_cache(32)
def _projection(width: int, rank: int) -> Array:
    """Random signs, which keep lengths and angles on average. The legacy stream never changes."""
    return np.random.RandomState(0).choice([-1, 1], (width, rank)) * rank**-0.5


@dataclass(frozen=True)
class HistorySummary:
    """What a saved agent keeps in place of its table's rows, which may be private.

    With an empty history an agent would lose its confidence, and unlearn the table on its first
    few rewards. So on loading it draws contexts from this, labelled with its own predictions.
    """

    pulls: int
    mean: Array
    deviation: Array
    """[context width], like `mean`."""
    explored: Array
    """For each arm, the share of all pulls in which it was chosen though another seemed best."""

    @classmethod
    def of(cls, history: History, predict: Predict) -> Self:
        contexts, arms = history["obs"].numpy(), history["action"].numpy()
        predicted = predict(contexts)
        explored = np.bincount(arms[arms != predicted.argmax(1)], minlength=predicted.shape[1])
        mean, deviation = contexts.mean(0), contexts.std(0)
        if len(contexts) < _MIN_PULLS:
            mean, deviation = np.zeros_like(mean), np.ones_like(deviation)
        return cls(len(arms), mean, deviation, explored / len(arms))

    def draw(self, features: Sequence[Feature], predict: Predict) -> dict[str, Array]:
        """Pulls, as a history holds them. They are the same each time."""
        rng, start = np.random.default_rng(self.pulls), 0
        contexts = np.zeros((self.pulls, len(self.mean)), np.float32)
        for feature in features:
            block, mean = contexts[:, start : start + feature.width], self.mean[start:]
            if feature.levels:
                hot = _choices(mean[: feature.width], rng.random(self.pulls))
                block[hot < feature.width, hot[hot < feature.width]] = 1
            else:
                block[:, 0] = rng.normal(mean[0], self.deviation[start], self.pulls).clip(-6, 6)
                if feature.flagged:
                    block[rng.random(self.pulls) < mean[1]] = 0, 1
            start += feature.width
        predicted = predict(contexts)
        arms = _choices(self.explored, rng.random(self.pulls))
        arms = np.where(arms < len(self.explored), arms, predicted.argmax(1))
        rewards = predicted[np.arange(self.pulls), arms].astype(np.float32)
        return {"obs": contexts, "reward": rewards, "action": arms}


def _choices(shares: Array, uniform: Array) -> Array:
    """Indices drawn with probabilities `shares`. What probability is left gives `len(shares)`."""
    return shares.cumsum().searchsorted(uniform, "right").astype(np.int64)
