"""Hindsight experience replay (Andrychowicz et al., 2017), with its strategy "future"."""

import json
import logging
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import ArrayLike

from agilerl.data.replay import Indices, ReplayStorage, Table
from agilerl.envs.goals import ACHIEVED, DESIRED
from agilerl.envs.spaces import Array
from agilerl.errors import RunError

_log = logging.getLogger("agilerl")

SHARE = 0.8
"""Of a batch's rows, by default."""
_HORIZON = 100
"""The most steps by which a goal lies ahead. Discounting leaves little of a later one."""
_ACHIEVED, _DESIRED = json.dumps([ACHIEVED]), json.dumps([DESIRED])
_JUDGED = f"next_obs{_ACHIEVED}", f"obs{_DESIRED}"

GoalRewards = Callable[[Array, Array], Array | None]
"""From the achieved and the desired goals to each row's reward."""


class Hindsight:
    """Gives a share of the sampled steps a goal that their episode reached at or after them."""

    def __init__(
        self, memory: ReplayStorage, rewards: GoalRewards, share: float, rng: np.random.Generator
    ) -> None:
        self._memory, self._goal_rewards, self.share, self._rng = memory, rewards, share, rng
        self.successes = np.zeros(2, np.int64)
        """Sampled steps that reached their own goal, and those of them that terminated."""

    def relabel(self, batch: Table, indices: Indices, gamma: ArrayLike, *others: Table) -> None:
        """Change `memory.windows(indices, ...)` in place, and alike any `others` of those indices.

        A relabelled row is one step long, since the later actions served another goal.
        """
        chosen = self._rng.random(indices.shape) < self.share
        if not chosen.any():
            return
        rows = indices[chosen]
        step = self._memory.windows(rows, 1, 1)
        goal = self._memory.next_obs(self._later(rows))[f"next_obs{_ACHIEVED}"]
        reward, goes_on, is_known = self._outcome(step, goal.numpy(force=True))
        if is_known.mean() < 0.5:
            _log.warning(
                "The task's rewards are not what its compute_reward gives, as under a wrapper "
                "that changes them. Such steps get no goal in hindsight."
            )
        discount = goes_on * np.broadcast_to(gamma, indices.shape)[chosen]
        step |= {"reward": torch.tensor(reward), "discount": torch.tensor(discount)}
        chosen[chosen] = is_known
        step[f"obs{_DESIRED}"] = step[f"next_obs{_DESIRED}"] = goal
        for table in (batch, *others):
            for name, values in step.items():
                table[name] = column = table[name].contiguous()
                column[torch.from_numpy(chosen)] = values[torch.from_numpy(is_known)].to(column)

    def _later(self, rows: Indices) -> Indices:
        """For each row, itself or one of those that follow in its episode, all equally likely."""
        paths, lengths = [rows], np.ones(len(rows), np.int64)
        for _ in range(_HORIZON - 1):
            following = self._memory.successors(paths[-1])
            if not (goes_on := following >= 0).any():
                break
            lengths += goes_on
            paths.append(np.where(goes_on, following, paths[-1]))
        return np.stack(paths)[self._rng.integers(lengths), np.arange(len(rows))]

    def _outcome(self, step: Table, goal: Array) -> tuple[Array, Array, Array]:
        """The reward under the new goal; whether the episode would have gone on; and whether
        `compute_reward` accounts for what the step was really paid.
        """
        achieved, desired = (step[name].numpy(force=True) for name in _JUDGED)
        before, after, success = np.split(
            self._rewards(np.concatenate([achieved, achieved, goal]), np.r_[desired, goal, goal]), 3
        )
        ended = step["discount"].numpy(force=True) == 0
        # A task that ends at its goal must end at the new one, and no longer at the old.
        had_succeeded = before == success
        self.successes += had_succeeded.sum(), (had_succeeded & ended).sum()
        if self.successes[1] > 0.9 * self.successes[0]:
            ended = (ended & ~had_succeeded) | (after == success)
        return after, ~ended, np.isclose(step["reward"].numpy(force=True), before, 1e-3, 1e-5)

    def _rewards(self, achieved: Array, desired: Array) -> Array:
        if (rewards := self._goal_rewards(achieved, desired)) is None:
            raise RunError("The environment's compute_reward has failed on goals from its replay.")
        return rewards
