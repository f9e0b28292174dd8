"""A budget of wall-clock time: what steps and episodes cost, and how many there is time for."""

import contextlib
import time
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agilerl.protocols import Trainable

_MARGIN, _CLOSING = 0.01, 1.5
"""A share of the budget, and seconds, for the last checkpoint, the report and the exit."""
_SCORING, _LAST_RANKING = 0.1, 0.2
"""The largest shares that are set aside for the final score, and for choosing the champion."""
_DRIFT = 1.2
"""Anything may take so many times as long as it last did."""
_WORTH_GOING_ON = 0.05
"""The share that must be left for training to go on after a generation that was to be the last."""
_TRIAL, _TRAINING = 0.02, 0.75
"""The shares that go to a first estimate of the steps, and that it expects for training."""

_began: ContextVar[float | None] = ContextVar("began", default=None)


@contextlib.contextmanager
def counting() -> Iterator[None]:
    """The first budget within this counts from here, or from an outer call."""
    if _began.get() is not None:
        yield
        return
    token = _began.set(time.monotonic())
    try:
        yield
    finally:
        _began.reset(token)


def count_anew() -> None:
    """For the next of several runs."""
    _began.set(time.monotonic())


def seconds_so_far() -> float:
    began = _began.get()
    return 0.0 if began is None else time.monotonic() - began


class Clock:
    """`spent` seconds of the `budget` are gone. It begins with what a step and an episode cost."""

    def __init__(
        self, budget: float, spent: float, step_seconds: float, episode_seconds: float, scored: int
    ) -> None:
        """`scored` is the number of episodes that the final score should have."""
        self._budget, self._began, self._scored = budget, time.monotonic() - spent, scored
        self._step, self._episode = step_seconds, episode_seconds
        self._ranking = self._other_seconds = 0.0
        self._steps = 0

    def note_generation(self, steps: int, training: float, ranking: float, whole: float) -> None:
        """The seconds of its parts, and of all of it."""
        self._steps += steps
        self._other_seconds += whole - training
        self._step = training / steps + self._other_seconds / self._steps
        self._ranking = max(ranking, 0.8 * self._ranking)

    def note_episodes(self, count: int, seconds: float) -> None:
        self._episode = max(seconds / count, 0.5 * self._episode)

    @property
    def episode_seconds(self) -> float:
        return self._episode

    @property
    def spent(self) -> float:
        return time.monotonic() - self._began

    @property
    def _left(self) -> float:
        return (1 - _MARGIN) * self._budget - _CLOSING - self.spent

    @property
    def _for_scoring(self) -> float:
        usual = min(_SCORING * self._budget, self._scored * self._episode)
        return max(usual, _DRIFT * 2 * self._episode)

    def _for_training(self) -> float:
        ranking = min(_LAST_RANKING * self._budget, self._ranking + 4 * self._episode)
        return self._left - self._for_scoring - ranking

    def has_time_to_go_on(self) -> bool:
        return self._for_training() > _WORTH_GOING_ON * self._budget

    def steps_left(self, generation_steps: int, cost: float = 1) -> int:
        """If steps become `cost` times as slow. The last generation's are reckoned with caution."""
        steps = self._for_training() / (self._step * cost)
        return max(0, int(steps / _DRIFT if steps < _DRIFT * generation_steps else steps))

    def progress(self, steps: float) -> float:
        """The share of the time for training that will be gone after so many further steps."""
        spent = self.spent
        return min(1, (spent + steps * self._step) / (spent + max(self._for_training(), 1e-9)))

    def episodes_left(self, scoring: bool = False) -> int:
        seconds = self._left - (0 if scoring else self._for_scoring)
        return max(0, int(seconds / (_DRIFT * max(self._episode, 1e-9))))

    def allow_scoring(self) -> None:
        """For a run that had ended, and is only scored again."""
        self._budget += max(0, _SCORING * self._budget - self._left)


def estimate_steps(population: "Trainable", budget: float, most: float) -> int:
    """How many steps the rest of the budget allows. It trains the population to find that out, and
    no further once they are clearly more than the `most` that are wanted.
    """
    steps, timed, enough = len(population.members), 0.0, min(max(0.005 * budget, 0.1), 3)
    while True:
        before, began = (population.steps, population.updates), time.monotonic()
        population.train(steps)
        seconds = time.monotonic() - began
        # The first steps and the first updates are compiled.
        if before[0] and (before[1] or not population.updates):
            timed += seconds
            estimate = _TRAINING * (budget - seconds_so_far()) * steps / max(seconds, 1e-9)
            is_clear = population.updates and (seconds >= enough or estimate > 2 * most)
            if is_clear or timed >= _TRIAL * budget:
                return max(1, int(estimate))
        steps *= 2
