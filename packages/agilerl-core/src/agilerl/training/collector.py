"""Plays the training environments on behalf of the members, and stores what happens."""

from collections.abc import Sequence

import numpy as np
import torch

from agilerl.algorithms.hyperparameter import ByRow
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.compat.buffers import ReplayBuffer
from agilerl.data.reward_guard import RewardGuard
from agilerl.engine.inference import Forward
from agilerl.envs.records import empty_actions
from agilerl.envs.spaces import flatten
from agilerl.envs.vec import Array, Step, VecEnv
from agilerl.protocols import State


def _table(step: Step) -> dict[str, Array]:
    observed = flatten(step.obs, "obs") | flatten(step.next_obs, "next_obs")
    return observed | {"action": step.action, "reward": step.reward, "done": step.terminated}


def example_row(lanes: VecEnv) -> dict[str, Array]:
    """A transition of the shapes and types that these lanes give."""
    obs, action, flag = lanes.obs[:1], empty_actions(lanes.action_space, 1), np.zeros(1, bool)
    step = Step(np.zeros(1), obs, action, np.zeros(1), obs, lanes.mask[:1], flag, flag)
    return {name: value.copy() for name, value in _table(step).items()}


class Recorder:
    """Gathers steps, and gives them to the buffer together, each linked to its predecessor."""

    def __init__(self, memory: ReplayBuffer, lanes: int, guard: RewardGuard) -> None:
        self.memory, self.guard = memory, guard
        self.tails = np.full(lanes, -1)
        """The buffer's number for each lane's last transition, or -1 at an episode's start."""
        self.pending = 0
        self._steps: list[tuple[Array, ...]] = []

    def add(self, step: Step) -> None:
        numbers = self.memory.counter + self.pending + np.arange(len(step.indices))
        self._steps.append((self.tails[step.indices], *step))
        self.tails[step.indices] = np.where(step.ended, -1, numbers)
        self.pending += len(numbers)

    def flush(self) -> None:
        if not self.pending:
            return
        previous, *columns = map(np.concatenate, zip(*self._steps, strict=True))
        step, first = Step(*columns), self.memory.counter
        rows = _table(step) | {"reward": self.guard(step.reward)}
        if not step.next_mask.all():
            rows["next_action_mask"] = step.next_mask
        tensors = {name: torch.from_numpy(np.ascontiguousarray(v)) for name, v in rows.items()}
        tensors = {name: value.to(self.memory.device) for name, value in tensors.items()}
        numbers = self.memory._append(tensors, previous)
        recent = self.tails >= first
        self.tails[recent] = numbers[self.tails[recent] - first]
        self.pending, self._steps = 0, []


class Collector:
    """VecEnv change hands as episodes end, so that every member gets exactly its quota of steps."""

    def __init__(
        self, lanes: VecEnv, memory: ReplayBuffer, rng: np.random.Generator, guard: RewardGuard
    ) -> None:
        self.lanes, self.rng = lanes, rng
        self.recorder = Recorder(memory, lanes.count, guard)
        self.started = False
        """False when the lanes need new episodes: at first, or after serving an evaluation."""
        self.lanes_in_all = lanes.count
        """With those of any other workers. Exploration ages by steps of that many."""
        self._owners = np.zeros(lanes.count, np.int64)
        self._returns = np.zeros(lanes.count)
        self._memory: dict[str, Array] = {}

    def begin(self, members: Sequence[OffPolicyAlgorithm], quotas: Array) -> None:
        count = self.lanes.count
        if not self.started or self.lanes.stale:
            self.lanes.start(range(count), self._seeds(count))
            self._forget(np.arange(count))
            self.started = True
        self._members, self.remaining = members, quotas.copy()
        self._goals = np.array([member.steps[-1] for member in members]) + quotas
        values = [member.hyperparameters() for member in members]
        self._values = {name: np.array([own[name] for own in values]) for name in values[0]}
        self.finished: list[list[float]] = [[] for _ in members]
        """The returns of the episodes that each member has finished in this generation."""
        self._active = np.zeros(count, bool)
        self._assign(np.arange(count))

    def step(self, forward: Forward) -> int:
        """Move every lane on, and return how many transitions count toward the quotas."""
        lanes, owners = self.lanes, self._owners
        self._hp.age = (self._goals - self.remaining)[owners] / self.lanes_in_all
        agent = self._members[0]
        output = forward(owners, lanes.obs, **agent.acting_noise(self._members, self.rng))
        actions = agent.explore(output, lanes.mask, self._hp, self._memory, self.rng)
        step = lanes.step(actions, self._active)
        self.recorder.add(step)
        self._returns[step.indices] += step.reward
        counted = owners[step.indices[self._active[step.indices]]]
        self.remaining -= np.bincount(counted, minlength=len(self.remaining))

        ended = step.indices[step.ended]
        if len(ended):
            for lane in ended:
                self.finished[owners[lane]].append(float(self._returns[lane]))
            self._forget(ended)
            lanes.renew(ended.tolist(), self._seeds(len(ended)))
        if len(ended) or (self._held > self.remaining).any():
            self._assign(ended)
        return len(counted)

    def _assign(self, free: Array) -> None:
        """Give free lanes, and any that their owner cannot fill, to whoever is furthest behind."""
        self._active[free] = False
        held = np.bincount(self._owners[self._active], minlength=len(self.remaining))
        for member in (held > self.remaining).nonzero()[0]:
            own = (self._active & (self._owners == member)).nonzero()[0]
            self._active[own[self.remaining[member] :]] = False
            held[member] = self.remaining[member]
        for lane in (~self._active).nonzero()[0]:
            need = np.where(held < self.remaining, self.remaining / (held + 0.5), 0)
            if not need.any():
                break
            self._owners[lane], self._active[lane] = need.argmax(), True
            held[self._owners[lane]] += 1
        self._held = held
        self._hp = ByRow(**{k: v[self._owners] for k, v in self._values.items()})

    def _forget(self, lanes: Array) -> None:
        self._returns[lanes], self.recorder.tails[lanes] = 0, -1
        for values in self._memory.values():
            values[lanes] = 0

    def _seeds(self, count: int) -> list[int]:
        return self.rng.integers(2**31, size=count).tolist()

    def state_dict(self) -> State:
        if not self.started:
            return {}
        return {
            "lanes": self.lanes.state_dict(),
            "tails": self.recorder.tails.copy(),
            "returns": self._returns.copy(),
            "memory": {name: values.copy() for name, values in self._memory.items()},
        }

    def load_state_dict(self, state: State) -> None:
        # A run that goes on with workers has other lanes, and so new episodes.
        self.started = bool(state) and len(state["returns"]) == self.lanes.count
        if not self.started:
            return
        self.recorder.tails, self._returns = state["tails"].copy(), state["returns"].copy()
        self._memory = {name: values.copy() for name, values in state["memory"].items()}
        self._forget(np.array(self.lanes.load_state_dict(state["lanes"]), np.int64))
