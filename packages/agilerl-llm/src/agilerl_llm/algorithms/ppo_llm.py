"""Proximal policy optimisation for a language model (Ziegler et al., 2019)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl.plugin_api import Hyperparameter
from agilerl.protocols import State
from agilerl_llm import losses
from agilerl_llm.algorithms.base import LLMAlgorithm, Terms
from agilerl_llm.algorithms.critic import WithCritic
from agilerl_llm.algorithms.policy import Credit, PolicyAlgorithm
from agilerl_llm.algorithms.tensors import Rollout
from agilerl_llm.model.scoring import Pass

__all__ = ["LLMPPO"]


class LLMPPO(WithCritic, PolicyAlgorithm):
    """Favours each decision, a turn or a token, by how much better it did than its value."""

    algo = "LLMPPO"
    schedule = (32_768, 512)

    lr_actor = LLMAlgorithm.lr.with_default(LLMAlgorithm.lr.default)
    lr = lr_actor
    gae_lambda = Hyperparameter(0.95, "GAE's trace, from one decision to the next.", low=0, high=1)
    vf_coef = Hyperparameter(0.5, "The weight of the value loss.", low=0)
    advantage_granularity = Hyperparameter(
        "turn", "What counts as one decision.", words=("turn", "token")
    )

    def _build(self, *parts: Any) -> None:
        super()._build(*parts)
        self._add_heads([1])
        self._unit = 0.0
        """The largest return so far. The head counts in these, so that rewards need no scaling."""

    def _estimates(self, scored: Pass) -> Tensor:
        return self._heads(scored.features)[0][:, 0]

    def _credit(self, rollout: Rollout) -> Credit:
        unit = self._grow_unit(
            max(np.abs(own[::-1].cumsum()).max(initial=0) for own in rollout.rewards)
        )
        estimates = self._scorer().each(self._adapter.lora, rollout.samples, self._estimates)
        advantages, decisions, targets = [], [], []
        for sample, rewards, own in zip(rollout.samples, rollout.rewards, estimates, strict=True):
            if self.advantage_granularity == "turn":
                decision, discounts = sample.turns, np.full_like(rewards, self.gamma)
            else:
                decision = np.arange(len(sample.scored))
                rewards, discounts = self._by_token(sample, rewards)
            # A decision's value is read before its first token.
            values = own.cpu().numpy()[np.diff(decision, prepend=-1) > 0]
            found = losses.generalised_advantages(
                rewards / unit, values, discounts, self.gae_lambda
            )
            advantages.append(found)
            decisions.append(decision)
            targets.append((found + values)[decision])
        firsts = [np.diff(decision, prepend=-1) > 0 for decision in decisions]

        def critic(rows: list[int]) -> Terms:
            count = sum(firsts[i].sum() for i in rows)

            def terms(scored: Pass, part: slice) -> dict[str, Tensor]:
                target, first = (
                    self._tensor([x[i] for i in rows[part]]) for x in (targets, firsts)
                )
                error = (first * (self._estimates(scored) - target).square()).sum() / (2 * count)
                return {"loss": self.vf_coef * error, "value_loss": error}

            return terms

        pairs = zip(losses.whitened(advantages), decisions, strict=True)
        return Credit([own[decision] for own, decision in pairs], critic)

    @torch.no_grad()
    def _grow_unit(self, largest: float) -> float:
        """Values stay what they were."""
        if largest > self._unit:
            for weight in self._heads.weights[-2:]:
                weight.mul_(self._unit / largest)
            self._unit = float(largest)
        return self._unit or 1.0

    def state_dict(self) -> State:
        return super().state_dict() | {"unit": self._unit}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._unit = state["unit"]
