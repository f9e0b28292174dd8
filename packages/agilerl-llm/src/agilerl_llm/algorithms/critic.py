"""For an agent that also trains value heads on its model's features."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from agilerl.plugin_api import Hyperparameter, RLParameter
from agilerl.protocols import State
from agilerl_llm.algorithms.base import LLMAlgorithm
from agilerl_llm.model.heads import Heads
from agilerl_llm.model.scoring import Sample
from agilerl_llm.model.trained import Trained


class WithCritic(LLMAlgorithm):
    """The heads share the adapter with the policy, so that one pass serves both."""

    lr_critic = Hyperparameter(
        1e-3, "The value heads' step size.", above=0, search=RLParameter(2e-4, 5e-3, 0.5, 2)
    )
    gamma = Hyperparameter(1.0, "The discount from one turn to the next.", low=0, high=1)

    def _add_heads(self, outputs: Sequence[int]) -> None:
        width = self._backbone.output_layer(self.algo).in_features
        self._heads = Heads.new(width, outputs, int(self.rng.integers(2**63)), self.device)

    def _by_token(self, sample: Sample, rewards: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each scored token's reward, and the discount after it. Both fall on a turn's last one."""
        turns = sample.turns
        last = np.diff(turns, append=len(rewards)) > 0
        discounts = np.where(last, self.gamma, 1.0)
        discounts[-1:] = 0
        return np.where(last, rewards[turns], 0), discounts

    def networks(self) -> dict[str, Any]:
        return super().networks() | {"critic": self._heads}

    def _trained(self) -> list[tuple[Trained, float]]:
        return [*super()._trained(), (self._heads, self.lr_critic)]

    def state_dict(self) -> State:
        return super().state_dict() | {"critic": self._heads.state()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._heads = Heads.from_state(state["critic"], self.device)
