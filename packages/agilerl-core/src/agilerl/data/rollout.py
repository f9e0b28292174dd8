"""What on-policy members collected, and the advantages that follow from it."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from agilerl.envs.players import PATH, Players, widened
from agilerl.envs.spaces import leaves_of
from agilerl.envs.vec import Array as Array


@dataclass
class Rollout:
    """The members' latest steps. Every array is [steps, envs, ...].

    From `reward` on, they end in an axis for any players.
    """

    fields: dict[str, Array]
    """For the loss: the leaves of `obs`, and the fields of a `RolloutBatch` that acting gave."""
    owner: Array
    """The member that took each step, or -1 where the environment took none."""
    reward: Array
    """What each step earned."""
    value: Array
    """Of the observation that each step acted on."""
    stops: Array
    """Where the environment's next step does not continue this one, as after the last."""
    final_value: Array
    """There, the value of the observation that was reached. It is 0 after a termination."""

    @property
    def acting(self) -> Array:
        """Where a player acts. A single agent always does."""
        if (leaf := self.fields.get(f"obs{PATH}")) is None:
            return np.ones(self.reward.shape, bool)
        return Players.of(leaf).acting > 0

    @property
    def next_value(self) -> Array:
        """Of the observation that each step led to. It is 0 after a termination."""
        return np.where(self.stops, self.final_value, np.roll(self.value, -1, axis=0))

    def finite(self, arrays: Iterable[Array]) -> Array:
        """[steps, envs]: where none of these arrays holds NaN or infinity."""
        finite = np.ones(self.owner.shape, bool)
        for array in arrays:
            if array.dtype.kind == "f" and not (flags := np.isfinite(array)).all():
                finite &= flags.reshape(*finite.shape, -1).all(2)
        return finite

    def nonfinite_steps(self) -> int:
        """How many steps got NaN or infinity from the environment."""
        finite = self.finite([self.reward, *leaves_of(self.fields, "obs").values()])
        return int(np.count_nonzero(~finite & (self.owner >= 0)))

    def advantages(self, gamma: Array, lam: Array) -> Array:
        """Generalised advantage estimates (Schulman et al., 2016). Plus `value`, the λ-returns."""
        gamma, lam = widened(gamma, self.reward), widened(lam, self.reward)
        result = self.reward + gamma * self.next_value - self.value
        # With a lambda of 1, the value at a step where the player does not act cancels out.
        decay = gamma * np.where(np.roll(self.acting, -1, axis=0), lam, 1)
        for step in reversed(range(len(result) - 1)):
            result[step] += np.where(self.stops[step], 0, decay[step] * result[step + 1])
        return result

    def sequences(self, member: int, usable: Array, length: int) -> Array:
        """[sequences, length] flat indices of a member's `usable` steps, padded with -1."""
        sequences, owned = [np.empty((0, length), np.int64)], self.owner == member
        for env in np.flatnonzero(owned.any(0)):
            indices = owned[:, env].nonzero()[0] * owned.shape[1] + env
            # No sequence spans a step that is left out.
            for run in np.split(indices, np.flatnonzero(~usable.take(indices))):
                run = run[usable.take(run)]
                padded = np.append(run, np.full(-len(run) % length, -1))
                sequences.append(padded.reshape(-1, length))
        return np.concatenate(sequences)
