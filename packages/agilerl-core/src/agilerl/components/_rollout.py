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

    def sequences(self, usable: Array, length: int) -> Array:
        """[sequences, length] flat places of the `usable` steps, in order, padded with -1."""
        pieces = [np.empty((0, length), np.int64)]
        for lane in np.flatnonzero(usable.any(0)):
            places = usable[:, lane].nonzero()[0] * usable.shape[1] + lane
            padding = np.full(-len(places) % length, -1)
            pieces.append(np.concatenate([places, padding]).reshape(-1, length))
        return np.concatenate(pieces)
