"""Supervised fine-tuning."""

from collections.abc import Mapping, Sequence
from typing import Any

from agilerl.algorithms.core.registry import RLParameter
from agilerl_llm._algorithms._base import LLMAlgorithm, Terms, mean_metrics
from agilerl_llm._algorithms._tensors import responses_of
from agilerl_llm._data._gyms import SFTGym
from agilerl_llm._data._rows import Row
from agilerl_llm._model._scoring import Sample

__all__ = ["SFT"]


class SFT(LLMAlgorithm):
    """Lowers the mean negative log-probability of the targets' tokens."""

    algo = "SFT"
    _gym = SFTGym

    lr = LLMAlgorithm.lr.with_default(3e-4, search=RLParameter(5e-5, 2e-3, 0.5, 2))
    batch_size = LLMAlgorithm.batch_size.with_default(8, search=RLParameter(4, 32, 0.5, 2, int))

    def learn(self, batch: Mapping[str, Any], training: bool = True) -> dict[str, float]:
        """Takes a batch of `SFTGym`. Out of training it only measures."""
        samples = responses_of(batch, SFTGym._prefixes, self._context())
        self._check_tokens(sample.tokens for sample in samples)
        if not training:
            return self._measure(self._scorer(), samples, _terms(samples))
        batches = (
            [samples[i] for i in rows] for rows in self._minibatches(len(samples), self.batch_size)
        )
        return mean_metrics(self._update(self._scorer(), part, _terms(part)) for part in batches)

    def _judge(self, gym: SFTGym, rows: Sequence[Row]) -> list[float]:
        samples = responses_of(gym._batch(rows), gym._prefixes, self._context())
        return [float(logp.mean()) for logp in self._scorer().each(self._adapter.lora, samples)]


def _terms(samples: Sequence[Sample]) -> Terms:
    tokens = sum(len(sample.scored) for sample in samples)
    return lambda logp, part: {"loss": -logp.sum() / tokens}
