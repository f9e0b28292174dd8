"""NeuralUCB (Zhou et al., 2020) and NeuralTS (Zhang et al., 2021).

Both take their confidence from the last layer alone, as Xu et al. (2022) do.
"""

from agilerl_bandits.algorithms.service import ServingBandit
from agilerl_bandits.form import Array

__all__ = ["NeuralTS", "NeuralUCB"]


class NeuralUCB(ServingBandit):
    """Pulls the arm whose reward could be highest."""

    algo = "NeuralUCB"

    def explore(self, reward: Array, deviation: Array) -> Array:
        return reward + self.gamma * deviation


class NeuralTS(ServingBandit):
    """Draws a plausible reward for each arm, and pulls the best."""

    algo = "NeuralTS"

    def explore(self, reward: Array, deviation: Array) -> Array:
        return reward + self.gamma * deviation * self.rng.standard_normal(len(reward))
