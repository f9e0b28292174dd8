"""Several environments side by side, giving only real transitions in any autoreset mode."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agilerl.envs import records
from agilerl.envs.checks import Limits
from agilerl.envs.encoding import Encoding
from agilerl.envs.players import PATH, RESERVED, Players
from agilerl.envs.records import Array as Array
from agilerl.envs.records import Space
from agilerl.envs.spaces import channels_first, flatten
from agilerl.envs.stepper import Env, EnvStepper, Traits, close_all, time_limit
from agilerl.errors import UsageError
from agilerl.reopening import is_reopening

_log = logging.getLogger("agilerl")


class Step(NamedTuple):
    """What the lanes listed in `lanes` did. Every array has a row for each of those."""

    indices: Array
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


class VecEnv(ABC):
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
        traits: Traits,
    ) -> None:
        self.count, self.action_space, self.traits = count, action_space, traits
        self.observation_space = (
            channels_first(observation_space) if swap_channels else observation_space
        )
        self.obs = records.empty(self.observation_space, count)
        self.mask = np.ones((count, records.mask_width(action_space)), bool)
        self._no_actions = records.empty_actions(action_space, 0)
        self.known: dict[str, int] = {}
        """What evaluations have found out about the task."""
        self.restricted = False
        """Whether a mask has forbidden an action since this was last cleared."""
        self.unreadable = 0
        """Steps within episodes whose observation held NaN or infinity."""
        self._limits = None if is_reopening() else Limits(self.observation_space) or None
        self._floats = [
            name
            for name, leaf in flatten(self.obs).items()
            if leaf.dtype.kind == "f" and not name.startswith(f'["{RESERVED}')
        ]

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

    num_envs = property(lambda self: self.count)
    needs_reset = property(lambda self: self.stale)
    seeds_per_env = property(lambda self: self.seeds_each)
    nonfinite_steps = property(lambda self: self.unreadable)
    has_time_limit = property(lambda self: self.traits.has_time_limit)
    bypassed = property(lambda self: self.traits.left_out)
    masked = property(lambda s: s.restricted, lambda s, value: setattr(s, "restricted", value))
    time_limit: int | None = None

    @property
    def horizon(self) -> int | None:
        return self.known.get("horizon")

    @horizon.setter
    def horizon(self, steps: int | None) -> None:
        if steps is not None:
            self.known["horizon"] = steps

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        self.start(indices, seeds)

    def reset_done(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        self.renew(indices, seeds)

    def check_fits(self, observation_space: Space, actions: Space) -> None:
        ours, theirs = Encoding(self.observation_space), Encoding(observation_space)
        # Dict spaces compare equal in any order, but the order decides which output means what.
        same_order = records.empty_actions(actions, 0).dtype == self._no_actions.dtype
        if ours.signature != theirs.signature or self.action_space != actions or not same_order:
            raise UsageError(
                f"The agent was built for observations {observation_space} and actions {actions}, "
                f"but the environment has {self.observation_space} and {self.action_space}."
            )

    def _before_step(self, lanes: Array, obs: Array) -> None:
        if self._limits is not None:
            self._limits.check(obs)
        if not self.restricted and np.count_nonzero(self.mask) < self.mask.size:
            self.restricted = not self.mask[lanes].all()

    def _mended(self, step: Step) -> Step:
        """A reading of NaN or infinity keeps its last value, so that the step's reward counts."""
        within = None
        for name in self._floats:
            values = step.next_obs[name] if name else step.next_obs
            if np.count_nonzero(np.isfinite(values)) == values.size:
                continue
            before, after, shown = (flatten(x)[name] for x in (step.obs, step.next_obs, self.obs))
            bad = ~np.isfinite(after)
            after[bad] = np.nan_to_num(before[bad], posinf=0, neginf=0)
            rows = bad.reshape(len(bad), -1).any(1) & ~step.ended
            shown[step.indices[rows]] = after[rows]
            within = rows if within is None else within | rows
        if within is not None and within.any():
            if not self.unreadable:
                _log.warning("Where an observation holds NaN or infinity, its last value is kept.")
            self.unreadable += int(within.sum())
        return step

    def _start_again(self, lost: list[int], seeds: Sequence[int]) -> list[int]:
        if lost:
            _log.warning(
                "The environment does not repeat itself from a seed, so %d open episodes start "
                "again. The run goes on, but not exactly as it would have.",
                len(lost),
            )
            self.start(lost, seeds)
        return lost


class IndependentVecEnv(VecEnv):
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
        self._before_step(lanes, before)
        actions = actions.take(lanes, 0).astype(self._taken.dtype, copy=False)
        try:
            self._taken[lanes, ages] = actions
        except IndexError:
            self._taken = np.concatenate([self._taken, self._taken], 1)
            self._taken[lanes, ages] = actions
        self._ages[lanes] = ages + 1
        reward, terminated, ended = self._advance(lanes, actions)
        after, mask = self.obs.take(lanes, 0), self.mask.take(lanes, 0)
        return self._mended(Step(lanes, before, actions, reward, after, mask, terminated, ended))

    def state_dict(self) -> dict[str, Any]:
        taken = [records.to_state(self._taken[lane, :age]) for lane, age in enumerate(self._ages)]
        return {"seeds": list(self._seeds), "actions": taken, "obs": records.to_state(self.obs)}

    def load_state_dict(self, state: Mapping[str, Any]) -> list[int]:
        self.start(range(self.count), state["seeds"])
        taken = [records.from_state(actions, self._no_actions) for actions in state["actions"]]
        ages, lost = np.array([len(actions) for actions in taken]), np.zeros(self.count, bool)
        actions = records.empty_actions(self.action_space, self.count)
        for age in range(ages.max()):
            active = (age < ages) & ~lost
            if not active.any():
                break
            for lane in active.nonzero()[0]:
                actions[lane] = taken[lane][age]
            lost[active] = self.step(actions, active).ended
        lost |= ~records.same_rows(self.obs, records.from_state(state["obs"], self.obs))
        lanes = lost.nonzero()[0].tolist()
        return self._start_again(lanes, [state["seeds"][lane] for lane in lanes])


class SyncVecEnv(IndependentVecEnv):
    """Steps single environments directly. That is faster than a vector env, and can be resumed."""

    def __init__(self, envs: Sequence[Env], swap_channels: bool = False) -> None:
        spaces = envs[0].observation_space, envs[0].action_space
        super().__init__(len(envs), *spaces, swap_channels, Traits.of(envs[0]))
        self.time_limit = time_limit(envs[0])
        self.envs, self._group = envs, EnvStepper(envs, self.obs, self.mask, swap_channels)

    def _reset(self, lanes: list[int], seeds: list[int]) -> None:
        self._group.reset(lanes, seeds)

    def _advance(self, lanes: Array, actions: Array) -> tuple[Array, Array, Array]:
        return self._group.step(lanes, actions)

    def close(self) -> None:
        envs, self.envs = self.envs, []
        close_all(envs)
