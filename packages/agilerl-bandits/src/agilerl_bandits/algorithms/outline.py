"""What a champion for sharing keeps of its table, in place of the rows that it pulled on.

An agent that remembered nothing would be sure of nothing, and unlearn the table on its first few
rewards. So it remembers contexts that are drawn from this outline, with its own predictions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from agilerl_bandits.algorithms.history import History
from agilerl_bandits.form import Array
from agilerl_bandits.tables.features import Feature

_FEWEST = 10
"""The mean of fewer pulls would tell too much about each."""

Predict = Callable[[Array], Array]
"""From [pulls, width] contexts to [pulls, arms] rewards."""


@dataclass(frozen=True)
class Outline:
    pulls: int
    mean: Array
    deviation: Array
    """Like `mean`, for each number of a context by itself."""
    explored: Array
    """For each arm, the share of all pulls in which it was chosen though another seemed best."""

    @classmethod
    def of(cls, history: History, predict: Predict) -> Self:
        contexts, arms = history["obs"].numpy(), history["action"].numpy()
        predicted = predict(contexts)
        explored = np.bincount(arms[arms != predicted.argmax(1)], minlength=predicted.shape[1])
        mean, deviation = contexts.mean(0), contexts.std(0)
        if len(contexts) < _FEWEST:
            mean, deviation = np.zeros_like(mean), np.ones_like(deviation)
        return cls(len(arms), mean, deviation, explored / len(arms))

    def draw(self, features: Sequence[Feature], predict: Predict) -> dict[str, Array]:
        """Pulls, as a history holds them. They are the same each time."""
        rng, start = np.random.default_rng(self.pulls), 0
        contexts = np.zeros((self.pulls, len(self.mean)), np.float32)
        for feature in features:
            own, mean = contexts[:, start : start + feature.width], self.mean[start:]
            if feature.levels:
                hot = _choices(mean[: feature.width], rng.random(self.pulls))
                own[hot < feature.width, hot[hot < feature.width]] = 1
            else:
                own[:, 0] = rng.normal(mean[0], self.deviation[start], self.pulls).clip(-6, 6)
                if feature.flagged:
                    own[rng.random(self.pulls) < mean[1]] = 0, 1
            start += feature.width
        predicted = predict(contexts)
        arms = _choices(self.explored, rng.random(self.pulls))
        arms = np.where(arms < len(self.explored), arms, predicted.argmax(1))
        rewards = predicted[np.arange(self.pulls), arms].astype(np.float32)
        return {"obs": contexts, "reward": rewards, "action": arms}


def _choices(shares: Array, uniform: Array) -> Array:
    """Places in `shares`, or with the rest of the probability, the one past the last."""
    return shares.cumsum().searchsorted(uniform, "right").astype(np.int64)
