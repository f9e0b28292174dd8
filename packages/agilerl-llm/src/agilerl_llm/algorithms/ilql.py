"""Implicit language Q-learning (Snell et al., 2023)."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agilerl.plugin_api import Hyperparameter, RLParameter, UsageError
from agilerl.protocols import State
from agilerl_llm import losses
from agilerl_llm.algorithms.base import LossFn
from agilerl_llm.algorithms.sft import BC_LM
from agilerl_llm.batch import DatasetBatch, Sample
from agilerl_llm.model.generation import LogitBias
from agilerl_llm.model.loading import PathLike
from agilerl_llm.model.networks import TrainableModule, ValueHeads, apply_heads, token_values
from agilerl_llm.model.scoring import ForwardPass, Scorer, target_logprobs


class ILQL(BC_LM):
    """Clones the logged behaviour, learns the value of each token, and leans to the valuable ones.

    The heads are V and two of Q. They count in standard deviations of the logged returns.
    """

    algo = "ILQL"

    lr_critic = Hyperparameter(
        1e-3, "The value heads' step size.", above=0, search=RLParameter(2e-4, 5e-3, 0.5, 2)
    )
    gamma = Hyperparameter(1.0, "The discount from one turn to the next.", low=0, high=1)
    beta = Hyperparameter(
        8.0, "In decoding, the weight of a token's value.", low=0, search=RLParameter(2, 32, 0.5, 2)
    )
    tau = Hyperparameter(
        0.7, "V is this expectile of Q.", low=0.5, high=0.999, search=RLParameter(0.55, 0.9)
    )
    alpha = Hyperparameter(0.05, "How far the target heads move in a step.", above=0, high=1)
    cql_weight = Hyperparameter(0.01, "Of the term that lowers Q for tokens not logged.", low=0)

    def build_networks(self) -> None:
        if self.backend.fsdp:
            raise UsageError("ILQL reads the whole output layer, so it does not go with FSDP.")
        layer = self.backbone.output_layer(self.algo)
        self._q_table = token_values(layer)
        outputs, seed = [1, self._q_table.width, self._q_table.width], int(self.rng.integers(2**63))
        self.critic = ValueHeads.new(layer.in_features, outputs, seed, self.device)
        self._target_heads = self.critic.frozen()

    def trainable(self) -> dict[str, tuple[TrainableModule, float]]:
        return super().trainable() | {"critic": (self.critic, self.lr_critic)}

    def loss_fn(self, batch: DatasetBatch) -> LossFn:
        if not batch.return_std:
            raise UsageError(
                "Every logged dialogue has the same return, so ILQL has no values to learn. Give "
                "a `reward` column (--columns reward=NAME), or use BC_LM."
            )
        transitions = [
            losses.token_rewards(sample.turns, rewards, self.gamma)
            for sample, rewards in zip(batch.samples, batch.rewards, strict=True)
        ]
        for rewards, _ in transitions:
            # With a discount, a constant at the end would change which dialogue is best.
            rewards[-1:] -= batch.return_mean if self.gamma == 1 else 0
            rewards /= batch.return_std
        cloning, table, tokens = super().loss_fn(batch), self._q_table, batch.scored_tokens

        def loss_fn(output: ForwardPass, part: slice) -> dict[str, Tensor]:
            rewards, discounts = map(output.rows_from, zip(*transitions[part], strict=True))
            v, *queries = self.critic(output.features)
            v, actions = v[:, 0], output.targets
            # The next row is the next token's, and after a dialogue's last the discount is zero.
            target = rewards + discounts * v.detach().roll(-1)
            target_queries = apply_heads(self._target_heads, output.features.detach())[1:]
            q = torch.minimum(*(table.of(query, actions) for query in target_queries))
            errors = torch.stack([table.of(query, actions) for query in queries]) - target
            terms = {
                "cloning_loss": cloning(output, part)["loss"],
                "q_loss": errors.square().sum() / tokens,
                "v_loss": losses.expectile(q - v, self.tau).sum() / tokens,
            }
            loss = torch.stack(list(terms.values())).sum()
            if self.cql_weight:
                both = torch.cat(queries), actions.repeat(2)
                terms["cql_loss"] = -target_logprobs(*both, table.of_all, table.size).sum() / tokens
                loss = loss + self.cql_weight * terms["cql_loss"]
            return terms | {"loss": loss}

        return loss_fn

    def optimizer_step(
        self, scorer: Scorer, samples: Sequence[Sample], loss_fn: LossFn
    ) -> dict[str, float]:
        metrics = super().optimizer_step(scorer, samples, loss_fn)
        pairs = zip(self._target_heads, self.critic.weights, strict=True)
        self._target_heads = [target.lerp(online.detach(), self.alpha) for target, online in pairs]
        return metrics

    def logit_bias(self) -> LogitBias:
        """β(Q - V), without V, which is the same for every token."""
        heads, table, beta = self._target_heads, self._q_table, self.beta
        return lambda features: (
            beta * torch.minimum(*map(table.of_all, apply_heads(heads, features)[1:]))
        )

    def policy_logprobs(self, output: ForwardPass) -> Tensor:
        logits, bias = self.backbone.logits, self.logit_bias()
        return target_logprobs(
            output.features, output.targets, lambda x: logits(x) + bias(x), self._q_table.size
        )

    def export_merged(self, folder: PathLike) -> None:
        raise UsageError(
            "ILQL decodes with its value heads, which a merged model would lack. Use agilerl.load "
            "and act."
        )

    def state_dict(self) -> State:
        heads = {"critic": self.critic.state(), "targets": list(self._target_heads)}
        return super().state_dict() | heads

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self.critic = ValueHeads.from_state(state["critic"], self.device)
        self._target_heads = [target.to(self.device) for target in state["targets"]]
