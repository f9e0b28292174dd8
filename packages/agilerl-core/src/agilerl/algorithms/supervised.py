"""The base of algorithms that learn from rows of a table, not from transitions or rollouts."""

from collections.abc import Mapping

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.algorithms.hyperparameter import Hyperparameter
from agilerl.data.normalizer import reward_moments
from agilerl.engine.inference import infer
from agilerl.envs.spaces import Array


class EngineAlgorithm(RLAlgorithm):
    """Its `phases` and `policy`, for one agent. An `EnginePopulation` runs them for many.

    Observations and rewards are given raw, and reach the networks encoded and rescaled.
    """

    batch_size = Hyperparameter(64, "Rows in one update.", low=1, high=1_000_000)

    @property
    def reward_scale(self) -> float:
        """A loss gets rewards divided by this."""
        return float(self.learner.statistics()["reward_scale"])

    def observe(self, obs: object, reward: ArrayLike | Tensor) -> None:
        """Add a batch to the running statistics from which the scales follow."""
        normalizer, seen = self.learner.normalizer, self.encoding.samples(self.encoding.batch(obs))
        flat = torch.as_tensor(reward).numpy(force=True).ravel()
        normalizer.add(normalizer.measure(seen), rewards=reward_moments(flat, np.ones(len(flat))))

    def infer(self, obs: object) -> Array:
        """The policy's output for a batch."""
        return infer(self.learner, self.read_inputs(obs, None)[0])

    def update(self, batch: Mapping[str, object]) -> dict[str, float]:
        """One update on `obs` and any other columns. Returns the loss of each phase that is due."""
        table = {name: torch.as_tensor(value) for name, value in batch.items() if name != "obs"}
        table |= {f"obs{path}": x for path, x in self.encoding.batch(batch["obs"]).items()}
        losses, _ = self.learner.update({k: v.to(self.device) for k, v in table.items()})
        return {name: float(loss.mean()) for name, loss in losses.items()}
