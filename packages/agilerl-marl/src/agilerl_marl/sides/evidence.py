"""Tells from rewards alone whose gain is whose loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agilerl_marl.envs.trees import Array
from agilerl_marl.sides.named import Sides, together

_BY_STEP, _BY_EPISODE = -0.3, -0.5
"""The correlation of two agents' rewards, and of their returns, below which they are opposed."""
_FAINT = -0.1
"""The same for rewards, where it is sure. Other rewards may drown those that are at stake."""
_ALLIED = 0.5
_SURE, _LIKELY = 3.0, 2.0
"""Standard errors by which a conflict must stand out: while there is more to see, and at last."""
_CANCELLED, _ROUNDING = 0.05, 1e-6
"""The variance of the agents' total, as a share of their own, below which it counts as constant."""
_FEWEST, _PATIENCE = 8, 32
"""Episodes before a relation is believed, and before rewards that never vary are."""


class Verdict(NamedTuple):
    sides: Sides
    settled: bool
    """Whether further episodes are unlikely to change it."""
    rivals: bool
    """Whether agents of one side take rewards from each other, though they can also all fail."""


def judge(episodes: Sequence[Array], last: bool) -> Verdict:
    """From each episode's rewards, [steps, agents], under play in which all act independently."""
    count, agents = len(episodes), episodes[0].shape[1]
    returns = np.array([own.sum(0) for own in episodes])
    centred, by_step = _centred(returns), _residuals(episodes)
    if all((own == own[:, :1]).all() for own in episodes):
        varies = any(own.any() for own in by_step)
        return Verdict(together(agents), varies or count >= _PATIENCE, False)

    pairs = agents * (agents - 1) / 2
    bar = math.sqrt((_LIKELY if last else _SURE) ** 2 + 2 * math.log(pairs))
    steps, wholes = _Relation.of(by_step), _Relation.of(list(centred[:, None]))
    # Those who share out what they find have returns that pull apart too. But they can both fail.
    worst = (centred == centred.min(0)).astype(float)
    apart, both_fail = wholes.below(_BY_EPISODE, bar), worst.T @ worst > 0
    opposed = steps.below(_BY_STEP, bar) | steps.below(_FAINT, max(bar, _SURE))
    opposed |= apart & ~both_fail
    if count >= _FEWEST:
        # A cost of time that all share may hide that the rest of their returns cancel.
        lengths = _centred(np.array([[len(own)] for own in episodes], float))
        rest = centred - lengths @ np.linalg.lstsq(lengths, centred, rcond=None)[0]
        opposed |= _cancelling(centred, _CANCELLED) | _cancelling(rest.round(9), _ROUNDING)
    clear = steps.above(_BY_STEP) & (wholes.above(_BY_EPISODE) | both_fail)
    still = ~np.any([own.any(0) for own in by_step], axis=0)
    clear |= (still[:, None] | still) & (count >= _PATIENCE * (1 if still.all() else 2))
    settled = count >= _FEWEST and bool((opposed | clear).all())
    return Verdict(divide(opposed, steps.correlation), settled, bool((apart & ~opposed).any()))


def against_the_usual(returns: Array, usual: Array) -> Sides:
    """From [episodes, agents] returns, where random play always gave the `usual` ones, or NaN.

    Two are opposed if one has risen while the other fell, and they have never moved together.
    """
    moved = np.where(np.isclose(returns, usual), 0, np.nan_to_num(np.sign(returns - usual)))
    up, down = (moved > 0).astype(float), (moved < 0).astype(float)
    return divide((up.T @ down + down.T @ up > 0) & (up.T @ up + down.T @ down == 0))


def divide(opposed: Array, liking: Array | None = None) -> Sides:
    """Each agent joins the side that it likes best of those that hold no opponent of it."""
    liking, sides = np.zeros(opposed.shape) if liking is None else liking, list[list[int]]()
    for place in range(len(opposed)):
        if friendly := [side for side in sides if not opposed[place, side].any()]:
            best = np.argmax([liking[place, side].mean() for side in friendly])
            friendly[best].append(place)
        else:
            sides.append([place])
    return tuple(map(tuple, sides))


def _cancelling(returns: Array, share: float) -> Array:
    """If the agents' total hardly varies, all who are not allied are opposed."""
    relation = _Relation.of(list(returns[:, None]))
    cancels = np.square(returns.sum(1)).sum() < share * np.square(returns).sum()
    return cancels & relation.varying & (relation.correlation < _ALLIED)


class _Relation(NamedTuple):
    """Each field is [agents, agents]."""

    correlation: Array
    error: Array
    """Its standard error if the two are unrelated. Steps are not independent, but episodes are."""
    varying: Array

    @classmethod
    def of(cls, episodes: Sequence[Array]) -> "_Relation":
        total, squares = np.zeros((2, *[episodes[0].shape[1]] * 2))
        for own in episodes:
            total += (products := own.T @ own)
            squares += products**2
        sizes = np.sqrt(np.outer(total.diagonal(), total.diagonal()))
        divisor = np.where(sizes > 0, sizes, 1)
        return cls(total / divisor, np.sqrt(squares) / divisor, sizes > 0)

    def below(self, level: float, errors: float) -> Array:
        return self.correlation < np.minimum(level, -errors * self.error)

    def above(self, level: float) -> Array:
        return self.varying & (self.correlation - _LIKELY * self.error > level)


def _residuals(episodes: Sequence[Array]) -> list[Array]:
    """Less the mean reward at that time, so that trends and the order of turns show no relation."""
    table = np.full((len(episodes), max(map(len, episodes)), episodes[0].shape[1]), np.nan)
    for row, own in zip(table, episodes, strict=True):
        row[: len(own)] = own
    return [row[: len(own)] for row, own in zip(_centred(table), episodes, strict=True)]


def _centred(table: Array) -> Array:
    """Rounding must not pass for variation."""
    mean = np.nanmean(table, axis=0)
    return np.where(np.isclose(table, mean, rtol=1e-6, atol=0), 0, table - mean)
