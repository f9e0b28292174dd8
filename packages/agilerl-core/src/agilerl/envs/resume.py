"""Exact resume for lanes that restart only together: keep all that was done since, and redo it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from agilerl.envs import records
from agilerl.envs.vec import Array, Step, VecEnv

LONG_LOG = 20_000
"""Steps of all lanes together after which the log counts as long."""


class Replayed(VecEnv):
    """Stands before another kind of `VecEnv` in a list of bases, and logs what that one is told."""

    time_limit: int | None = None
    _given_seeds: Sequence[int] = ()
    _length = 0

    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        self._given_lanes, self._given_seeds = list(map(int, lanes)), list(map(int, seeds))
        blank, self._length = self._no_actions, 0
        self._actions = np.zeros((64, self.count, *blank.shape[1:]), blank.dtype)
        self._active = np.zeros((64, self.count), bool)
        super().start(self._given_lanes, self._given_seeds)  # type: ignore[safe-super]

    def step(self, actions: Array, active: Array) -> Step:
        if self._length == len(self._active):
            self._actions = np.concatenate([self._actions] * 2)
            self._active = np.concatenate([self._active] * 2)
        self._actions[self._length], self._active[self._length] = actions, active
        self._length += 1
        return super().step(actions, active)  # type: ignore[safe-super]

    @property
    def stale(self) -> bool:
        # A restart cuts the open episodes, so the longest must have had room to end.
        return self._length >= max(LONG_LOG, 2 * (self.time_limit or 0))

    def state_dict(self) -> dict[str, Any]:
        if not self._given_seeds:
            return {"seeds": []}
        actions = self._actions[: self._length].reshape(-1, *self._no_actions.shape[1:])
        if actions.dtype.kind == "i" and np.array_equal(small := actions.astype(np.int8), actions):
            actions = small
        return {
            "lanes": list(self._given_lanes),
            "seeds": list(self._given_seeds),
            "actions": records.to_state(actions),  # [steps * lanes, ...]
            "active": np.packbits(self._active[: self._length], axis=1),
            "obs": records.to_state(self.obs),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        if not state["seeds"]:
            return []
        self.start(state["lanes"], state["seeds"])
        taken = records.from_state(state["actions"], self._no_actions)
        for i, active in enumerate(np.unpackbits(state["active"], axis=1, count=self.count)):
            self.step(taken[i * self.count : (i + 1) * self.count], active.astype(bool))
        if records.same_rows(self.obs, records.from_state(state["obs"], self.obs)).all():
            return []
        seeds = np.resize(state["seeds"], self.count).tolist()
        return self._start_again(list(range(self.count)), seeds)
