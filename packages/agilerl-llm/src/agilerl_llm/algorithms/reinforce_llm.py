"""REINFORCE with the batch as its baseline (Liu et al., 2025: GEM's return batch normalisation)."""

import numpy as np

from agilerl.plugin_api import Hyperparameter
from agilerl_llm import losses
from agilerl_llm.algorithms.policy import Credit, PolicyAlgorithm
from agilerl_llm.algorithms.tensors import Rollout

__all__ = ["LLMREINFORCE"]


class LLMREINFORCE(PolicyAlgorithm):
    """Favours each turn by how far the return from there on lies above the batch's mean."""

    algo = "LLMREINFORCE"
    schedule = (32_768, 512)

    gamma = Hyperparameter(1.0, "The discount from one turn to the next.", low=0, high=1)

    def _credit(self, rollout: Rollout) -> Credit:
        returns = [
            losses.generalised_advantages(own, np.zeros_like(own), np.full_like(own, self.gamma), 1)
            for own in rollout.rewards
        ]
        pairs = zip(losses.whitened(returns), rollout.samples, strict=True)
        return Credit([advantages[sample.turns] for advantages, sample in pairs])
