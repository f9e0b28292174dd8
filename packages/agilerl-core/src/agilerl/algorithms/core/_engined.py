"""The base of algorithms that learn neither from transitions nor from rollouts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from agilerl.algorithms.core._agent import RLAlgorithm
from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.components._moments import reward_moments
from agilerl.engine._acting import infer
from agilerl.envs._lanes import Array


class EngineAlgorithm(RLAlgorithm):
    """Its `phases` and `policy`, for one agent. An `EnginePopulation` runs them for many.

    Observations and rewards are given raw, and reach the networks encoded and rescaled.
    """

    batch_size = Hyperparameter(64, "Rows in one update.", low=1, high=1_000_000)

    @property
    def reward_scale(self) -> float:
        """A loss gets rewards divided by this."""
        return float(self._learner.statistics()["reward_scale"])

    def observe(self, obs: Any, reward: Any) -> None:
        """Add a batch to the running statistics from which the scales follow."""
        seen = self._encoding.samples(self._encoding.batch(obs))
        reward = torch.as_tensor(reward).numpy(force=True).ravel()
        rewards = reward_moments(reward, np.ones(len(reward)))
        self._learner.scales.add(self._learner.scales.measure(seen), rewards=rewards)

    def infer(self, obs: Any) -> Array:
        """The policy's output for a batch."""
        return infer(self._learner, self._inputs(obs, None)[0])

    def update(self, batch: Mapping[str, Any]) -> dict[str, float]:
        """One update on `obs` and any other columns. Returns the loss of each phase that is due."""
        table = {name: torch.as_tensor(value) for name, value in batch.items() if name != "obs"}
        table |= {f"obs{path}": x for path, x in self._encoding.batch(batch["obs"]).items()}
        losses, _ = self._learner.update({k: v.to(self.device) for k, v in table.items()})
        return {name: self._reported(loss) for name, loss in losses.items()}
