"""Proximal policy optimisation for a language model (Ziegler et al., 2019)."""

import numpy as np
import torch
from torch import Tensor

from agilerl.plugin_api import Hyperparameter, RLParameter
from agilerl.protocols import State
from agilerl_llm import losses
from agilerl_llm.algorithms.base import LLMAlgorithm, LossFn
from agilerl_llm.algorithms.policy_gradient import Advantages, PolicyGradient
from agilerl_llm.batch import RolloutBatch
from agilerl_llm.model.networks import TrainableModule, ValueHeads
from agilerl_llm.model.scoring import ForwardPass


class LLMPPO(PolicyGradient):
    """Favours each decision, a turn or a token, by how much better it did than its value.

    The value head reads the policy's own features, so that one forward pass serves both.
    """

    algo = "LLMPPO"
    schedule = (32_768, 512)

    lr_critic = Hyperparameter(
        1e-3, "The value heads' step size.", above=0, search=RLParameter(2e-4, 5e-3, 0.5, 2)
    )
    gamma = Hyperparameter(1.0, "The discount from one turn to the next.", low=0, high=1)
    lr_actor = LLMAlgorithm.lr.with_default(LLMAlgorithm.lr.default)
    lr = lr_actor
    gae_lambda = Hyperparameter(0.95, "GAE's trace, from one decision to the next.", low=0, high=1)
    vf_coef = Hyperparameter(0.5, "The weight of the value loss.", low=0)
    advantage_granularity = Hyperparameter(
        "turn", "What counts as one decision.", words=("turn", "token")
    )

    def build_networks(self) -> None:
        width = self.backbone.output_layer(self.algo).in_features
        self.critic = ValueHeads.new(width, [1], int(self.rng.integers(2**63)), self.device)
        self._return_scale = 0.0
        """The largest return so far. Values count in these, so that rewards need no scaling."""

    def trainable(self) -> dict[str, tuple[TrainableModule, float]]:
        return super().trainable() | {"critic": (self.critic, self.lr_critic)}

    def values(self, output: ForwardPass) -> Tensor:
        """[rows]"""
        return self.critic(output.features)[0][:, 0]

    def advantages(self, batch: RolloutBatch) -> Advantages:
        scale = self._rescale(max(np.abs(r[::-1].cumsum()).max(initial=0) for r in batch.rewards))
        estimates = self.scorer().per_sample(self.adapter.lora, batch.samples, self.values)
        advantages, decisions, targets, firsts = [], [], [], []
        for sample, rewards, estimate in zip(batch.samples, batch.rewards, estimates, strict=True):
            if self.advantage_granularity == "turn":
                decision, discounts = sample.turns, np.full_like(rewards, self.gamma)
            else:
                decision = np.arange(len(sample.scored))
                rewards, discounts = losses.token_rewards(sample.turns, rewards, self.gamma)
            # A decision's value is read before its first token.
            first = np.diff(decision, prepend=-1) > 0
            values = estimate.cpu().numpy()[first]
            gae = losses.generalised_advantages(rewards / scale, values, discounts, self.gae_lambda)
            advantages.append(gae)
            decisions.append(decision)
            targets.append((gae + values)[decision])
            firsts.append(first)

        def value_loss(indices: list[int]) -> LossFn:
            count = sum(firsts[i].sum() for i in indices)

            def loss_fn(output: ForwardPass, part: slice) -> dict[str, Tensor]:
                target = output.rows_from([targets[i] for i in indices[part]])
                first = output.rows_from([firsts[i] for i in indices[part]])
                error = (first * (self.values(output) - target).square()).sum() / (2 * count)
                return {"loss": self.vf_coef * error, "value_loss": error}

            return loss_fn

        pairs = zip(losses.whitened(advantages), decisions, strict=True)
        return Advantages([gae[decision] for gae, decision in pairs], value_loss)

    @torch.no_grad()
    def _rescale(self, largest_return: float) -> float:
        """The last layer shrinks as the scale grows, so that values stay what they were."""
        if largest_return > self._return_scale:
            for weight in self.critic.weights[-2:]:
                weight.mul_(self._return_scale / largest_return)
            self._return_scale = float(largest_return)
        return self._return_scale or 1.0

    def state_dict(self) -> State:
        return super().state_dict() | {"critic": self.critic.state(), "unit": self._return_scale}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.critic = ValueHeads.from_state(state["critic"], self.device)
        self._return_scale = state["unit"]
