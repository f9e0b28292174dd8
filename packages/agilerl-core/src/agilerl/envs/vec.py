"""`VecEnv`: several copies of an environment, stepped together, that give only real transitions."""

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from agilerl.envs.checks import RangeCheck
from agilerl.envs.faults import PATIENCE, Faults
from agilerl.envs.masks import mask_width
from agilerl.envs.players import PATH, Players, is_reserved
from agilerl.envs.resume import ResumeLog
from agilerl.envs.spaces import Array as Array
from agilerl.envs.spaces import (
    Space,
    channels_first,
    empty_actions,
    empty_observations,
    flatten,
    from_state,
    same_rows,
    signature,
    to_state,
)
from agilerl.envs.wrappers import EnvProperties
from agilerl.errors import RunError, UsageError
from agilerl.protocols import State
from agilerl.reopening import is_reopening

_log = logging.getLogger("agilerl")

Outcome = tuple[Array, Array, Array]
"""Float64 rewards, which episodes terminated, and which ended in any way: each [len(indices)]."""


class Step(NamedTuple):
    """One transition of each environment in `indices`. Every array has a row for each of those."""

    indices: Array
    obs: Array
    action: Array
    reward: Array
    next_obs: Array
    """The episode's last observation where it ended, never the next episode's first."""
    next_mask: Array
    terminated: Array
    ended: Array
    """Terminated or truncated."""

    def by_player(self) -> Outcome:
        """`reward`, `terminated` and `ended`, with an axis for the players if there are any."""
        if PATH not in (self.next_obs.dtype.names or ()):
            return self.reward, self.terminated, self.ended
        players = Players.of(self.next_obs[PATH])
        stopped = self.ended[:, None] | (players.terminated + players.truncated > 0)
        return players.reward, players.terminated > 0, stopped


def next_seed(seed: int) -> int:
    """For an episode that takes the place of a lost one, whose seed might fail again."""
    return int(np.random.default_rng(seed).integers(2**31))


class VecEnv(ABC):
    """A caller resets it, and then repeats: act on `obs` and `mask`, `step`, and `reset_done`.

    A subclass writes `reset_simulator`, `step_simulator` and `close`. This class checks the
    observations, replaces NaN in them, builds each `Step`, and keeps the log for an exact resume.
    If its constructor takes the number of environments first, the class itself can be a run's task.
    Observations and actions of Dict and Tuple spaces are record arrays, with a field for each leaf.
    """

    independent = True
    """Whether one environment can be reset without the others. If not, the simulator restarts
    ended episodes itself, and `reset` restarts all of them."""
    seeds_per_env = True
    """Whether `reset` gives each environment its own seed. If not, all derive from the first."""
    resumable = True
    """Whether actions are logged. If not, a resumed run starts new episodes."""

    def __init__(
        self, num_envs: int, properties: EnvProperties, swap_channels: bool = False
    ) -> None:
        observed = properties.observation_space
        self.num_envs, self.action_space = num_envs, properties.action_space
        self.observation_space = channels_first(observed) if swap_channels else observed
        self.time_limit, self.has_time_limit = properties.time_limit, properties.has_time_limit
        self.bypassed = properties.bypassed
        self.obs = empty_observations(self.observation_space, num_envs)
        """What each environment acts on next. It is updated in place, as is `mask`."""
        self.mask = np.ones((num_envs, mask_width(self.action_space)), bool)
        """True for legal actions."""
        self.masked = False
        """Whether a mask has forbidden an action since the caller last cleared this."""
        self.nonfinite_steps = 0
        """Steps within episodes whose observation held NaN or infinity."""
        self.faults = Faults(0)
        """A run gives its own, which tolerates some."""
        self.lost: list[int] = []
        """Those whose episodes a fault has ended, in place of their last step. Reset them."""
        self.failures: list[tuple[list[int], str]] = []
        """Where a subclass adds the indices and the cause of each fault that it has caught."""
        self._broken, self._has_worked = set[int](), False
        self._action_dtype = empty_actions(self.action_space, 0).dtype
        self._resume_log = ResumeLog(self.action_space, num_envs, per_episode=self.independent)
        self._range = None if is_reopening() else RangeCheck(self.observation_space) or None
        self._float_leaves = [
            name
            for name, leaf in flatten(self.obs).items()
            if leaf.dtype.kind == "f" and not is_reserved(name)
        ]
        self._notes: dict[str, int | None] = {}

    # What a subclass supplies

    @abstractmethod
    def reset_simulator(self, indices: list[int], seeds: list[int]) -> None:
        """Write the new episodes' first observations and masks into `obs` and `mask`."""

    @abstractmethod
    def step_simulator(self, indices: Array, actions: Array) -> Outcome:
        """Write where the step led into `obs` and `mask`, also where an episode ended.

        `actions` has a row for every environment, and must not be changed.
        """

    @abstractmethod
    def close(self) -> None:
        """Release the simulator."""

    def stepping(self, active: Array) -> Array:
        """The indices that the next step gives a transition. Override it if none can sit out."""
        return active.nonzero()[0]

    def autoreset(self, step: Step) -> None:  # noqa: B027
        """Unless `independent`: write the observations and masks that follow ended episodes."""

    def info(self, index: int) -> Mapping[str, object]:
        """What came with this environment's last step."""
        raise UsageError(f"A {type(self).__name__} gives no infos.")

    def goal_rewards(self, achieved: Array, desired: Array) -> Array | None:
        """The simulator's `compute_reward` for each row, if it has one that works."""
        return None

    # What a caller uses

    def reset(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        """Start new episodes, each from its seed."""
        indices, seeds = list(map(int, indices)), list(map(int, seeds))
        if not indices:
            return
        if not self.independent:
            given, indices = dict(zip(indices, seeds, strict=False)), list(range(self.num_envs))
            seeds = [given.get(index, seeds[0] + index) for index in indices]
        self._reset(dict(zip(indices, seeds, strict=True)))
        if self.failures:
            self._reset_again(dict(zip(indices, seeds, strict=True)))
        self._has_worked = True

    def _reset(self, seeds: Mapping[int, int]) -> None:
        self._resume_log.reset(list(seeds), list(seeds.values()))
        self._broken.difference_update(seeds)
        self.reset_simulator(list(seeds), list(seeds.values()))

    def _reset_again(self, seeds: Mapping[int, int]) -> None:
        """With growing pauses, since it may be restarting. All of that is one fault."""
        self._count_failures()
        waited = pause = 0.0
        while seeds := {i: next_seed(seed) for i, seed in seeds.items() if i in self._broken}:
            time.sleep(pause)
            waited, pause = waited + pause, min(2 * pause + 0.01, 5)
            self._reset(seeds)
            failures, self.failures = self.failures, []
            for indices, cause in failures:
                self._broken.update(indices)
                if waited >= (PATIENCE if self._has_worked else 1):
                    raise RunError(f"{cause} It has failed each time that it was tried again.")

    def _count_failures(self) -> None:
        failures, self.failures = self.failures, []
        for indices, cause in failures:
            self._broken.update(indices)
            self.faults.add(cause, len(indices), self.num_envs)

    def reset_done(self, indices: Sequence[int], seeds: Sequence[int]) -> None:
        """Start new episodes where the last step ended one, unless the simulator has done so."""
        if self.independent:
            self.reset(indices, seeds)

    def step(self, actions: Array, active: Array) -> Step:
        """`actions` and the bools `active` have a row for every environment.

        A vector-only simulator may step other environments than the active ones, so go by the
        result's `indices`.
        """
        indices = wanted = self.stepping(active)
        if self._broken:  # their worker died while it served others
            indices = indices[~np.isin(indices, list(self._broken))]
        obs = self.obs.take(indices, 0)
        if self._range is not None:
            self._range.check(obs)
        # On arrays this small, searching the bytes is several times quicker than `all`.
        if not self.masked and 0 in self.mask.tobytes():
            self.masked = not self.mask[indices].all()
        if actions.dtype is not self._action_dtype:
            actions = actions.astype(self._action_dtype, copy=False)
        if self.resumable:
            self._resume_log.append(actions, active)

        reward, terminated, ended = self.step_simulator(indices, actions)

        next_obs, next_mask = self.obs.take(indices, 0), self.mask.take(indices, 0)
        action = actions.take(indices, 0)
        step = Step(indices, obs, action, reward, next_obs, next_mask, terminated, ended)
        if self.failures or self._broken or self.lost:
            step = self._without_lost(step, wanted)
        for name in self._float_leaves:
            if 0 in np.isfinite(step.next_obs[name] if name else step.next_obs).tobytes():
                self._keep_last_finite(step)
                break
        if not self.independent and not self.lost:
            self.autoreset(step)
            if self.failures:
                step = self._without_lost(step, wanted)
        return step

    def _without_lost(self, step: Step, wanted: Array) -> Step:
        self._count_failures()
        self.lost = sorted(
            self._broken & set(wanted.tolist()) if self.independent else self._broken
        )
        kept = ~np.isin(step.indices, self.lost)
        return Step(*(column[kept] for column in step))

    def _keep_last_finite(self, step: Step) -> None:
        """A reading of NaN or infinity keeps its last value, so that the step's reward counts."""
        before, after, current = map(flatten, (step.obs, step.next_obs, self.obs))
        affected = np.zeros(len(step.indices), bool)
        for name in self._float_leaves:
            bad = ~np.isfinite(after[name])
            after[name][bad] = np.nan_to_num(before[name][bad], posinf=0, neginf=0)
            rows = bad.reshape(len(bad), -1).any(1) & ~step.ended
            current[name][step.indices[rows]] = after[name][rows]
            affected |= rows
        if affected.any() and not self.nonfinite_steps:
            _log.warning("Where an observation holds NaN or infinity, its last value is kept.")
        self.nonfinite_steps += int(affected.sum())

    def empty_actions(self, rows: int) -> Array:
        """Zeros, in the form that `step` takes."""
        return empty_actions(self.action_space, rows)

    def fits(self, observation_space: Space, action_space: Space) -> bool:
        """Whether an agent that was built for those spaces can act here."""
        # Dict spaces compare equal in any order, but the order decides which output means what.
        same_order = empty_actions(action_space, 0).dtype == self._action_dtype
        same_inputs = signature(observation_space) == signature(self.observation_space)
        return same_inputs and same_order and action_space == self.action_space

    def check_fits(self, observation_space: Space, action_space: Space) -> None:
        if not self.fits(observation_space, action_space):
            raise UsageError(
                f"The agent was built for observations {observation_space} and actions "
                f"{action_space}, but the environment has {self.observation_space} and "
                f"{self.action_space}."
            )

    @property
    def horizon(self) -> int | None:
        """Where evaluation cuts episodes that have no time limit, once it has found that out."""
        return self._notes.get("horizon")

    @horizon.setter
    def horizon(self, steps: int | None) -> None:
        self._notes["horizon"] = steps

    def keep_horizon_on(self, env: object) -> None:
        """So that it is found only once for an environment that the user passes in repeatedly."""
        self._notes = vars(env).setdefault("_agilerl_notes", {})

    # Exact resume

    @property
    def needs_reset(self) -> bool:
        """Whether a resume would have to replay so much that it is time to `reset` everything."""
        return self._resume_log.is_long(self.time_limit)

    def state_dict(self) -> State:
        """The seeds and actions from which the open episodes can be played again."""
        if not self.resumable:
            return {"restart": list(self._resume_log.seeds)}
        return self._resume_log.state_dict() | {"obs": to_state(self.obs)}

    def load_state_dict(self, state: State) -> list[int]:
        """Replay the open episodes. Returns the indices that had to start new ones instead."""
        if not self.resumable or "restart" in state:
            self.reset(range(self.num_envs), state.get("restart") or state["seeds"])
            return list(range(self.num_envs))
        replay, lost = self._resume_log.read(state), np.zeros(self.num_envs, bool)
        self.reset(replay.indices, replay.seeds)
        for actions, active in zip(replay.actions, replay.active, strict=True):
            step = self.step(actions, active & ~lost)
            if self.independent:  # only open episodes were logged, so none may end
                lost[step.indices] = step.ended
            lost[self.lost] = True
        lost |= ~same_rows(self.obs, from_state(state["obs"], self.obs))
        if not lost.any():
            return []
        indices = lost.nonzero()[0].tolist() if self.independent else list(range(self.num_envs))
        _log.warning(
            "The environment does not repeat itself from a seed, so %d open episodes start "
            "again. The run goes on, but not exactly as it would have.",
            len(indices),
        )
        self.reset(indices, [self._resume_log.seeds[index] for index in indices])
        return indices
