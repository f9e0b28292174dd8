"""Direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from agilerl.algorithms.core.registry import RLParameter
from agilerl.plugin_api import Hyperparameter
from agilerl_llm import _losses
from agilerl_llm._algorithms._base import LLMAlgorithm, Terms, mean_metrics
from agilerl_llm._algorithms._tensors import responses_of
from agilerl_llm._data._gyms import PreferenceGym
from agilerl_llm._data._rows import Row
from agilerl_llm._model._scoring import Sample

__all__ = ["DPO"]

_ROUNDING = 1e-4


class DPO(LLMAlgorithm):
    """Raises each chosen response over the rejected one, relative to the reference."""

    algo = "DPO"
    _gym = PreferenceGym

    lr = LLMAlgorithm.lr.with_default(5e-5, search=RLParameter(5e-6, 3e-4, 0.5, 2))
    beta = Hyperparameter(
        0.1, "Larger keeps nearer the reference.", above=0, search=RLParameter(0.02, 0.5, 0.5, 2)
    )
    nll_alpha = Hyperparameter(0.0, "The weight of SFT's loss on the chosen response.", low=0)

    def learn(self, batch: Mapping[str, Any], training: bool = True) -> dict[str, float]:
        """Takes a batch of `PreferenceGym`. Out of training it only measures."""
        samples = responses_of(batch, PreferenceGym._prefixes, self._context())
        self._check_tokens(sample.tokens for sample in samples)
        scorer = self._scorer(unit=2)
        if not training:
            return self._measure(scorer, samples, self._terms(samples))
        steps = []
        for rows in self._minibatches(len(samples) // 2, self.batch_size):
            pairs = [samples[2 * row + side] for row in rows for side in (0, 1)]
            steps.append(self._update(scorer, pairs, self._terms(pairs)))
        return mean_metrics(steps)

    def _terms(self, samples: Sequence[Sample]) -> Terms:
        """`samples` alternate: chosen, rejected."""
        scorer, pairs = self._scorer(unit=2), len(samples) // 2
        chosen_tokens = sum(len(sample.scored) for sample in samples[::2])
        known = {}
        if not self._is_at(self._reference):
            parts = scorer.passes(samples)
            known = {
                part.start: scorer.remembered(self._reference, samples[part]) for part in parts
            }

        def terms(logp: Tensor, part: slice) -> dict[str, Tensor]:
            reference = known.get(part.start, logp.detach())
            margin = _losses.margins(logp, reference)
            loss = _losses.dpo(margin, self.beta).sum() / pairs
            gains = self.beta * (logp - reference).detach().sum(1) / pairs
            return {
                "loss": loss - self.nll_alpha * logp[::2].sum() / chosen_tokens,
                "accuracy": _correct(margin).sum() / pairs,
                "chosen_reward": gains[0::2].sum(),
                "rejected_reward": gains[1::2].sum(),
            }

        return terms

    def _judge(self, gym: PreferenceGym, rows: Sequence[Row]) -> list[float]:
        """Against the policy that it started from, so that all members have the same measure."""
        samples = responses_of(gym._batch(rows), gym._prefixes, self._context())
        scorer, lora = self._scorer(unit=2), self._adapter.lora
        if lora.equals(self._start):
            return [0.5] * (len(samples) // 2)
        parts = (samples[part] for part in scorer.passes(samples))
        margins = [
            _losses.margins(scorer(lora, p), scorer.remembered(self._start, p)) for p in parts
        ]
        return _correct(torch.cat(margins)).tolist()


def _correct(margin: Tensor) -> Tensor:
    """A tie, to within rounding, counts a half. NaN stays NaN."""
    sides = margin.detach().sign() * (margin.abs() > _ROUNDING)
    return torch.where(margin.isnan(), margin.detach(), (sides + 1) / 2)
