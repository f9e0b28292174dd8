"""Steps a `VecEnv` for the members of a population, in training and in evaluation.

The `Collector` owns the episodes: their returns, their resets and seeds, and what resumes them.
What differs between its uses is given to it in three parts:

| Use        | `Schedule`: who acts where | `Actor`: with which action | `Writer`: where steps go |
|------------|----------------------------|----------------------------|--------------------------|
| off-policy | `QuotaSchedule`            | `Explorer`                 | `ReplayWriter`           |
| on-policy  | `RolloutSchedule`          | `PolicySampler`            | `RolloutWriter`          |
| evaluation | `EpisodeQueue`             | `GreedyActor`              | none                     |

The off-policy parts are here. The others are in `on_policy.py` and `evaluation.py`.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.hyperparameter import ByRow
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.data.normalizer import RewardGuard
from agilerl.data.replay import MASK, Indices, ReplayStorage, Table
from agilerl.engine.engine import Engine
from agilerl.envs.spaces import empty_actions, flatten
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.protocols import State


class Schedule(ABC):
    """Assigns environments to members."""

    owners: Indices
    """[envs] the member that acts in each at the next step."""
    active: Array
    """[envs] whether that step is wanted. Environments that cannot wait take it anyway."""

    @abstractmethod
    def advance(self, step: Step) -> Step:
        """Count a step, and return it as it is to be recorded.

        `owners` is replaced rather than changed in place, since the step's are still in use.
        """


class EpisodeState:
    """A part that may keep something for each environment's open episode."""

    def reset(self, indices: Indices) -> None:
        """These environments have begun new episodes."""

    def state_dict(self) -> State:
        """Its keys join the collector's."""
        return {}

    def load_state_dict(self, state: State) -> None:
        """Takes the collector's whole state."""


class Actor(EpisodeState, ABC):
    @abstractmethod
    def act(self, owners: Indices, obs: Array, mask: Array) -> Array:
        """An action for every environment, active or not."""


class Writer(EpisodeState, ABC):
    @abstractmethod
    def write(self, step: Step) -> None:
        """Called after the schedule has advanced, and before any environment is reset."""

    def cut(self, indices: Indices) -> None:
        """These environments failed in the step just written, so their episodes end before it."""


class Finished(NamedTuple):
    """An episode that has ended."""

    env: int
    member: int
    total: float


class Collector:
    """With `rng`, an episode that ends is followed by another, whose seed is drawn from it.

    Without, the caller begins every episode with `start`, also in the place of a lost one.
    """

    def __init__(
        self,
        envs: VecEnv,
        actor: Actor,
        writer: Writer | None = None,
        rng: np.random.Generator | None = None,
    ) -> None:
        self.envs, self.rng = envs, rng
        self._actor, self._writer = actor, writer
        self._parts = [actor] if writer is None else [actor, writer]
        self.started = False
        """False when all episodes must start anew: at first, or if `envs` was used otherwise."""
        self.finished: list[Finished] = []
        self._returns = np.zeros(envs.num_envs)

    def begin(self) -> None:
        """Before a generation. Open episodes go on, if they can."""
        self.finished = []
        if not self.started or self.envs.needs_reset:
            self.start(np.arange(self.envs.num_envs), self._seeds(self.envs.num_envs))
            self.started = True

    def start(self, indices: Indices, seeds: Sequence[int]) -> None:
        self.envs.reset(indices.tolist(), seeds)
        self._reset(indices)

    def step(self, schedule: Schedule) -> Step:
        envs, owners = self.envs, schedule.owners
        actions = self._actor.act(owners, envs.obs, envs.mask)
        step = schedule.advance(envs.step(actions, schedule.active))
        if self._writer is not None:
            self._writer.write(step)
        self._returns[step.indices] += step.reward
        if len(ended := step.indices[step.ended]):
            indices = ended.tolist()
            envs.faults.add_episodes(len(indices))
            self.finished += [Finished(i, owners.item(i), self._returns.item(i)) for i in indices]
            if self.rng is not None:
                envs.reset_done(indices, self._seeds(len(indices)))
                self._reset(ended)
        if envs.lost and self.rng is not None:
            if self._writer is not None:
                self._writer.cut(np.array(envs.lost))
            self.start(np.array(envs.lost), self._seeds(len(envs.lost)))
        return step

    def returns_by_member(self, members: int) -> list[list[float]]:
        """Of the episodes that have ended since `begin`."""
        returns: list[list[float]] = [[] for _ in range(members)]
        for episode in self.finished:
            returns[episode.member].append(episode.total)
        return returns

    def _reset(self, indices: Indices) -> None:
        self._returns[indices] = 0
        for part in self._parts:
            part.reset(indices)

    def _seeds(self, count: int) -> list[int]:
        assert self.rng is not None
        return self.rng.integers(2**31, size=count).tolist()

    def state_dict(self) -> State:
        if not self.started:
            return {}
        state = {"lanes": self.envs.state_dict(), "returns": self._returns.copy()}
        for part in self._parts:
            state |= part.state_dict()
        return state

    def load_state_dict(self, state: State) -> None:
        # A run that goes on with workers has another number of environments, and so new episodes.
        self.started = bool(state) and len(state["returns"]) == self.envs.num_envs
        if not self.started:
            return
        self._returns = state["returns"].copy()
        for part in self._parts:
            part.load_state_dict(state)
        self._reset(np.array(self.envs.load_state_dict(state["lanes"]), np.int64))


class QuotaSchedule(Schedule):
    """Environments change owners as episodes end, so that each member takes exactly its quota."""

    def __init__(self, envs: int, quotas: Indices) -> None:
        self.owners, self.active = np.zeros(envs, np.int64), np.zeros(envs, bool)
        self.remaining, self.total = quotas.copy(), int(quotas.sum())
        """The steps still to take: by member, and in all."""
        self._assign()

    def advance(self, step: Step) -> Step:
        counted = self.owners[step.indices[self.active[step.indices]]]
        self.remaining -= np.bincount(counted, minlength=len(self.remaining))
        self.total -= len(counted)
        ended = step.indices[step.ended]
        if len(ended) or np.count_nonzero(self._held > self.remaining):
            self.active[ended] = False
            self._assign()
        return step

    def _assign(self) -> None:
        """Give idle environments, and any that an owner cannot fill, to whoever is most behind."""
        # Lists, since these are too short for NumPy to pay.
        owners, active = self.owners.tolist(), self.active.tolist()
        remaining, idle, moved = self.remaining.tolist(), [], False
        held = [0] * len(remaining)
        for env, member in enumerate(owners):
            if active[env] and held[member] < remaining[member]:
                held[member] += 1
            else:
                active[env] = False
                idle.append(env)
        need = [
            left / (n + 0.5) if n < left else 0 for n, left in zip(held, remaining, strict=True)
        ]
        for env in idle:
            if not (most := max(need)):
                break
            member = need.index(most)
            moved |= owners[env] != member
            owners[env], active[env] = member, True
            held[member] += 1
            left = remaining[member]
            need[member] = left / (held[member] + 0.5) if held[member] < left else 0
        self.active, self._held = np.array(active), np.array(held)
        if moved:
            self.owners = np.array(owners)


class HyperparameterTable:
    """The members' hyperparameters as a generation begins, for rows that belong to any of them."""

    def __init__(self, members: Sequence[RLAlgorithm]) -> None:
        values = [member.hyperparameters() for member in members]
        self.by_member = {name: np.array([row[name] for row in values]) for name in values[0]}
        self._owners: Indices | None = None

    def rows(self, owners: Indices) -> ByRow:
        if owners is not self._owners:
            self._owners = owners
            self._rows = ByRow(**{name: x[owners] for name, x in self.by_member.items()})
        return self._rows

    def exploring(self, owners: Indices, steps: Indices, envs: int) -> ByRow:
        """With `steps`, which are given by member, and `age`."""
        hp = self.rows(owners)
        hp.steps = steps[owners]
        hp.age = hp.steps / envs
        return hp


class Explorer(Actor):
    """Off-policy training actions: each member's `explore`, under its own hyperparameters."""

    def __init__(self, envs: int, rng: np.random.Generator) -> None:
        self.total_envs = envs
        """With those of any other workers. Exploration ages by one for so many transitions."""
        self._rng = rng
        self._memory: dict[str, Array] = {}

    def begin(
        self, members: Sequence[OffPolicyAlgorithm], engine: Engine, schedule: QuotaSchedule
    ) -> None:
        self._members, self._engine, self._schedule = members, engine, schedule
        self._final_steps = np.array([member.steps[-1] for member in members]) + schedule.remaining
        self._table = HyperparameterTable(members)
        if size := members[0].state_size:
            self._memory.setdefault("state", np.zeros((len(schedule.active), size), np.float32))

    def act(self, owners: Indices, obs: Array, mask: Array) -> Array:
        steps = self._final_steps - self._schedule.remaining
        hp = self._table.exploring(owners, steps, self.total_envs)
        agent = self._members[0]
        noise = agent.acting_noise(self._members, self._rng)
        if (state := self._memory.get("state")) is None:
            output = self._engine.forward(owners, obs, **noise)
        else:
            forward = functools.partial(self._engine.forward, owners, obs, **noise)
            output, following = agent.remembering(forward, state)
            np.copyto(state, following, where=self._schedule.active[:, None])
        return agent.explore(output, mask, hp, self._memory, self._rng)

    def reset(self, indices: Indices) -> None:
        for values in self._memory.values():
            values[indices] = 0

    def state_dict(self) -> State:
        return {"memory": {name: values.copy() for name, values in self._memory.items()}}

    def load_state_dict(self, state: State) -> None:
        self._memory = {name: values.copy() for name, values in state["memory"].items()}


class ReplayWriter(Writer):
    """Holds steps until `flush` stores them together, each linked to its predecessor."""

    def __init__(self, memory: ReplayStorage, envs: int, guard: RewardGuard) -> None:
        self._memory, self._guard = memory, guard
        self.pending = 0
        """Transitions that await `flush`."""
        self._steps: list[tuple[Array, ...]] = []
        self._tails = np.full(envs, -1)
        """The number of each environment's last transition, or -1 at an episode's start."""

    def write(self, step: Step) -> None:
        first, count = self._memory.counter + self.pending, len(step.indices)
        self._steps.append((self._tails[step.indices], *step))
        self._tails[step.indices] = np.where(step.ended, -1, np.arange(first, first + count))
        self.pending += count

    def flush(self) -> None:
        if not self.pending:
            return
        previous, *columns = map(np.concatenate, zip(*self._steps, strict=True))
        step, first = Step(*columns), self._memory.counter
        rows = _table(step._replace(reward=self._guard(step.reward)))
        numbers = self._memory.append(rows, previous)
        recent = self._tails >= first
        self._tails[recent] = numbers[self._tails[recent] - first]
        self.pending, self._steps = 0, []

    def reset(self, indices: Indices) -> None:
        self._tails[indices] = -1

    def unlink(self) -> None:
        """The stored rows get other numbers, so the next steps cannot be linked to them."""
        self._tails[:] = -1

    def state_dict(self) -> State:
        return {"tails": self._tails.copy()}

    def load_state_dict(self, state: State) -> None:
        self._tails = state["tails"].copy()


def example_row(envs: VecEnv) -> Table:
    """A transition of the shapes and types that these environments give."""
    obs, action, flag = envs.obs[:1], empty_actions(envs.action_space, 1), np.zeros(1, bool)
    step = Step(np.zeros(1), obs, action, np.zeros(1), obs, np.ones(1, bool), flag, flag)
    return _table(step)


def _table(step: Step) -> Table:
    """Masks take no room in the replay until one forbids an action."""
    rows = flatten(step.obs, "obs") | flatten(step.next_obs, "next_obs")
    rows |= {"action": step.action, "reward": step.reward, "done": step.terminated}
    rows |= {} if step.next_mask.all() else {MASK: step.next_mask}
    # A field of a record array has strides that torch refuses, even if it has only one row.
    return {
        name: torch.from_numpy(value if value.flags.owndata else value.copy())
        for name, value in rows.items()
    }
