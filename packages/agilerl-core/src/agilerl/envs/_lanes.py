"""Several environments side by side, giving only real transitions in any autoreset mode."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from agilerl._errors import UsageError
from agilerl.envs import _records
from agilerl.envs._encoding import Encoding
from agilerl.envs._group import Env, Group, close_all, time_limit
from agilerl.envs._players import PATH, Players
from agilerl.envs._records import Array as Array
from agilerl.envs._records import Space
from agilerl.envs._spaces import channels_first
from agilerl.envs._vector import InProcess

_log = logging.getLogger("agilerl")
OPEN_EPISODES = "_agilerl_open_episodes"
"""The attribute under which a caller's environment keeps whoever is in the middle of playing it."""


class Step(NamedTuple):
    """What the lanes listed in `lanes` did. Every array has a row for each of those."""

    lanes: Array
    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    """The episode's last observation where it ended, never the next episode's first."""
    next_mask: Array
    terminated: Array
    ended: Array

    def by_player(self) -> tuple[Array, Array, Array]:
        """`reward`, `terminated` and `ended`, with an axis for the players if there are any."""
        if PATH not in (self.next_obs.dtype.names or ()):
            return self.reward, self.terminated, self.ended
        players = Players.of(self.next_obs[PATH])
        stopped = self.ended[:, None] | (players.terminated + players.truncated > 0)
        return players.reward, players.terminated > 0, stopped


class Lanes(ABC):
    """`obs` and `mask` are what each lane acts on next. A mask is true for legal actions.

    Observations and actions of Dict and Tuple spaces are record arrays, with a field for each leaf.
    """

    independent: bool
    """Whether a lane can be seeded, or sit out a step, without the others."""
    seeds_each = False
    """Whether lanes that restart together still take a seed each."""

    def __init__(
        self,
        count: int,
        observation_space: Space,
        action_space: Space,
        swap_channels: bool,
        has_time_limit: bool,
    ) -> None:
        self.count, self.action_space, self.has_time_limit = count, action_space, has_time_limit
        self.observation_space = (
            channels_first(observation_space) if swap_channels else observation_space
        )
        self.obs = _records.empty(self.observation_space, count)
        self.mask = np.ones((count, _records.mask_width(action_space)), bool)
        self._no_actions = _records.empty_actions(action_space, 0)

    @abstractmethod
    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        """Begin seeded episodes. Unless the lanes are independent, all of them restart."""

    @abstractmethod
    def renew(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        """Go on after these lanes' episodes ended. The seeds are used where that is possible."""

    @abstractmethod
    def step(self, actions: Array, active: Array) -> Step: ...

    @abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        """Replay the open episodes. Returns the lanes that had to start theirs again instead."""

    @abstractmethod
    def close(self) -> None: ...

    @property
    def stale(self) -> bool:
        """Whether so much would have to be replayed that it is time to `start` again."""
        return False

    def check_fits(self, observation_space: Space, actions: Space) -> None:
        ours, theirs = Encoding(self.observation_space), Encoding(observation_space)
        # Dict spaces compare equal in any order, but the order decides which output means what.
        same_order = _records.empty_actions(actions, 0).dtype == self._no_actions.dtype
        if ours.signature != theirs.signature or self.action_space != actions or not same_order:
            raise UsageError(
                f"The agent was built for observations {observation_space} and actions {actions}, "
                f"but the environment has {self.observation_space} and {self.action_space}."
            )

    def _start_again(self, lost: list[int], seeds: Sequence[int]) -> list[int]:
        if lost:
            _log.warning(
                "The environment does not repeat itself from a seed, so %d open episodes start "
                "again. The run goes on, but not exactly as it would have.",
                len(lost),
            )
            self.start(lost, seeds)
        return lost


class IndependentLanes(Lanes):
    """Every episode has a seed of its own, so its seed and its actions are a lane's whole state."""

    independent = seeds_each = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._seeds, self._ages = [0] * self.count, np.zeros(self.count, np.int64)
        blank = self._no_actions
        self._taken = np.zeros((self.count, 64, *blank.shape[1:]), blank.dtype)  # [lanes, age, ...]

    @abstractmethod
    def _reset(self, lanes: list[int], seeds: list[int]) -> None:
        """Like `_advance`, this brings `obs` and `mask` up to date."""

    @abstractmethod
    def _advance(self, lanes: Array, actions: Array) -> tuple[Array, Array, Array]:
        """Returns rewards, terminated and ended."""

    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        lanes, seeds = list(map(int, lanes)), list(map(int, seeds))
        for lane, seed in zip(lanes, seeds, strict=True):
            self._seeds[lane], self._ages[lane] = seed, 0
        if lanes:
            self._reset(lanes, seeds)

    renew = start

    def step(self, actions: Array, active: Array) -> Step:
        lanes = active.nonzero()[0]
        before, ages = self.obs.take(lanes, 0), self._ages[lanes]
        actions = actions.take(lanes, 0).astype(self._taken.dtype, copy=False)
        try:
            self._taken[lanes, ages] = actions
        except IndexError:
            self._taken = np.concatenate([self._taken, self._taken], 1)
            self._taken[lanes, ages] = actions
        self._ages[lanes] = ages + 1
        reward, terminated, ended = self._advance(lanes, actions)
        after, mask = self.obs.take(lanes, 0), self.mask.take(lanes, 0)
        return Step(lanes, before, actions, reward, after, mask, terminated, ended)

    def state_dict(self) -> dict[str, Any]:
        taken = [_records.to_state(self._taken[lane, :age]) for lane, age in enumerate(self._ages)]
        return {"seeds": list(self._seeds), "actions": taken, "obs": _records.to_state(self.obs)}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        self.start(range(self.count), state["seeds"])
        taken = [_records.from_state(actions, self._no_actions) for actions in state["actions"]]
        ages, lost = np.array([len(actions) for actions in taken]), np.zeros(self.count, bool)
        actions = _records.empty_actions(self.action_space, self.count)
        for age in range(ages.max()):
            active = (age < ages) & ~lost
            if not active.any():
                break
            for lane in active.nonzero()[0]:
                actions[lane] = taken[lane][age]
            lost[active] = self.step(actions, active).ended
        lost |= ~_records.same_rows(self.obs, _records.from_state(state["obs"], self.obs))
        lanes = lost.nonzero()[0].tolist()
        return self._start_again(lanes, [state["seeds"][lane] for lane in lanes])


class EnvLanes(IndependentLanes):
    """Steps single environments directly. That is faster than a vector env, and can be resumed."""

    def __init__(self, envs: Sequence[Env], swap_channels: bool = False) -> None:
        spaces = envs[0].observation_space, envs[0].action_space
        super().__init__(len(envs), *spaces, swap_channels, bool(time_limit(envs[0])))
        self.envs, self._group = envs, Group(envs, self.obs, self.mask, swap_channels)

    def _reset(self, lanes: list[int], seeds: list[int]) -> None:
        self._group.reset(lanes, seeds)

    def _advance(self, lanes: Array, actions: Array) -> tuple[Array, Array, Array]:
        return self._group.step(lanes, actions)

    def close(self) -> None:
        envs, self.envs = self.envs, []
        close_all(envs)


class VectorLanes(Lanes):
    """Any Gymnasium vector environment, with its wrappers. It keeps no log to resume from."""

    independent = False

    def __init__(self, env: VectorEnv, swap_channels: bool = False) -> None:
        spaces = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, *spaces, swap_channels, bool(time_limit(env)))
        self._env, self._seed = env, 0
        self._write = _records.writer(env.single_observation_space, swap_channels)
        # Sync and async envs of one task share their metadata, so the attribute is the safer.
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))
        self._live = np.arange(self.count)  # the lanes whose next step is not a reset

    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        # One seed is all that every vector env takes. Lanes derive theirs from it.
        self._seed, self._live = int(seeds[0]), np.arange(self.count)
        self._show(*self._env.reset(seed=self._seed))

    def renew(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        """Nothing is left to do: `step` has seen to it."""

    def step(self, actions: Array, active: Array) -> Step:
        lanes, before = self._live, self.obs.take(self._live, 0)
        given = _records.several(self.action_space, actions)
        obs, reward, terminated, truncated, info = self._env.step(given)
        terminated = np.asarray(terminated, bool)
        ended = np.logical_or(terminated, truncated)
        self._show(obs, info)
        after, mask = self.obs, self.mask
        if self._mode is AutoresetMode.NEXT_STEP:
            self._live = (~ended).nonzero()[0]
        elif ended.any():
            after, mask = self._finish(ended, info)
        columns = (actions, np.asarray(reward, np.float64), after, mask, terminated, ended)
        return Step(lanes, before, *[column.take(lanes, 0) for column in columns])

    def _finish(self, ended: Array, info: Mapping[str, Any]) -> tuple[Array, Array]:
        """Returns where the step led, and leaves the next episodes' starts in `obs` and `mask`."""
        after, mask = self.obs.copy(), self.mask.copy()
        if self._mode is AutoresetMode.SAME_STEP:
            for lane in ended.nonzero()[0]:
                self._write(after, lane, info["final_obs"][lane])
            np.copyto(mask, self._masks(info.get("final_info", {})), where=ended[:, None])
        else:
            self._show(*self._env.reset(options={"reset_mask": ended.copy()}))
            self.obs[~ended], self.mask[~ended] = after[~ended], mask[~ended]
        return after, mask

    def _show(self, obs: Any, info: Mapping[str, Any]) -> None:
        self._write(self.obs, slice(None), obs)
        self.mask[:] = self._masks(info)

    def _masks(self, info: Mapping[str, Any]) -> Any:
        if "action_mask" not in info:
            return True
        masks = _records.flat_mask(self.action_space, info["action_mask"])
        return masks | ~info["_action_mask"][:, None] if "_action_mask" in info else masks

    def state_dict(self) -> dict[str, Any]:
        return {"seed": self._seed}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        self.start(range(self.count), [state["seed"]])
        return list(range(self.count))

    def close(self) -> None:
        self._env.close()


def as_lanes(env: Any, swap_channels: bool = False) -> Lanes:
    getattr(env, "__dict__", {}).pop(OPEN_EPISODES, None)  # the new lanes will reset it
    if type(env) in (SyncVectorEnv, InProcess):
        return EnvLanes(env.envs, swap_channels)
    if isinstance(env, VectorEnv):
        return VectorLanes(env, swap_channels)
    if isinstance(env, gymnasium.Env):
        return EnvLanes([env], swap_channels)
    raise UsageError(f"Expected a Gymnasium environment or vector environment, not {env!r}.")
