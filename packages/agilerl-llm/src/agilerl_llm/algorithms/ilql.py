"""Implicit language Q-learning (Snell et al., 2023)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from agilerl.plugin_api import Hyperparameter, RLParameter, UsageError
from agilerl.protocols import State
from agilerl_llm import losses
from agilerl_llm.algorithms.base import Terms
from agilerl_llm.algorithms.bc_lm import BC_LM
from agilerl_llm.algorithms.critic import WithCritic
from agilerl_llm.algorithms.member import PathLike
from agilerl_llm.algorithms.tensors import dialogues_of
from agilerl_llm.model.generation import Guide
from agilerl_llm.model.heads import read_heads
from agilerl_llm.model.scoring import Pass, Sample, Scorer, picked
from agilerl_llm.model.token_values import token_values

__all__ = ["ILQL"]


class ILQL(WithCritic, BC_LM):
    """Clones the logged behaviour, learns the value of each token, and leans to the valuable ones.

    The heads are V and two of Q. They count in standard deviations of the logged returns.
    """

    algo = "ILQL"

    beta = Hyperparameter(
        8.0, "In decoding, the weight of a token's value.", low=0, search=RLParameter(2, 32, 0.5, 2)
    )
    tau = Hyperparameter(
        0.7, "V is this expectile of Q.", low=0.5, high=0.999, search=RLParameter(0.55, 0.9)
    )
    alpha = Hyperparameter(0.05, "How far the target heads move in a step.", above=0, high=1)
    cql_weight = Hyperparameter(0.01, "Of the term that lowers Q for tokens not logged.", low=0)

    def _build(self, *parts: Any) -> None:
        super()._build(*parts)
        self._table = token_values(self._backbone.output_layer(self.algo))
        self._add_heads([1, self._table.width, self._table.width])
        self._targets = self._heads.frozen()

    def learn(self, batch: Mapping[str, Any], training: bool = True) -> dict[str, float]:
        """Takes a batch of `DialogueGym`. Out of training it only measures."""
        rollout = dialogues_of(batch, self._context(), self._ranks)
        samples, unit = rollout.samples, batch.get("return_std", 1.0)
        if not unit:
            raise UsageError(
                "Every logged dialogue has the same return, so ILQL has no values to learn. Give "
                "a `reward` column (--columns reward=NAME), or use BC_LM."
            )
        self._note_format(batch, training)
        steps = list(map(self._by_token, samples, rollout.rewards))
        for rewards, _ in steps:
            # With a discount, a constant at the end would change which dialogue is best.
            rewards[-1:] -= batch.get("return_mean", 0.0) if self.gamma == 1 else 0
            rewards /= unit

        def terms_of(rows: Sequence[int]) -> Terms:
            return self._value_terms([samples[i] for i in rows], [steps[i] for i in rows])

        return self._fit(samples, terms_of, training)

    def _value_terms(self, samples: Sequence[Sample], steps: Sequence[Any]) -> Terms:
        cloning, table = self._terms(samples), self._table
        tokens = sum(len(sample.scored) for sample in samples)

        def terms(scored: Pass, part: slice) -> dict[str, Tensor]:
            rewards, discounts = map(self._tensor, zip(*steps[part], strict=True))
            v, *queries = self._heads(scored.features)
            v, said = v[:, 0], scored.targets
            # The next row is the next token's, and after a dialogue's last the discount is zero.
            target = rewards + discounts * v.detach().roll(-1)
            frozen = read_heads(self._targets, scored.features.detach())[1:]
            q = torch.minimum(*(table.of(query, said) for query in frozen))
            errors = torch.stack([table.of(query, said) for query in queries]) - target
            parts = {
                "cloning_loss": cloning(scored, part)["loss"],
                "q_loss": errors.square().sum() / tokens,
                "v_loss": losses.expectile(q - v, self.tau).sum() / tokens,
            }
            loss = torch.stack(list(parts.values())).sum()
            if self.cql_weight:
                logp = picked(torch.cat(queries), said.repeat(2), table.of_all, table.size)
                parts["cql_loss"] = -logp.sum() / tokens
                loss = loss + self.cql_weight * parts["cql_loss"]
            return parts | {"loss": loss}

        return terms

    def _update(self, scorer: Scorer, samples: Sequence[Sample], terms: Terms) -> dict[str, float]:
        metrics = super()._update(scorer, samples, terms)
        pairs = zip(self._targets, self._heads.weights, strict=True)
        self._targets = [target.lerp(own.detach(), self.alpha) for target, own in pairs]
        return metrics

    def _guide(self) -> Guide:
        """β(Q - V), without V, which is the same for every token."""
        targets, table, beta = self._targets, self._table, self.beta
        return lambda features: (
            beta * torch.minimum(*map(table.of_all, read_heads(targets, features)[1:]))
        )

    def _logprobs(self, scored: Pass) -> Tensor:
        logits, guide = self._backbone.logits, self._guide()
        return picked(
            scored.features, scored.targets, lambda x: logits(x) + guide(x), self._table.size
        )

    def export_merged(self, folder: PathLike) -> None:
        raise UsageError(
            "ILQL decodes with its value heads, which a merged model would lack. Use agilerl.load "
            "and act."
        )

    def state_dict(self) -> State:
        return super().state_dict() | {"targets": list(self._targets)}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._targets = [target.to(self.device) for target in state["targets"]]
