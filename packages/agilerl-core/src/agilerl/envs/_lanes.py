"""Several environments side by side, giving only real transitions in any autoreset mode."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv
from numpy.typing import NDArray

from agilerl._errors import UsageError
from agilerl.envs._spaces import Encoding, channels_first
from agilerl.envs._vector import InProcess

_log = logging.getLogger("agilerl")
Array = NDArray[Any]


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


class Lanes(ABC):
    """`obs` and `mask` are what each lane acts on next. A mask is true for legal actions."""

    independent: bool
    """Whether a lane can be seeded, or sit out a step, without the others."""

    def __init__(
        self,
        count: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        swap_channels: bool,
        has_time_limit: bool,
    ) -> None:
        self.count, self.action_space = count, action_space
        self.has_time_limit = has_time_limit
        swapped = channels_first(observation_space) if swap_channels else observation_space
        self._swap, self.observation_space = swapped is not observation_space, swapped
        encoding = Encoding(self.observation_space)
        self.obs = np.zeros((count, *encoding.shape), encoding.dtype)
        choices = int(action_space.n) if isinstance(action_space, spaces.Discrete) else 0
        self.mask = np.ones((count, choices), bool)

    @abstractmethod
    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        """Begin seeded episodes. Unless the lanes are independent, all of them restart."""

    @abstractmethod
    def renew(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        """Go on after these lanes' episodes ended. The seeds are used where that is possible."""

    @abstractmethod
    def step(self, actions: Array, active: Array) -> Step: ...

    @abstractmethod
    def close(self) -> None: ...

    def check_fits(self, observation_space: spaces.Space[Any], actions: spaces.Space[Any]) -> None:
        ours, theirs = Encoding(self.observation_space), Encoding(observation_space)
        if (ours.shape, ours.width, self.action_space) != (theirs.shape, theirs.width, actions):
            raise UsageError(
                f"The agent was built for observations {observation_space} and actions {actions}, "
                f"but the environment has {self.observation_space} and {self.action_space}."
            )

    def _arrange(self, obs: Any) -> Any:
        return np.moveaxis(obs, -1, -3) if self._swap else obs


class EnvLanes(Lanes):
    """Steps single environments directly. That is faster than a vector env, and can be resumed."""

    independent = True

    def __init__(
        self, envs: Sequence[gymnasium.Env[Any, Any]], swap_channels: bool = False
    ) -> None:
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise UsageError(
                "The task's function returns one environment again and again. It must make a new "
                "one at each call."
            )
        first = envs[0]
        limited = bool(first.spec and first.spec.max_episode_steps)
        super().__init__(
            len(envs), first.observation_space, first.action_space, swap_channels, limited
        )
        self._envs = envs
        self._seeds = [0] * self.count
        self._actions: list[list[Any]] = [[] for _ in envs]

    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        for lane, seed in zip(lanes, seeds, strict=True):
            self._seeds[lane], self._actions[lane] = int(seed), []
            obs, info = self._envs[lane].reset(seed=int(seed))
            self.obs[lane], self.mask[lane] = self._arrange(obs), info.get("action_mask", True)

    renew = start

    def step(self, actions: Array, active: Array) -> Step:
        lanes = active.nonzero()[0]
        before, actions = self.obs[lanes], actions[lanes]
        results = []
        chosen = actions.tolist() if actions.ndim == 1 else actions
        for lane, action in zip(lanes.tolist(), chosen, strict=True):
            obs, reward, terminated, truncated, info = self._envs[lane].step(action)
            self._actions[lane].append(action)
            self.obs[lane], self.mask[lane] = self._arrange(obs), info.get("action_mask", True)
            results.append((reward, terminated, terminated or truncated))
        rewards, terminals, ends = zip(*results, strict=True)
        return Step(
            lanes,
            before,
            actions,
            np.array(rewards, np.float64).reshape(-1),
            self.obs[lanes],
            self.mask[lanes],
            np.array(terminals, bool),
            np.array(ends, bool),
        )

    def state_dict(self) -> dict[str, Any]:
        actions = [np.array(taken) for taken in self._actions]
        return {"seeds": list(self._seeds), "actions": actions, "obs": self.obs.copy()}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        """Replay each open episode. Returns the lanes that had to start theirs again instead."""
        everyone = range(self.count)
        self.start(everyone, state["seeds"])
        lost = []
        for lane, actions in enumerate(state["actions"]):
            only = np.arange(self.count) == lane
            ended = any(
                self.step(np.broadcast_to(action, (self.count, *action.shape)), only).ended[0]
                for action in actions
            )
            if ended or not np.array_equal(self.obs[lane], state["obs"][lane], equal_nan=True):
                lost.append(lane)
        if lost:
            _log.warning(
                "The environment does not repeat itself from a seed, so %d open episodes start "
                "again. The run goes on, but not exactly as it would have.",
                len(lost),
            )
            self.start(lost, [state["seeds"][lane] for lane in lost])
        return lost

    def close(self) -> None:
        for env in self._envs:
            env.close()


class VectorLanes(Lanes):
    """Any Gymnasium vector environment, with its wrappers."""

    independent = False

    def __init__(self, env: VectorEnv, swap_channels: bool = False) -> None:
        limited = bool(env.spec and env.spec.max_episode_steps)
        super().__init__(
            env.num_envs, env.single_observation_space, env.single_action_space, swap_channels,
            limited,
        )  # fmt: skip
        self._env = env
        # Sync and async envs of one task share their metadata, so the attribute is the safer.
        stated = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", stated))
        self._resetting = np.zeros(self.count, bool)

    def start(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        # One seed is all that every vector env takes. Lanes derive theirs from it.
        obs, info = self._env.reset(seed=int(seeds[0]))
        self.obs[:], self.mask[:] = self._arrange(obs), self._masks(info)
        self._resetting[:] = False

    def renew(self, lanes: Sequence[int], seeds: Sequence[int]) -> None:
        """Nothing is left to do: `step` has seen to it."""

    def step(self, actions: Array, active: Array) -> Step:
        lanes = (~self._resetting).nonzero()[0]
        before = self.obs[lanes]
        obs, reward, terminated, truncated, info = self._env.step(actions)
        terminated = np.asarray(terminated, bool)
        ended = terminated | np.asarray(truncated, bool)
        self.obs[:], self.mask[:] = self._arrange(obs), self._masks(info)
        after, after_mask = self.obs.copy(), self.mask.copy()
        if self._mode is AutoresetMode.NEXT_STEP:
            self._resetting = ended
        elif ended.any() and self._mode is AutoresetMode.SAME_STEP:
            after[ended] = [self._arrange(final) for final in info["final_obs"][ended]]
            after_mask[ended] = self._masks(info.get("final_info", {}))[ended]
        elif ended.any():
            obs, info = self._env.reset(options={"reset_mask": ended.copy()})
            self.obs[ended], self.mask[ended] = self._arrange(obs)[ended], self._masks(info)[ended]
        columns = (actions, np.asarray(reward, np.float64), after, after_mask, terminated, ended)
        return Step(lanes, before, *(column[lanes] for column in columns))

    def _masks(self, info: Mapping[str, Any]) -> Array:
        masks = np.ones_like(self.mask)
        if "action_mask" in info:
            given = info.get("_action_mask", np.ones(self.count, bool))
            masks[given] = np.array(list(info["action_mask"][given]), bool)
        return masks

    def close(self) -> None:
        self._env.close()


def as_lanes(env: Any, swap_channels: bool = False) -> Lanes:
    if type(env) in (SyncVectorEnv, InProcess):
        return EnvLanes(env.envs, swap_channels)
    if isinstance(env, VectorEnv):
        return VectorLanes(env, swap_channels)
    if isinstance(env, gymnasium.Env):
        return EnvLanes([env], swap_channels)
    raise UsageError(f"Expected a Gymnasium environment or vector environment, not {env!r}.")
