"""What several independent runs say together."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple


class Summary(NamedTuple):
    iqm: float
    """The interquartile mean: without the lowest and the highest quarter, each rounded down."""
    low: float
    high: float
    """The ends of its 95% confidence interval."""


def summarise(scores: Sequence[float]) -> Summary:
    """By Tukey and McLaughlin (1963). With so few runs a bootstrap's interval is too narrow."""
    ordered, cut = sorted(scores), len(scores) // 4
    kept = ordered[cut : len(ordered) - cut]
    winsorised = [kept[0]] * cut + kept + [kept[-1]] * cut
    squares = (len(ordered) - 1) * statistics.variance(winsorised)
    margin = _student(len(kept) - 1) * math.sqrt(squares / (len(kept) * (len(kept) - 1)))
    mean = statistics.fmean(kept)
    return Summary(mean, mean - margin, mean + margin)


@functools.cache
def _student(degrees: int) -> float:
    """The t that 95% of Student's distribution lies within. Its density is cos ** (degrees - 1)
    in the angle whose tangent is t / sqrt(degrees).
    """
    parts = 20_000
    angles = [(i + 0.5) / parts * math.pi / 2 for i in range(parts)]
    weights = [math.cos(angle) ** (degrees - 1) for angle in angles]
    wanted = 0.95 * sum(weights)
    for angle, weight in zip(angles, weights, strict=True):
        if wanted <= weight:
            return math.tan(angle + (wanted / weight - 0.5) / parts * math.pi / 2) * degrees**0.5
        wanted -= weight
    raise AssertionError
