"""Samples batches from a replay buffer, and gives them to the engine."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike

from agilerl.algorithms.hyperparameter import declared
from agilerl.algorithms.off_policy import OffPolicyAlgorithm, first_steps
from agilerl.batch import WEIGHT_NOISE
from agilerl.data.hindsight import Hindsight
from agilerl.data.priorities import PrioritizedSampler
from agilerl.data.replay import ReplayStorage, Table
from agilerl.data.sequences import sequences
from agilerl.devices import upload
from agilerl.engine.engine import Engine
from agilerl.envs.vec import Array
from agilerl.modules.layers import corner
from agilerl.protocols import State
from agilerl.training.populations import (
    batch_requests,
)

_log = logging.getLogger("agilerl")
_STATISTICS_EVERY = 2048
"""Transitions between updates of the members' running statistics. At first it is fewer."""
_BETA = 0.4
"""The importance exponent, for algorithms that declare none."""


class ReplayUpdater:
    """Takes blocks of updates on batches from the replay.

    Sampling is prioritised if `alpha` is above 0, or if it is None and the algorithm declares
    `prioritised_replay`.
    """

    def __init__(
        self, memory: ReplayStorage, members: Sequence[OffPolicyAlgorithm], alpha: float | None
    ) -> None:
        self._memory, self._alpha = memory, alpha
        self._exponents = names = members[0].prioritised_replay
        if names and alpha is not None:
            harmless = alpha, declared(type(members[0]))[names.alpha].default
            if any(member.hyperparameters()[names.alpha] not in harmless for member in members):
                _log.warning("The agents' own alpha gives way to their replay buffer's, %g.", alpha)
        wanted = bool(names) if alpha is None else alpha > 0
        self.prioritized = PrioritizedSampler(memory, len(members)) if wanted else None
        self.hindsight: Hindsight | None = None
        self._member_indices: list[int] = []  # `index` of each member of the last generation
        self._measured = 0  # the replay's counter when statistics were last updated

    def begin(self, members: Sequence[OffPolicyAlgorithm], engine: Engine) -> None:
        """The engine has begun with these members. A copy starts with its parent's priorities."""
        if self.prioritized is not None:
            before = {index: position for position, index in enumerate(self._member_indices)}
            self.prioritized.priorities.inherit(
                [before.get(m.index, before.get(m.lineage["parent"], 0)) for m in members]
            )
        self._members, self._engine = members, engine
        self._member_indices = [member.index for member in members]
        self._gamma = np.array([[member.gamma] for member in members], np.float32)
        self._n_step = np.array([[member.n_step] for member in members])

    def update(self, counts: Sequence[int]) -> None:
        """One block, of `counts[i]` updates for member i."""
        members, memory, rows = self._members, self._memory, self._engine.batch_size
        self._update_statistics()
        requests, extras = batch_requests(members, counts), dict[str, Array]()
        if self.prioritized is None:
            indices = memory.sample_indices(requests, rows)  # [updates, members, rows]
        else:
            self.update_priorities()
            names = self._exponents
            betas = [m.learner.hyperparameters[names.beta] if names else _BETA for m in members]
            indices, extras["weight"] = self.prioritized.sample_indices(requests, rows, betas)
        extras |= self._draw_noise(counts, rows)

        first, horizon = members[0], (self._n_step, self._gamma)
        if first.state_size:
            batches = sequences(memory, indices, first.sequence_length, first.burn_in, *horizon)
        else:
            batches = self._windows(indices, *horizon)
        needs_first = any(member.needs_first_steps for member in members)
        single = [self._windows(indices, 1, self._gamma)] if needs_first else []
        if self.hindsight:
            self.hindsight.relabel(batches, indices, self._gamma, *single)
        batches |= first_steps(*single) if single else {}
        shape = (*indices.shape, first.sequence_length) if first.state_size else indices.shape
        batches["action"] = first.network_actions(batches["action"], *shape)
        batches |= {name: torch.from_numpy(value) for name, value in extras.items()}
        device = members[0].device
        self._engine.update({name: upload(x, device) for name, x in batches.items()}, counts)

    def _windows(self, indices: Array, n_step: ArrayLike, gamma: ArrayLike) -> Table:
        by_player = bool(self._members[0].reward_shape)
        return self._memory.windows(indices, n_step, gamma, by_player=by_player)

    def _draw_noise(self, counts: Sequence[int], rows: int) -> dict[str, Array]:
        """The members' `draw_noise`, padded with zeros to [updates, members, rows, ...]."""
        noises = [m.draw_noise(n, m.batch_size) for m, n in zip(self._members, counts, strict=True)]
        padded = {}
        for name in noises[0]:
            size = list(map(max, zip(*(noise[name].shape[1:] for noise in noises), strict=True)))
            size[0] = size[0] if name == WEIGHT_NOISE else rows
            padded[name] = np.zeros((max(counts), len(counts), *size), np.float32)
            for i, noise in enumerate(noises):
                padded[name][:, i][corner(noise[name].shape)] = noise[name]
        return padded

    def update_priorities(self) -> None:
        """From the last block's errors. This waits for it, so it is put off until needed."""
        if self.prioritized is None or not self.prioritized.awaits_errors:
            return
        if self._alpha is not None:
            alphas = [self._alpha] * len(self._members)
        else:
            assert self._exponents
            alphas = [m.learner.hyperparameters[self._exponents.alpha] for m in self._members]
        self.prioritized.update(self._engine.errors(), alphas)

    def _update_statistics(self) -> None:
        """The members' normalizers take in the replay's new transitions, once there are enough."""
        new = self._memory.counter - self._measured
        if not new or new < min(self._measured / 8, _STATISTICS_EVERY):
            return
        indices = self._memory.indices_since(self._measured)
        for part in np.array_split(indices, -(-len(indices) // _STATISTICS_EVERY)):
            steps = self._windows(part, 1, 1)
            if self.hindsight:  # the task's own rewards may never show what a success pays
                self.hindsight.relabel(steps, part, 1)
            observations, rewards = self._members[0].measure(steps)
            for member in self._members:
                member.learner.normalizer.add(observations, rewards=rewards)
        self._measured = self._memory.counter
        self._engine.catch_up(statistics=True)

    def rewind(self) -> None:
        """The replay has given up its newest rows."""
        self._measured = min(self._measured, self._memory.counter)
        if self.prioritized is not None:
            self.prioritized.added = min(self.prioritized.added, self._memory.counter)

    def forget_members(self) -> None:
        """Any members may come next, and they start with equal priorities."""
        self._member_indices = []
        if self.prioritized is not None:
            self.prioritized = PrioritizedSampler(self._memory, 1)

    def state_dict(self) -> State:
        prioritized = self.prioritized
        return {
            "indices": list(self._member_indices),
            "up_to": [prioritized.added if prioritized else 0, self._measured],
            "priorities": prioritized and prioritized.priorities.state_dict(),
            **({"successes": self.hindsight.successes.copy()} if self.hindsight else {}),
        }

    def load_state_dict(self, state: State) -> None:
        self._member_indices, (added, self._measured) = state["indices"], state["up_to"]
        if self.hindsight and "successes" in state:
            self.hindsight.successes = state["successes"].copy()
        if self.prioritized is not None:
            self.prioritized.added = added
            self.prioritized.priorities.load_state_dict(state["priorities"])
