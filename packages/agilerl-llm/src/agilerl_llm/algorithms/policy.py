"""What the algorithms that learn from rewards share: playing, and the clipped policy step.

They differ in how much of the credit each token gets.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agilerl.plugin_api import Hyperparameter
from agilerl_llm import losses
from agilerl_llm.algorithms.base import Terms, mean_metrics
from agilerl_llm.algorithms.sampler import SamplingAlgorithm
from agilerl_llm.algorithms.tensors import Rollout, rollout_of
from agilerl_llm.model.scoring import Pass, Sample


@dataclass
class Credit:
    advantages: Sequence[np.ndarray]
    """For each scored token of each sample."""
    critic: Callable[[list[int]], Terms] | None = None
    """From the samples of a step to its further terms, whose `loss` is added."""


@dataclass
class _Known:
    """Log-probabilities by sample. The first two lack only what a step's own pass gives."""

    old: dict[int, Tensor]
    reference: dict[int, Tensor] = field(default_factory=dict)
    sampler: dict[int, Tensor] = field(default_factory=dict)
    """vLLM's, where `old` are the trainer's for the same weights."""


class PolicyAlgorithm(SamplingAlgorithm):
    _smallest_group: ClassVar[int] = 1

    beta = Hyperparameter(0.0, "The weight of the KL term to the reference.", low=0)
    clip_coef = Hyperparameter(0.2, "How far a ratio may move from 1.", low=0)
    clip_high = Hyperparameter[float | None](
        None, "The same upwards. If unset, clip_coef; 1.4 times it for dapo.", low=0
    )
    vllm_importance_sampling_correction = Hyperparameter(
        True, "Weight tokens by the trainer's chance over vLLM's."
    )
    vllm_importance_sampling_cap = Hyperparameter(2.0, "The largest such weight.", low=1)

    @abstractmethod
    def _credit(self, rollout: Rollout) -> Credit: ...

    @property
    def _loss(self) -> losses.PolicyLoss:
        return losses.BY_TOKEN

    def learn(self, experiences: Sequence[Any]) -> dict[str, float]:
        """Takes `(completion_ids, action_masks, rewards)`. Rewards are [prompts, group], or
        [prompts, group, turns] with zeros after an episode's end.
        """
        rollout = rollout_of(experiences, self._context(), self._smallest_group, self._ranks)
        samples, returns = rollout.samples, rollout.returns
        self._check_tokens(sample.tokens for sample in samples)
        credit = self._credit(rollout)
        # With no other term, a completion whose advantage is zero adds nothing to any loss.
        always = bool(self.beta or credit.critic)
        wanted = np.array([len(own) > 0 and (always or own.any()) for own in credit.advantages])
        batches = list(self._minibatches(len(samples), self.batch_size, returns.shape[1]))
        batches = [batch for batch in batches if wanted[batch].any()]
        known = self._known(samples, [batch[wanted[batch]].tolist() for batch in batches])
        steps = [self._step(samples, batch, wanted[batch], credit, known) for batch in batches]
        compared = returns if self._smallest_group > 1 else returns.view(1, -1)
        return {"loss": 0.0, **mean_metrics(steps)} | {
            "reward": float(returns.mean()),
            "equal_reward_groups": float(losses.all_equal(compared).double().mean()),
            "completion_tokens": float(np.mean([len(sample.scored) for sample in samples])),
        }

    def _known(self, samples: Sequence[Sample], steps: list[list[int]]) -> _Known:
        """What this agent did not draw last is taken to come from its present weights."""
        sampled, drawn, moved, foreign = self._sampled, dict[int, Tensor](), False, False
        if sampled and sampled["temperature"] == self.temperature:
            moved = sampled["signature"] != self._adapter.lora.signature()
            found = ((i, sampled["logprobs"].get(samples[i].key)) for i in set(chain(*steps)))
            drawn = {i: logp.to(self.device) for i, logp in found if logp is not None}
            foreign = sampled.get("vllm", False)
        first, later = set(chain(*steps[:1])), set(chain(*steps[1:]))
        if not self._adapter.dropout:  # the first step's own pass gives these
            later -= first
        # In half precision, generation rounds so differently that GSPO would clip on it.
        exact = later if self._backbone.precise and not foreign else set()
        old = {i: logp for i, logp in drawn.items() if moved or i in exact}
        missing = sorted(later - set(old))
        scorer = self._scorer(temperature=self.temperature)
        computed = scorer.each(self._adapter.lora, [samples[i] for i in missing])
        old.update(zip(missing, computed, strict=True))
        return _Known(old, sampler=drawn if foreign and not moved else {})

    def _step(
        self,
        samples: Sequence[Sample],
        batch: np.ndarray,
        wanted: np.ndarray,
        credit: Credit,
        known: _Known,
    ) -> dict[str, float]:
        loss, scorer = self._loss, self._scorer(1, self.temperature)
        lengths = torch.tensor([len(samples[i].scored) for i in batch], device=self.device)
        weights = loss.weights(lengths, self._output_limit())[torch.from_numpy(wanted)]
        rows = batch[wanted].tolist()
        high = loss.reach * self.clip_coef if self.clip_high is None else self.clip_high
        clip, critic = (1 - self.clip_coef, 1 + high), credit.critic and credit.critic(rows)
        if self.beta and not self._is_at(self._reference):
            missing = [i for i in rows if i not in known.reference]
            found = scorer.each(self._reference, [samples[i] for i in missing])
            known.reference.update(zip(missing, found, strict=True))

        def terms(scored: Pass, part: slice) -> dict[str, Tensor]:
            with torch.set_grad_enabled(not self._liger):
                own, mask, logp = rows[part], scored.mask, scored.logp

            def laid_out(values: dict[int, Tensor], default: Tensor) -> Tensor:
                present = zip(own, default.detach(), mask, strict=True)
                return pad_sequence([values.setdefault(i, r[m]) for i, r, m in present], True)

            def total(tokens: Tensor) -> Tensor:
                return (tokens.masked_fill(~mask, 0).sum(1) * weights[part]).sum()

            advantages = scored.spread(self._tensor([credit.advantages[i] for i in own]))
            old, reference, correction = laid_out(known.old, logp), None, None
            metrics = dict(critic(scored, part)) if critic else {}
            if self.beta:
                reference = laid_out(known.reference, logp)
                metrics["kl"] = total(losses.kl(logp, reference))
            if known.sampler:
                gap = old - laid_out(dict(known.sampler), old)
                metrics["sampler_gap"] = gap.abs().sum() / lengths[torch.from_numpy(wanted)].sum()
                if self.vllm_importance_sampling_correction:
                    correction = gap.exp().clamp(max=self.vllm_importance_sampling_cap)
            if self._liger:
                parts = {"old": old, "reference": reference, "correction": correction}
                policy = self._liger.policy(
                    scored, loss, weights[part], advantages, clip, self.beta, **parts
                )
            else:
                tokens = loss.tokens(logp, old, advantages, mask, clip)
                policy = total(tokens if correction is None else correction * tokens)
                policy = policy + self.beta * metrics.get("kl", 0)
            return metrics | {"loss": policy + metrics.get("loss", 0)}

        metrics = self._update(scorer, [samples[i] for i in rows], terms)
        for values in (known.old, known.reference) if self._ranks.count > 1 else ():
            shared = self._ranks.joined((i, values[i].cpu()) for i in rows if i in values)
            values.update((i, logp.to(self.device)) for i, logp in shared)
        return metrics
