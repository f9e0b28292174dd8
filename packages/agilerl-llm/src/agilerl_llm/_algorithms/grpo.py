"""Group-relative policy optimisation (Shao et al., 2024), and the losses that grew from it."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agilerl.algorithms.core.registry import RLParameter
from agilerl.plugin_api import Hyperparameter, UsageError
from agilerl.protocols import State
from agilerl_llm import _losses
from agilerl_llm._algorithms._base import LLMAlgorithm, mean_metrics
from agilerl_llm._algorithms._tensors import as_tensors, prompt_tokens, rollout_of
from agilerl_llm._data._gyms import ReasoningGym
from agilerl_llm._data._rows import Row
from agilerl_llm._model._sampling import Sampling
from agilerl_llm._model._scoring import Sample, scored_mask

__all__ = ["CISPO", "GRPO", "GSPO"]

_SHOWN_CHARACTERS = 2000


class GRPO(LLMAlgorithm):
    """Samples a group of completions for each prompt, and favours those above the group's mean."""

    algo = "GRPO"
    _gym = ReasoningGym
    _sampled: State | None = None
    """Of the last sampling: `temperature`, a `signature` of the weights, and `logprobs` by key."""

    loss_type = Hyperparameter("grpo", "The loss.", words=tuple(_losses.POLICY_LOSSES))
    group_size = Hyperparameter(8, "Completions for each prompt.", low=2, high=4096)
    beta = Hyperparameter(0.0, "The weight of the KL term to the reference.", low=0)
    clip_coef = Hyperparameter(0.2, "How far a ratio may move from 1.", low=0)
    clip_high = Hyperparameter[float | None](
        None, "The same upwards. If unset, clip_coef; 1.4 times it for dapo.", low=0
    )
    temperature = Hyperparameter(
        1.0, "Of sampling, and of the policy in the loss.", above=0, search=RLParameter(0.6, 1.2)
    )
    top_p = Hyperparameter(1.0, "Sample among the likeliest that add up to this.", above=0, high=1)
    top_k = Hyperparameter(0, "Sample among this many. 0 is all.", low=0)
    min_p = Hyperparameter(
        0.0, "Leave out tokens this much less likely than the best.", low=0, high=1
    )
    repetition_penalty = Hyperparameter(
        1.0, "Above 1, tokens already seen are less likely.", above=0
    )
    min_output_tokens = Hyperparameter(0, "The end token is withheld for this long.", low=0)

    def get_action(
        self, prompts: Sequence[Mapping[str, Any]], training: bool = True
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For each prompt, [group, length] tokens of prompt and completion, and a mask that is one
        shorter and true where the next token is the completion's. Out of training, one greedy row.
        """
        tokens, end, context = prompt_tokens(prompts)
        training = training and self.training
        count, rng = (self.group_size, self.rng) if training else (1, None)
        groups = self._generate(tokens, count, rng, end, context)
        samples = [
            [Sample.after(p, c.tokens) for c in g] for p, g in zip(tokens, groups, strict=True)
        ]
        if training:
            pairs = zip(chain(*samples), chain(*groups), strict=True)
            self._sampled = {
                "temperature": self.temperature,
                "signature": self._adapter.lora.signature(),
                "logprobs": {sample.key: c.logprobs.cpu() for sample, c in pairs},
            }
        pad = next((t for t in (self.pad_token_id, end) if t is not None), None)
        return as_tensors(samples, pad, self.device)

    def learn(self, experiences: Sequence[Any]) -> dict[str, float]:
        """Takes `(completion_ids, action_masks, rewards)`, with rewards as [prompts, group]."""
        samples, rewards = rollout_of(experiences, self._context())
        self._check_tokens(sample.tokens for sample in samples)
        scaled = _losses.POLICY_LOSSES[self.loss_type].scaled
        advantages = _losses.group_advantages(rewards, scaled).flatten().to(self.device)
        # Without a KL term, a completion whose advantage is zero adds nothing to any loss.
        wanted = np.array([len(sample.scored) > 0 for sample in samples])
        wanted &= bool(self.beta) | (advantages != 0).cpu().numpy()
        batches = list(self._minibatches(len(samples), self.batch_size, rewards.shape[1]))
        batches = [batch for batch in batches if wanted[batch].any()]
        old = self._old_logprobs(samples, [batch[wanted[batch]].tolist() for batch in batches])
        reference: dict[int, Tensor] = {}
        steps = [self._step(samples, b, wanted[b], advantages, old, reference) for b in batches]
        return {"loss": 0.0, **mean_metrics(steps)} | {
            "reward": float(rewards.mean()),
            "equal_reward_groups": float(_losses.all_equal(rewards).double().mean()),
            "completion_tokens": float(np.mean([len(sample.scored) for sample in samples])),
        }

    def _old_logprobs(self, samples: Sequence[Sample], steps: list[list[int]]) -> dict[int, Tensor]:
        """For the samples that meet other weights than drew them.

        What this agent did not draw last is taken to come from its present weights.
        """
        sampled, drawn, moved = self._sampled, dict[str, Tensor](), False
        if sampled and sampled["temperature"] == self.temperature:
            moved = sampled["signature"] != self._adapter.lora.signature()
            # In half precision, generation rounds so differently that GSPO would clip on it.
            drawn = sampled["logprobs"] if moved or self._backbone.precise else {}
        first, later = set(chain(*steps[:1])), set(chain(*steps[1:]))
        if not self._adapter.dropout:  # the first step's own pass gives these
            later -= first
        keys = {i: samples[i].key for i in (first | later if moved else later)}
        old = {i: drawn[key].to(self.device) for i, key in keys.items() if key in drawn}
        missing = sorted(later - set(old))
        scorer = self._scorer(temperature=self.temperature)
        computed = scorer.each(self._adapter.lora, [samples[i] for i in missing])
        return old | dict(zip(missing, computed, strict=True))

    def _step(
        self,
        samples: Sequence[Sample],
        batch: np.ndarray,
        wanted: np.ndarray,
        advantages: Tensor,
        old: dict[int, Tensor],
        reference: dict[int, Tensor],
    ) -> dict[str, float]:
        """`old` and `reference` lack only what this step's pass gives, and keep that."""
        loss, scorer = _losses.POLICY_LOSSES[self.loss_type], self._scorer(1, self.temperature)
        lengths = torch.tensor([len(samples[i].scored) for i in batch], device=self.device)
        weights = loss.weights(lengths, self._output_limit())[torch.from_numpy(wanted)]
        rows = batch[wanted].tolist()
        high = loss.reach * self.clip_coef if self.clip_high is None else self.clip_high
        if self.beta and not self._is_at(self._reference):
            missing = [i for i in rows if i not in reference]
            found = scorer.each(self._reference, [samples[i] for i in missing])
            reference.update(zip(missing, found, strict=True))

        def terms(logp: Tensor, part: slice) -> dict[str, Tensor]:
            own = rows[part]
            mask = scored_mask([samples[i] for i in own], self.device)

            def known(values: dict[int, Tensor]) -> Tensor:
                present = zip(own, logp.detach(), mask, strict=True)
                return pad_sequence([values.setdefault(i, r[m]) for i, r, m in present], True)

            def total(tokens: Tensor) -> Tensor:
                return (tokens.masked_fill(~mask, 0).sum(1) * weights[part]).sum()

            clip = (1 - self.clip_coef, 1 + high)
            policy = total(loss.tokens(logp, known(old), advantages[own, None], mask, clip))
            if not self.beta:
                return {"loss": policy}
            kl = total(_losses.kl(logp, known(reference)))
            return {"loss": policy + self.beta * kl, "kl": kl}

        return self._update(scorer, [samples[i] for i in rows], terms)

    def state_dict(self) -> State:
        return super().state_dict() | {"sampled": self._sampled}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._sampled = state["sampled"]

    def _sampling(self, end_tokens: set[int]) -> Sampling:
        if self.min_output_tokens > self._output_limit():
            raise UsageError("min_output_tokens is above max_output_tokens.")
        filters = self.top_k, self.top_p, self.min_p, self.repetition_penalty
        return Sampling(end_tokens, self.temperature, *filters, self.min_output_tokens)

    def _rows_per_step(self) -> int:
        return max(1, self.batch_size // self.group_size)

    def _practise(self, gym: ReasoningGym, rows: Sequence[Row]) -> dict[str, Any]:
        ids, masks = self.get_action(gym._batch(rows))
        texts, rewards = gym._mark(rows, ids)
        samples = [
            {
                "prompt": rows[-1].text[-_SHOWN_CHARACTERS:],
                "completion": texts[-1][i][:_SHOWN_CHARACTERS],
                "reward": float(rewards[-1, i]),
            }
            for i in sorted({int(rewards[-1].argmax()), int(rewards[-1].argmin())})
        ]
        metrics, self._sampled = self.learn((ids, masks, rewards)), None
        return metrics | {"samples": samples, "rewards": rewards}

    def _judge(self, gym: ReasoningGym, rows: Sequence[Row]) -> list[float]:
        ids, _ = self.get_action(gym._batch(rows), training=False)
        return gym._mark(rows, ids)[1][:, 0].tolist()


class GSPO(GRPO):
    """Clips each completion's ratio as a whole (Zheng et al., 2025)."""

    algo = "GSPO"
    loss_type = GRPO.loss_type.with_default("gspo")
    clip_coef = GRPO.clip_coef.with_default(3e-4)


class CISPO(GRPO):
    """Caps the ratio at 1 + `clip_coef`, and uses it only as a weight (MiniMax, 2025)."""

    algo = "CISPO"
    loss_type = GRPO.loss_type.with_default("cispo")
    clip_coef = GRPO.clip_coef.with_default(4.0)
