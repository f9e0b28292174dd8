"""What on-policy members gathered, and the advantages that follow from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from agilerl.envs.players import PATH, Players, widened
from agilerl.envs.spaces import leaves_of

Array = NDArray[Any]


@dataclass
class Rollout:
    """Every array is [steps, lanes, ...]. From `reward` on, they end in an axis for any players."""

    fields: dict[str, Array]
    """For the loss: `obs` leaves, `action`, `log_prob`, and any `mask`, `state`, `starts`."""
    owner: Array
    """The member that took each step, or -1 where the lane took none."""
    reward: Array
    value: Array
    stops: Array
    """Where the lane's next step does not continue this one, as after the last."""
    final_value: Array
    """There, the value of the observation that was reached. It is 0 after a termination."""

    @property
    def acting(self) -> Array:
        """Where a step is a player's own. A lone agent never misses one."""
        if (leaf := self.fields.get(f"obs{PATH}")) is None:
            return np.ones(self.reward.shape, bool)
        return Players.of(leaf).acting > 0

    def spoiled(self) -> int:
        """How many steps got NaN or infinity from the environment."""
        given = [self.reward, *leaves_of(self.fields, "obs").values()]
        floats = (x.reshape(*self.owner.shape, -1) for x in given if x.dtype.kind == "f")
        finite = np.all([np.isfinite(x).all(2) for x in floats], axis=0)
        return int(np.count_nonzero(~finite & (self.owner >= 0)))

    def advantages(self, gamma: Array, lam: Array) -> Array:
        """Generalised advantage estimates (Schulman et al., 2016). The rates are by member."""
        gamma, lam = (widened(rate[self.owner], self.reward) for rate in (gamma, lam))
        next_value = np.where(self.stops, self.final_value, np.roll(self.value, -1, axis=0))
        result = self.reward + gamma * next_value - self.value
        # With a lambda of 1, the value at a turn that the player skips cancels out.
        decay = gamma * np.where(np.roll(self.acting, -1, axis=0), lam, 1)
        for step in reversed(range(len(result) - 1)):
            result[step] += np.where(self.stops[step], 0, decay[step] * result[step + 1])
        return result

    def sequences(self, member: int, usable: Array, length: int) -> Array:
        """[sequences, length] flat places of a member's `usable` steps, padded with -1."""
        pieces, own = [np.empty((0, length), np.int64)], self.owner == member
        for lane in np.flatnonzero(own.any(0)):
            places = own[:, lane].nonzero()[0] * own.shape[1] + lane
            # No sequence spans a step that is left out.
            for run in np.split(places, np.flatnonzero(~usable.take(places))):
                run = run[usable.take(run)]
                pieces.append(np.append(run, np.full(-len(run) % length, -1)).reshape(-1, length))
        return np.concatenate(pieces)
