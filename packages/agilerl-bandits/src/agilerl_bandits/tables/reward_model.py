"""The doubly robust estimator's own model of rewards, which owes nothing to any agent.

It is ridge regression on the context and on random features of it: one fit for all arms, and one
for what each arm leaves unexplained. A poor fit widens an interval, but does not bias it.
"""

import functools

import numpy as np
import pandas as pd

from agilerl.plugin_api import Array
from agilerl_bandits.tables.logs import Events

_LINEAR, _RANDOM = 96, 32
"""The most linear features, beyond which a context is projected, and the nonlinear ones."""
_MOST_ROWS, _FOLDS = 50_000, 5
_RIDGES = np.logspace(0, 6, 13)


class RewardModel:
    def __init__(self, events: Events, rows: Array) -> None:
        """Fitted to those rows."""
        rows = rows[:: -(-len(rows) // _MOST_ROWS)]
        self._contexts, rewards, arms = events.contexts, events.rewards[rows], events.arms[rows]
        self._mean, self._range = rewards.mean(), (rewards.min(), rewards.max())
        features = np.concatenate(list(map(_features, events.contexts.batches(rows))))
        shared = _ridge(features, rewards - self._mean)
        residuals = rewards - self._mean - features @ shared
        # The last row is for any later arm, of which these rows say nothing.
        self._weights = np.tile(shared, (arms.max() + 2, 1))
        for arm in np.unique(arms):
            self._weights[arm] += _ridge(features[arms == arm], residuals[arms == arm])

    def predict(self, rows: Array, arms: Array) -> Array:
        """The expected reward of one arm in each row."""
        arms, parts, start = np.minimum(arms, len(self._weights) - 1), [], 0
        for contexts in self._contexts.batches(rows):
            weights = self._weights[arms[start : start + len(contexts)]]
            parts.append((_features(contexts) * weights).sum(1))
            start += len(contexts)
        return (self._mean + np.concatenate(parts)).clip(*self._range)


def cross_fitted(events: Events, rows: Array, arms: Array, seed: int) -> Array:
    """Like `predict`, each time by a model that has seen neither the row nor any of its group."""
    groups = pd.factorize(events.groups)[0]
    folds = np.random.default_rng([seed, *b"folds"]).permutation(groups.max() + 1)[groups] % _FOLDS
    predicted = np.zeros(len(rows))
    for fold in np.unique(folds[rows]) if groups.max() else ():
        model, own = RewardModel(events, np.flatnonzero(folds != fold)), folds[rows] == fold
        predicted[own] = model.predict(rows[own], arms[own])
    return predicted


def _features(contexts: Array) -> Array:
    projected = contexts @ _projection(contexts.shape[1])
    linear = contexts if contexts.shape[1] <= _LINEAR else projected[:, :_LINEAR]
    size = max(min(contexts.shape[1], _LINEAR), 1) ** 0.5
    bent = np.maximum(projected[:, _LINEAR:] * _LINEAR**0.5 / size + np.linspace(-1, 1, _RANDOM), 0)
    return np.hstack([np.ones((len(contexts), 1)), linear, bent])


@functools.lru_cache(1)
def _projection(width: int) -> Array:
    """The legacy stream never changes."""
    normal = np.random.RandomState(0).standard_normal((width, _LINEAR + _RANDOM))
    return (normal / _LINEAR**0.5).astype(np.float32)


def _ridge(features: Array, targets: Array) -> Array:
    """The weights, under the ridge that has the least leave-one-out error."""
    spectrum, axes = np.linalg.eigh(features.T @ features)
    rotated, inverses = features @ axes, 1 / (np.maximum(spectrum, 0)[:, None] + _RIDGES)
    weights = (targets @ rotated)[:, None] * inverses  # [features, ridges]
    errors = (targets[:, None] - rotated @ weights) / (1 - rotated**2 @ inverses)
    return axes @ weights[:, np.square(errors).sum(0).argmin()]
