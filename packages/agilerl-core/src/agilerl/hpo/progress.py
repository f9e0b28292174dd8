"""How far a leader has come, and whether it still improves, by its fitness and its training."""

import math
import statistics
from collections.abc import Mapping, Sequence

from agilerl.protocols import GenerationRecord

_STALLED = 0.15
"""A curve is flat if it gains more slowly than the steps to this power."""
_NEARLY = 0.75
_POINTS = 3
"""The fewest from which a curve's level or slope is read."""


class Progress:
    """Of each generation's first member."""

    def __init__(self, history: Sequence[GenerationRecord], one_scale: bool = True) -> None:
        """`one_scale` says that fitness is a return, like those of training."""
        self._now = history[-1].generation
        leaders = {row.generation: row.members[0] for row in history}
        self._fitness = {
            n: m.fitness for n, m in leaders.items() if m.evaluated and m.fitness > -math.inf
        }
        returns = {n: member.metrics.get("training_return") for n, member in leaders.items()}
        self._returns = {n: value for n, value in returns.items() if isinstance(value, float)}
        # Training episodes are the nearer to random play, unless they are too long to end early.
        firsts = [next(iter(curve.values())) for curve in (self._fitness, self._returns) if curve]
        self._start = self._returns_start = min(firsts, default=0.0)
        if firsts and not one_scale:
            self._start, self._returns_start = firsts[0], firsts[-1]

    @property
    def gain(self) -> float:
        """Of the fitness, from the start. It is the scale on which differences are judged."""
        return abs(self._level - self._start)

    @property
    def _level(self) -> float:
        return statistics.fmean([*self._fitness.values()][-_POINTS:] or [self._start])

    def generations_to_level(self) -> int:
        """How many it took to come near its present fitness."""
        near = self._start + _NEARLY * (self._level - self._start)
        return next((n for n, value in self._fitness.items() if value >= near), 1)

    def has_stalled(self, after: int) -> bool:
        """Whether both curves say so, as far as they have points enough.

        They are read over the later two thirds of the run, and only `after` that generation.
        """
        answers = {
            self._is_flat(self._fitness, self._start, after),
            self._is_flat(self._returns, self._returns_start, after),
        }
        return True in answers and False not in answers

    def _is_flat(self, curve: Mapping[int, float], start: float, after: int) -> bool | None:
        points = [n for n in curve if n > after]
        points = points[-max(_POINTS, sum(n > self._now // 3 for n in points)) :]
        if len(points) < _POINTS:
            return None
        values = [curve[n] for n in points]
        slope, _ = statistics.linear_regression(list(map(math.log, points)), values)
        return slope <= _STALLED * abs(statistics.fmean(values) - start)
