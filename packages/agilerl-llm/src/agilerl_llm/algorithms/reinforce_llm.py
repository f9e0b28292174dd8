"""REINFORCE with the batch as its baseline (Liu et al., 2025: GEM's return batch normalisation)."""

import numpy as np

from agilerl.plugin_api import Hyperparameter
from agilerl_llm import losses
from agilerl_llm.algorithms.policy_gradient import Advantages, PolicyGradient
from agilerl_llm.batch import RolloutBatch


class LLMREINFORCE(PolicyGradient):
    """Favours each turn by how far the return from there on lies above the batch's mean."""

    algo = "LLMREINFORCE"
    schedule = (32_768, 512)

    gamma = Hyperparameter(1.0, "The discount from one turn to the next.", low=0, high=1)

    def advantages(self, batch: RolloutBatch) -> Advantages:
        returns = [
            losses.generalised_advantages(r, np.zeros_like(r), np.full_like(r, self.gamma), 1)
            for r in batch.rewards
        ]
        pairs = zip(losses.whitened(returns), batch.samples, strict=True)
        return Advantages([advantages[sample.turns] for advantages, sample in pairs])
