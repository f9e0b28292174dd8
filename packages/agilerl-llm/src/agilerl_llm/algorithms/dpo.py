"""Direct preference optimisation (Rafailov et al., 2023)."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from agilerl.plugin_api import Hyperparameter, RLParameter
from agilerl_llm import losses
from agilerl_llm.algorithms.base import LLMAlgorithm, Terms
from agilerl_llm.algorithms.tensors import responses_of
from agilerl_llm.data.gyms import PreferenceGym
from agilerl_llm.model.scoring import Pass, Sample

__all__ = ["DPO"]

_ROUNDING = 1e-4


class DPO(LLMAlgorithm):
    """Raises each chosen response over the rejected one, relative to the reference."""

    algo = "DPO"
    _gyms = (PreferenceGym,)

    lr = LLMAlgorithm.lr.with_default(5e-5, search=RLParameter(5e-6, 3e-4, 0.5, 2))
    beta = Hyperparameter(
        0.1, "Larger keeps nearer the reference.", above=0, search=RLParameter(0.02, 0.5, 0.5, 2)
    )
    nll_alpha = Hyperparameter(0.0, "The weight of SFT's loss on the chosen response.", low=0)

    def learn(self, batch: Mapping[str, Any], training: bool = True) -> dict[str, float]:
        """Takes a batch of `PreferenceGym`. Out of training it only measures."""
        samples = self._samples(batch)
        self._note_format(batch, training)
        return self._fit(samples, lambda rows: self._terms([samples[i] for i in rows]), training, 2)

    def _samples(self, batch: Mapping[str, Any]) -> list[Sample]:
        """They alternate: chosen, rejected."""
        return responses_of(batch, PreferenceGym._prefixes, self._context(), self._ranks)

    def _terms(self, samples: Sequence[Sample]) -> Terms:
        scorer, pairs, liger = self._scorer(unit=2), len(samples) // 2, self._liger
        nll_weight = self.nll_alpha * pairs / sum(len(sample.scored) for sample in samples[::2])
        frozen = None
        if not self._is_at(self._reference):
            if liger:  # it takes the reference's features, not its log-probabilities
                frozen = scorer.each(self._reference, samples, lambda scored: scored.features)
            else:
                frozen = scorer.remembered(self._reference, samples)

        def terms(scored: Pass, part: slice) -> dict[str, Tensor]:
            own = scored.features if liger else scored.logprobs
            reference = torch.cat(frozen[part]) if frozen else own.detach()
            if liger:
                loss, gains = liger.preference(scored, reference, self.beta, nll_weight)
            else:
                gains = scored.spread(own - reference).sum(1)
                loss = losses.dpo(losses.margins(gains), self.beta).sum()
                loss = loss - nll_weight * scored.logp[::2].sum()
            return {
                "loss": loss / pairs,
                "accuracy": _correct(losses.margins(gains)).sum() / pairs,
                "chosen_reward": self.beta * gains[0::2].sum() / pairs,
                "rejected_reward": self.beta * gains[1::2].sum() / pairs,
            }

        return terms

    def _judge(self, batch: Mapping[str, Any]) -> list[float]:
        """Against the policy that it started from, so that all members have the same measure."""
        samples, scorer, lora = self._samples(batch), self._scorer(unit=2), self._adapter.lora
        if lora.equals(self._start):
            return [0.5] * (len(samples) // 2)
        pairs = zip(
            scorer.each(lora, samples), scorer.remembered(self._start, samples), strict=True
        )
        gains = torch.stack([(own - start).sum() for own, start in pairs])
        return _correct(losses.margins(gains)).tolist()


def _correct(margin: Tensor) -> Tensor:
    """A tie, to within rounding, counts a half. NaN stays NaN."""
    sides = margin.detach().sign() * (margin.abs() > _ROUNDING)
    return torch.where(margin.isnan(), margin.detach(), (sides + 1) / 2)
