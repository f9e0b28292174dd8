"""A policy's value from another policy's log (Dudík et al., 2011), and how far to trust it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from agilerl.plugin_api import Array
from agilerl.protocols import Score
from agilerl_bandits.tables.logs import Events
from agilerl_bandits.tables.raw import listed

_T = (1.96, 2.372, 2.823, 2.556, 1.59, 1.405)
"""Student's t at 97.5%, as a series in the inverse of the degrees of freedom."""
_THIN = 50
"""An effective sample size below this is too small to trust."""
_PRIOR_ROWS = 20
"""The weight of the whole log in the skew of the rewards."""
_FEW_ROWS, _FEW_REWARDS, _NOTABLE_SHARE = 10, 5, 0.05
_ERRORS, _ROUNDING = 3, 0.01
"""The mean weight is not 1 if it is off by so many standard errors, and this much more."""


class Interval(NamedTuple):
    value: float
    low: float
    high: float

    def within(self, least: float, most: float) -> "Interval":
        value = self.value
        return Interval(value, max(self.low, min(least, value)), min(self.high, max(most, value)))

    def spelled(self, decimals: int) -> str:
        value, low, high = (f"{x:.{decimals}f}" for x in self)
        return f"{value} (95% interval {low} to {high})"


@dataclass(frozen=True)
class Estimate:
    terms: Array
    """One for each row. The value is their mean."""
    value: Interval
    logged: float
    """The logging policy's mean reward on the same rows."""
    gain: Interval
    effective_rows: float
    doubts: list[str]
    """Reasons not to trust it."""

    def scores(self) -> list[float]:
        """The first carries the figures, since a part's mean is over the scores that have it."""
        parts = {
            "low": self.value.low,
            "high": self.value.high,
            "logged": self.logged,
            "gain": self.gain.value,
            "gain_low": self.gain.low,
            "gain_high": self.gain.high,
            "effective_rows": self.effective_rows,
            "warnings": float(len(self.doubts)),
        }
        first, *rest = self.terms.tolist()
        return [Score(first, parts), *rest]

    @property
    def warning(self) -> str:
        return f"Do not trust this estimate: {'; '.join(self.doubts)}." if self.doubts else ""

    def describe(self) -> str:
        width = self.value.high - self.value.low
        decimals = min(max(1 - math.floor(math.log10(width / 2)), 0), 12) if width else 3
        verdict = "the log cannot tell the two apart"
        if self.gain.low > 0 or self.gain.high < 0:
            verdict = f"the new policy is {'better' if self.gain.low > 0 else 'worse'}"
        return (
            f"{self.warning} The new policy's estimated mean reward is "
            f"{self.value.spelled(decimals)}. The logging policy earned "
            f"{self.logged:.{decimals}f}, so the gain is {self.gain.spelled(decimals)}"
            f"{'' if self.doubts else f': {verdict}'}. The effective sample size is "
            f"{self.effective_rows:,.0f} of {len(self.terms):,} rows."
        ).lstrip()


def importance_weights(events: Events, rows: Array, chosen: Array) -> Array:
    return (events.arms[rows] == chosen) / events.propensities[rows]


def doubly_robust(events: Events, rows: Array, chosen: Array, predicted: Array) -> Array:
    """For each row, the `chosen` arm's `predicted` reward, corrected where it was also logged."""
    return predicted + importance_weights(events, rows, chosen) * (events.rewards[rows] - predicted)


def estimate(
    events: Events, rows: Array, chosen: Array, predicted: Array, names: Sequence[object]
) -> Estimate:
    """Neither the policy nor the predictions may have been fitted to these rows.

    `names` are those of the arms.
    """
    rewards, groups = events.rewards[rows], pd.factorize(events.groups[rows])[0]
    weights = importance_weights(events, rows, chosen)
    terms, matched = doubly_robust(events, rows, chosen, predicted), weights > 0
    least, most = float(events.rewards.min()), float(events.rewards.max())
    skew = _skew((rewards - predicted)[matched], events.rewards - terms.mean())
    off = float(weights.mean()) - 1
    unexplained = max(abs(off) - _ERRORS * _standard_error(weights, groups) - _ROUNDING, 0)
    # Where the log never shows the chosen arm, the reward could be anything.
    unseen = -off if unexplained and off < 0 else 0
    slack = unseen * (least - predicted.mean()), unseen * (most - predicted.mean())

    def interval(terms: Array, weights: Array) -> Interval:
        value, low, high = _interval(terms, weights, groups, skew)
        return Interval(value, low + float(min(slack[0], 0)), high + float(max(slack[1], 0)))

    effective = _effective_count(np.bincount(groups, weights))
    doubts = [
        *_overlap_doubts(effective, off if unexplained else 0),
        *_arm_doubts(events.arms[rows], chosen, names),
        *_reward_doubts(rewards[matched]),
    ]
    logged = float(rewards.mean())
    return Estimate(
        terms,
        interval(terms, weights).within(least, most),
        logged,
        interval(terms - rewards, weights - 1).within(least - most, most - least),
        effective,
        doubts,
    )


def _interval(terms: Array, weights: Array, groups: Array, skew: float) -> Interval:
    """Around the mean of terms, each of which counts its row's reward with that weight.

    The usual two standard errors cover too seldom if a few rows carry most of the weight, or if
    rewards are rare: a sample that lacks them has both a low mean and a low variance. So the
    degrees of freedom follow the weights (Satterthwaite), and the variance follows the value that
    is being tested, as in Wilson's interval. Its short side shrinks only half as far as his, which
    would promise too much where rewards have a long tail.
    """
    mean, error = float(terms.mean()), _standard_error(terms, groups)
    squares = np.bincount(groups, weights**2)
    freedom = _effective_count(squares) if squares.any() else len(squares)
    t = sum(c / max(min(freedom, len(squares) - 1), 1) ** n for n, c in enumerate(_T))
    slope = skew * float((weights**3).sum() / squares.sum()) / len(terms) if squares.any() else 0
    shift = _T[0] ** 2 * abs(slope) / 2
    reach = math.hypot(t * error, shift)
    long, short = reach + shift, (reach - shift + t * error) / 2
    below, above = (short, long) if slope > 0 else (long, short)
    return Interval(mean, mean - below, mean + above)


def _standard_error(values: Array, groups: Array) -> float:
    """Of their mean, if only whole groups are independent."""
    sums = np.bincount(groups, values - values.mean())
    if len(sums) < 2:
        return math.inf
    return math.sqrt((sums**2).sum() * len(sums) / (len(sums) - 1)) / len(values)


def _skew(residuals: Array, whole_log: Array) -> float:
    """How fast the rewards' variance grows with their mean: the third moment over the second.

    The whole log counts for a few rows. It has the rare rewards that a part may lack by chance.
    """
    centred = residuals - residuals.mean() if len(residuals) else residuals
    second, third = ((centred**n).sum() + _PRIOR_ROWS * (whole_log**n).mean() for n in (2, 3))
    return float(third / second) if second else 0.0


def _effective_count(weights: Array) -> float:
    """As many equal weights would give a mean that is as precise (Kish)."""
    return float(weights.sum() ** 2 / (weights**2).sum()) if weights.any() else 0.0


def _overlap_doubts(effective: float, off: float) -> Iterator[str]:
    if effective < _THIN:
        yield (
            "the log overlaps too little with the policy's choices (an effective sample size of "
            f"{effective:.0f}, where {_THIN} are needed)"
        )
    if off:
        cause = "the log hardly ever makes some of the policy's choices, or " * (off < 0)
        yield (
            f"the importance weights average {1 + off:.2f} and not 1, so {cause}the propensities "
            "are wrong or rows were filtered"
        )


def _arm_doubts(logged: Array, chosen: Array, names: Sequence[object]) -> Iterator[str]:
    rare = np.bincount(logged, minlength=len(names))[chosen] < _FEW_ROWS
    if rare.mean() >= _NOTABLE_SHARE:
        arms = listed([names[arm] for arm in np.unique(chosen[rare])], 5)
        yield (
            f"in {rare.mean():.0%} of the rows the policy picks arms that fewer than {_FEW_ROWS} "
            f"of them show ({arms})"
        )


def _reward_doubts(rewards: Array) -> Iterator[str]:
    values, counts = np.unique(rewards, return_counts=True)
    if len(rewards) >= _THIN and (others := len(rewards) - counts.max()) < _FEW_REWARDS:
        yield (
            f"of the rows that show the policy's choice, only {others} have a reward other than "
            f"{values[counts.argmax()]:g}"
        )
