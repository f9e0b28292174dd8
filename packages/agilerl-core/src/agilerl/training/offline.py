"""A population that learns from a fixed dataset. A step is an update, and episodes only score."""

import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from agilerl.algorithms.conservative import conservative_phases
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.compat.buffers import ReplayBuffer
from agilerl.data.datasets import Context, read_dataset
from agilerl.envs.stepper import time_limit
from agilerl.envs.vec import Array, VecEnv
from agilerl.errors import UsageError, truth
from agilerl.protocols import Setup, State
from agilerl.training.populations import EpisodicPopulation, opening
from agilerl.training.sampler import Sampler

_log = logging.getLogger("agilerl")
_LANES = 16


class OfflinePopulation(EpisodicPopulation):
    """A checkpoint holds no data, only its `fingerprint`.

    Unless `conservative` is False, members learn in the way that keeps them to the data.
    """

    def __init__(
        self,
        members: Sequence[OffPolicyAlgorithm],
        lanes: VecEnv,
        memory: ReplayBuffer,
        *,
        planned_steps: int,
        fingerprint: str = "",
        alpha: float | None = None,
        conservative: bool | None = None,
        **options: Any,
    ) -> None:
        super().__init__(members, lanes, planned_updates=planned_steps, **options)
        wanted = None if conservative is None else truth("conservative", conservative)
        self._fingerprint, self._conservative = fingerprint, _guarded(members[0], wanted)
        self._sampler = Sampler(memory, self._engine, members, alpha)

    @classmethod
    def create(cls, setup: Setup) -> Self:
        if setup.manifest["training"]["learning_delay"]:
            raise UsageError("learning_delay has no meaning for a dataset.")
        with opening(setup, _LANES) as opened:
            lanes = opened.evaluation
            context = Context(time_limit_of(lanes), setup.manifest["format"] == 1)
            data = read_dataset(setup.dataset, lanes.observation_space, lanes.action_space, context)
            size = setup.manifest["replay_buffer"].get("max_size") or len(data)
            data.fill(memory := ReplayBuffer(size, opened.members[0].device))
            options: dict[str, Any] = opened.options | {"fingerprint": data.fingerprint}
            wanted = setup.manifest["training"].get("conservative")
            if wanted is None and context.first_format and not setup.algorithm.meant_for_datasets:
                wanted = False
            return opened.hand_to(
                cls(opened.members, lanes, memory, conservative=wanted, **options)
            )

    def train(self, steps: int) -> list[dict[str, Any]]:
        """The members keep their own phases, for wherever they learn next."""
        own = [member.learner.phases for member in self.members]
        try:
            for member in self.members if self._conservative else ():
                member.learner.phases = conservative_phases(member)
            return super().train(steps)
        finally:
            for member, phases in zip(self.members, own, strict=True):
                member.learner.phases = phases

    def _keeps_errors(self) -> bool:
        return self._sampler.priorities is not None

    def _train(self, quotas: Array) -> list[list[float]]:
        self._sampler.begin(self.members)
        for done in range(0, quotas.max(), self._engine.block_size):
            self._sampler.update(np.clip(quotas - done, 0, self._engine.block_size))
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


def time_limit_of(lanes: VecEnv) -> int | None:
    return next(map(time_limit, getattr(lanes, "envs", ())), None)


def _guarded(member: OffPolicyAlgorithm, wanted: bool | None) -> bool:
    """Whether it is to learn by `conservative_phases`."""
    if member.meant_for_datasets:
        if wanted is False:
            raise UsageError(f"{member.algo} is conservative by its own loss. Train DQN instead.")
        return False
    if wanted is not False and conservative_phases(member) is None:
        cause = (
            f"{member.algo} has a loss of its own, so nothing keeps it from actions that the "
            "dataset does not show."
        )
        if wanted:
            raise UsageError(f"{cause} Leave `conservative` out.")
        _log.warning("%s If that loss does so itself, set `conservative` to false.", cause)
        return False
    return wanted is not False
