"""A population that learns from a fixed dataset. A step is an update, and episodes only score."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from agilerl._datasets import read_dataset
from agilerl._errors import UsageError
from agilerl.algorithms.core._off_policy import OffPolicyAlgorithm
from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.envs._lanes import Array, Lanes
from agilerl.protocols import Setup, State
from agilerl.training._episodic import EpisodicPopulation
from agilerl.training._opening import opening
from agilerl.training._sampler import Sampler

_LANES = 16


class OfflinePopulation(EpisodicPopulation):
    """A checkpoint holds no data, only its `fingerprint`."""

    def __init__(
        self,
        members: Sequence[OffPolicyAlgorithm],
        lanes: Lanes,
        memory: ReplayBuffer,
        *,
        planned_steps: int,
        fingerprint: str = "",
        alpha: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(members, lanes, planned_updates=planned_steps, **options)
        self._fingerprint = fingerprint
        self._sampler = Sampler(memory, self._engine, members, alpha)

    @classmethod
    def create(cls, setup: Setup) -> Self:
        if setup.manifest["training"]["learning_delay"]:
            raise UsageError("learning_delay has no meaning for a dataset.")
        with opening(setup, _LANES) as opened:
            lanes = opened.evaluation
            data = read_dataset(setup.dataset, lanes.observation_space, lanes.action_space)
            size = setup.manifest["replay_buffer"].get("max_size") or len(data)
            data.fill(memory := ReplayBuffer(size, opened.members[0].device))
            options: dict[str, Any] = opened.options | {"fingerprint": data.fingerprint}
            return opened.hand_to(cls(opened.members, lanes, memory, **options))

    def _keeps_errors(self) -> bool:
        return self._sampler.priorities is not None

    def _train(self, quotas: Array) -> list[list[float]]:
        self._sampler.begin(self.members)
        for done in range(0, quotas.max(), self._engine.turns):
            self._sampler.update(np.clip(quotas - done, 0, self._engine.turns))
        self._sampler.settle()
        return [[] for _ in quotas]

    def branch(self, key: Sequence[int]) -> None:
        super().branch(key)
        self._sampler.forget()

    def state_dict(self) -> State:
        own = {"sampler": self._sampler.state_dict(), "fingerprint": self._fingerprint}
        return super().state_dict() | own

    def load_state_dict(self, state: State) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise UsageError("The dataset has changed since this run was saved.")
        super().load_state_dict(state)
        self._sampler.load_state_dict(state["sampler"])
