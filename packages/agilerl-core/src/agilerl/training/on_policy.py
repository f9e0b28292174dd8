"""A population whose members each gather their own rollouts, and update together."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np

from agilerl.algorithms.on_policy import OnPolicyAlgorithm
from agilerl.envs.vec import Array, VecEnv
from agilerl.errors import UsageError
from agilerl.protocols import Purpose, Setup, State
from agilerl.training.epochs import learn_from, needs_errors
from agilerl.training.populations import EpisodicPopulation, opening
from agilerl.training.rollout_collector import RolloutCollector

_LANES_EACH = 8


class OnPolicyPopulation(EpisodicPopulation):
    """Without `evaluation_envs`, evaluation borrows `lanes` and their episodes start again."""

    def __init__(
        self,
        members: Sequence[OnPolicyAlgorithm],
        lanes: VecEnv,
        *,
        planned_steps: int,
        evaluation_envs: VecEnv | None = None,
        **options: Any,
    ) -> None:
        updates = planned_steps * members[0].update_epochs / members[0].batch_size
        # Acting alone repays compiling in a run of some length.
        updates += planned_steps / lanes.count
        super().__init__(members, evaluation_envs or lanes, planned_updates=updates, **options)
        self._training_envs, self._gatherer = lanes, RolloutCollector(lanes, self._rng, self._guard)

    @classmethod
    def create(cls, setup: Setup) -> Self:
        if setup.dataset is not None or setup.manifest["replay_buffer"]:
            raise UsageError(f"{setup.algorithm.algo} is on-policy: it has no dataset or replay.")
        if setup.manifest["training"]["learning_delay"]:
            raise UsageError(f"{setup.algorithm.algo} is on-policy: it has no learning_delay.")
        each = setup.agent_options["num_envs"]
        with opening(setup, setup.size * (each if each > 1 else _LANES_EACH)) as opened:
            options: dict[str, Any] = opened.options | {"evaluation_envs": opened.evaluation}
            return opened.hand_to(cls(opened.members, opened.training(), **options))

    def _keeps_errors(self) -> bool:
        return needs_errors(self.members)

    def _train(self, quotas: Array) -> list[list[float]]:
        """A quota is split into equal rollouts, as near to `learn_step` as can be."""
        self._gatherer.begin(self.members)
        rollouts = np.maximum(np.rint(quotas / [m.learn_step for m in self.members]), 1).astype(int)
        self._spoiled = 0
        for turn in range(rollouts.max()):
            sizes = quotas * (turn + 1) // rollouts - quotas * turn // rollouts
            rollout = self._gatherer.gather(self._engine.forward, sizes * (turn < rollouts))
            self._spoiled += rollout.spoiled()
            learn_from(rollout, self.members, self._engine)
        return self._gatherer.finished

    @contextlib.contextmanager
    def _watching(self, purpose: Purpose) -> Iterator[None]:
        self._gatherer.started &= self._evaluation_envs is not self._gatherer.lanes
        yield None

    def branch(self, key: Sequence[int]) -> None:
        super().branch(key)
        self._gatherer.started = False

    def state_dict(self) -> State:
        return super().state_dict() | {"gatherer": self._gatherer.state_dict()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._gatherer.load_state_dict(state["gatherer"])
