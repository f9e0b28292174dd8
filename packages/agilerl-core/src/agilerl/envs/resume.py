"""Exact resume without saving a simulator: log its seeds and actions, and play them again."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agilerl.envs.spaces import Array, Space, empty_actions, from_state, to_state
from agilerl.protocols import State

LONG_LOG = 20_000
"""Steps of the whole `VecEnv` after which a log that covers many episodes counts as long."""
_LEAST_ROOM = 256


class Replay(NamedTuple):
    """The arguments of one `VecEnv.reset`, and of each `VecEnv.step` after it."""

    indices: Sequence[int]
    seeds: Sequence[int]
    actions: Array
    """[steps, num_envs, ...]"""
    active: Array
    """[steps, num_envs]"""


class ResumeLog:
    """For each environment, its last seed and the actions that it has been given since.

    With `per_episode`, each episode has a seed, so only the open ones are kept. Otherwise the
    environments are seeded together, and every step since then is kept.
    """

    def __init__(self, action_space: Space, num_envs: int, per_episode: bool) -> None:
        self.seeds = [0] * num_envs
        self._num_envs, self._per_episode = num_envs, per_episode
        self._like = empty_actions(action_space, 0)
        self._actions, self._active = self._empty(0)
        self._length = 0
        self._first = [0] * num_envs
        """The step at which each environment was last reset. Its entries before that are void."""

    def _empty(self, steps: int) -> tuple[Array, Array]:
        shape = steps, self._num_envs
        return np.zeros((*shape, *self._like.shape[1:]), self._like.dtype), np.zeros(shape, bool)

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        if len(indices) == self._num_envs:
            self._length = 0
        for index, seed in zip(indices, seeds, strict=True):
            self.seeds[index], self._first[index] = seed, self._length

    def append(self, actions: Array, active: Array) -> None:
        if self._length == len(self._active):
            self._make_room()
        row = self._length
        self._actions[row], self._active[row], self._length = actions, active, row + 1

    def _kept(self) -> tuple[Array, Array]:
        """The actions and flags of the steps that a replay needs."""
        actions, active = self._actions[: self._length], self._active[: self._length]
        if not self._per_episode:
            return actions, active
        active = active & (np.arange(self._length)[:, None] >= self._first)
        needed = active.any(1)
        return actions[needed], active[needed]

    def _make_room(self) -> None:
        actions, active = self._kept()
        self._length, self._first = len(active), [0] * self._num_envs
        self._actions, self._active = self._empty(max(2 * self._length, _LEAST_ROOM))
        self._actions[: self._length], self._active[: self._length] = actions, active

    def is_long(self, time_limit: int | None) -> bool:
        # A reset cuts the open episodes short, so the longest must have had room to end.
        return not self._per_episode and self._length >= max(LONG_LOG, 2 * (time_limit or 0))

    def state_dict(self) -> State:
        """One array for each open episode, or else one for all steps. Both are format 1."""
        actions, active = self._kept()
        if self._per_episode:
            episodes = [to_state(actions[active[:, i], i]) for i in range(self._num_envs)]
            return {"seeds": list(self.seeds), "actions": episodes}
        actions = actions.reshape(-1, *self._like.shape[1:])  # [steps * num_envs, ...]
        if actions.dtype.kind == "i" and np.array_equal(small := actions.astype(np.int8), actions):
            actions = small
        return {
            "lanes": list(range(self._num_envs)),  # the stored name of the env indices
            "seeds": list(self.seeds),
            "actions": to_state(actions),
            "active": np.packbits(active, axis=1),
        }

    def read(self, state: State) -> Replay:
        """From either form that `state_dict` writes."""
        if "active" in state:
            active = np.unpackbits(state["active"], axis=1, count=self._num_envs).astype(bool)
            actions = from_state(state["actions"], self._like)
            actions = actions.reshape(*active.shape, *self._like.shape[1:])
            return Replay(state["lanes"], state["seeds"], actions, active)
        episodes = [from_state(actions, self._like) for actions in state["actions"]]
        actions, active = self._empty(max(map(len, episodes)))
        for index, episode in enumerate(episodes):
            actions[: len(episode), index], active[: len(episode), index] = episode, True
        return Replay(range(self._num_envs), state["seeds"], actions, active)
