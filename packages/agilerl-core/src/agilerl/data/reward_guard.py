"""Keeps one or two absurd rewards, such as a faulty sensor gives, from ruining what is learned."""

import logging

import numpy as np
from numpy.typing import NDArray

from agilerl.protocols import State

_log = logging.getLogger("agilerl")
_ABSURD, _CUT = 3000, 30
"""A reward this many times the largest so far is learned as so many times that."""
_ORDINARY = 1000
"""A prize up to this is never doubted, however small the costs of the steps before it."""
_KNOWN = 16
"""Rewards other than zero from which their size is taken to be known."""
_CHANCES = 2
"""One that comes more often than this is a real prize, and counts in full from then on."""


class RewardGuard:
    def __init__(self) -> None:
        self._largest, self._seen, self._doubted = 0.0, 0, 0

    def __call__(self, rewards: NDArray[np.float64]) -> NDArray[np.float64]:
        sizes = np.abs(rewards)
        if self._seen >= _KNOWN and (largest := sizes.max(initial=0)) <= _ABSURD * self._largest:
            self._largest = max(self._largest, float(largest))
            return rewards
        sizes = np.where(np.isfinite(sizes), sizes, 0)
        ordered = np.sort(sizes[sizes > 0])
        self._seen += len(ordered)
        usual = max(self._largest, ordered[: max(len(ordered) - _CHANCES, 0)].max(initial=0))
        absurd = (sizes > max(_ABSURD * usual, _ORDINARY)) & (self._seen >= _KNOWN) & (usual > 0)
        self._doubted += int(absurd.sum())
        absurd &= self._doubted <= _CHANCES
        self._largest = max(self._largest, float(sizes[~absurd].max(initial=0)))
        for reward in rewards[absurd]:
            _log.warning(
                "A reward of %.3g is far beyond all others, so it is learned as %.3g. If it comes "
                "three times, it counts in full. Scores always have it in full.",
                reward,
                np.sign(reward) * _CUT * usual,
            )
        return np.where(absurd, np.sign(rewards) * _CUT * usual, rewards)

    def state_dict(self) -> State:
        return {"largest": self._largest, "seen": self._seen, "doubted": self._doubted}

    def load_state_dict(self, state: State) -> None:
        self._largest, self._seen, self._doubted = (state[key] for key in self.state_dict())
