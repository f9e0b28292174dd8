"""What on-policy members gathered, and the advantages that follow from it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass
class Rollout:
    """Every array is [steps, lanes, ...]."""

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

    def advantages(self, gamma: Array, lam: Array) -> Array:
        """Generalised advantage estimates (Schulman et al., 2016). The rates are by member."""
        next_value = np.where(self.stops, self.final_value, np.roll(self.value, -1, axis=0))
        result = self.reward + gamma[self.owner] * next_value - self.value
        decay = (gamma * lam)[self.owner]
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
