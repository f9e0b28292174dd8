"""Draws each member's batches from the shared replay, and hands them to the engine."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl.algorithms.hyperparameter import declared
from agilerl.algorithms.off_policy import first_steps
from agilerl.batch import WEIGHT_NOISE
from agilerl.compat.buffers import ReplayBuffer
from agilerl.data.priorities import Priorities, importance
from agilerl.engine.engine import Engine
from agilerl.engine.learner import corner
from agilerl.envs.vec import Array
from agilerl.protocols import State

_log = logging.getLogger("agilerl")
_STATISTICS_EVERY = 2048
"""Transitions between updates of the members' running statistics. At first it is fewer."""
_BETA = 0.4
"""For members that have no `beta` of their own."""


def even_rows(memory: ReplayBuffer, members: Sequence[Any], counts: Any, width: int) -> Array:
    """[turns, members, width] places in `memory`, from each member's own generator."""
    rows = np.zeros((max(counts), len(members), width), np.int64)
    for i, (member, count) in enumerate(zip(members, counts, strict=True)):
        rows[:count, i, : member.batch_size] = memory._draw(member.rng, count, member.batch_size)
    return rows


class Sampler:
    """Replay is prioritised if `alpha` is given, or if the algorithm asks for it with its own.

    Each member has its own priorities, and its draws do not depend on the others or on padding.
    """

    def __init__(
        self, memory: ReplayBuffer, engine: Engine, members: Sequence[Any], alpha: float | None
    ) -> None:
        self._memory, self._engine, self._alpha = memory, engine, alpha
        self._names = names = members[0].prioritised_replay
        own = {member.hyperparameters()[names.alpha] for member in members} if names else set()
        if (
            own
            and alpha is not None
            and own - {alpha, declared(type(members[0]))[names.alpha].default}
        ):
            _log.warning("The agents' own alpha gives way to their replay buffer's, %g.", alpha)
        prioritised = bool(names) if alpha is None else alpha > 0
        self.priorities = Priorities(len(members), memory.max_size) if prioritised else None
        self._indices: list[int] = []
        self._prioritised_up_to = self._measured_up_to = 0  # counts of the replay's transitions
        self._last: tuple[Array, Array] | None = None

    def begin(self, members: Sequence[Any]) -> None:
        """A copy starts with its parent's priorities."""
        if self.priorities is not None:
            places = {index: place for place, index in enumerate(self._indices)}
            self.priorities.inherit(
                [places.get(m.index, places.get(m.lineage["parent"], 0)) for m in members]
            )
        self._members, self._indices = members, [member.index for member in members]

    def update(self, counts: Array) -> None:
        """One round, of `counts[i]` updates for member i."""
        members, memory = self._members, self._memory
        self._measure()
        shape = int(counts.max()), len(members), self._engine.batch_size
        rows, fields = (
            (even_rows(memory, members, counts, shape[2]), {})
            if self.priorities is None
            else self._by_priority(counts, shape)
        )
        noises = [m.draw_noise(int(n), m.batch_size) for m, n in zip(members, counts, strict=True)]
        for name in noises[0]:
            size = np.max([noise[name].shape[1:] for noise in noises], axis=0)
            size[0] = size[0] if name == WEIGHT_NOISE else shape[2]
            fields[name] = np.zeros((*shape[:2], *size), np.float32)
            for i, noise in enumerate(noises):
                fields[name][:, i][corner(noise[name].shape)] = noise[name]

        gamma = torch.tensor([[member.gamma] for member in members])
        n_step = torch.tensor([[member.n_step] for member in members])
        batches: dict[str, Tensor] = memory._windows(torch.from_numpy(rows), n_step, gamma)
        if any(member.needs_first_steps for member in members):
            batches |= first_steps(memory._windows(torch.from_numpy(rows), torch.tensor(1), gamma))
        batches["action"] = members[0].network_actions(batches["action"], *shape)
        batches |= {name: torch.from_numpy(value) for name, value in fields.items()}
        device = members[0].device
        self._engine.update({k: v.to(device) for k, v in batches.items()}, counts.tolist())

    def _by_priority(self, counts: Array, shape: tuple[int, ...]) -> tuple[Array, dict[str, Array]]:
        assert self.priorities is not None
        self.settle()
        self.priorities.add(self._places_since(self._prioritised_up_to))
        self._prioritised_up_to = self._memory.counter
        uniforms = np.zeros((shape[1], shape[0], shape[2]))
        for own, member, count in zip(uniforms, self._members, counts, strict=True):
            size = member.batch_size
            own[:count, :size] = (np.arange(size) + member.rng.random((count, size))) / size
            own[:, size:] = own[:, :1]
        rows, chances = self.priorities.draw(uniforms)
        beta = np.array(
            [getattr(m, self._names.beta) if self._names else _BETA for m in self._members]
        )
        self._last, weights = (rows, counts), importance(chances, beta[:, None, None])
        return rows.swapaxes(0, 1).copy(), {"weight": weights.swapaxes(0, 1).copy()}

    def settle(self) -> None:
        """Turn the last round's errors into priorities."""
        if self._last is None or self.priorities is None:
            return
        (rows, counts), self._last = self._last, None
        errors, changes = self._engine.errors(), []
        for i, (member, count) in enumerate(zip(self._members, counts, strict=True)):
            own = errors[i, errors.shape[1] - count :, : member.batch_size].ravel()
            alpha = getattr(member, self._names.alpha) if self._alpha is None else self._alpha
            places = rows[i, :count, : member.batch_size].ravel()
            changes.append((np.full(len(own), i), places, np.maximum(own, 1e-8) ** alpha))
        self.priorities.update(*map(np.concatenate, zip(*changes, strict=True)))

    def _measure(self) -> None:
        """Let the members' statistics take in the replay's new transitions."""
        new = self._memory.counter - self._measured_up_to
        if not new or new < min(self._measured_up_to / 8, _STATISTICS_EVERY):
            return
        places, one = self._places_since(self._measured_up_to), torch.tensor(1)
        for part in np.array_split(places, -(-len(places) // _STATISTICS_EVERY)):
            steps = self._memory._windows(torch.from_numpy(part), one, one.float())
            observations, rewards = self._members[0].measure(steps)
            for member in self._members:
                member.learner.normalizer.add(observations, rewards=rewards)
        self._measured_up_to = self._memory.counter
        self._engine.catch_up(statistics=True)

    def _places_since(self, count: int) -> Array:
        memory = self._memory
        return np.arange(max(count, memory.counter - len(memory)), memory.counter) % memory.max_size

    def rewind(self) -> None:
        """The replay has given up its newest rows."""
        self._prioritised_up_to = min(self._prioritised_up_to, self._memory.counter)
        self._measured_up_to = min(self._measured_up_to, self._memory.counter)

    def forget(self) -> None:
        """Any members may come next, and start with equal priorities."""
        self.priorities = self.priorities and Priorities(1, self._memory.max_size)
        self._indices, self._prioritised_up_to = [], 0

    def state_dict(self) -> State:
        return {
            "indices": list(self._indices),
            "up_to": [self._prioritised_up_to, self._measured_up_to],
            "priorities": self.priorities and self.priorities.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self._indices = state["indices"]
        self._prioritised_up_to, self._measured_up_to = state["up_to"]
        if self.priorities is not None:
            self.priorities.load_state_dict(state["priorities"])
