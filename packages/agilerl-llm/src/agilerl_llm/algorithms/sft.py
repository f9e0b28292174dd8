"""Supervised fine-tuning."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from agilerl.plugin_api import RLParameter
from agilerl_llm.algorithms.base import LLMAlgorithm, Terms
from agilerl_llm.algorithms.tensors import responses_of
from agilerl_llm.data.dealing import Gym
from agilerl_llm.data.gyms import SFTGym
from agilerl_llm.model.scoring import Pass, Sample

__all__ = ["SFT"]


class SFT(LLMAlgorithm):
    """Lowers the mean negative log-probability of the targets' tokens."""

    algo = "SFT"
    _gyms: ClassVar[tuple[type[Gym], ...]] = (SFTGym,)

    lr = LLMAlgorithm.lr.with_default(3e-4, search=RLParameter(5e-5, 2e-3, 0.5, 2))
    batch_size = LLMAlgorithm.batch_size.with_default(8, search=RLParameter(4, 32, 0.5, 2, int))

    def learn(self, batch: Mapping[str, Any], training: bool = True) -> dict[str, float]:
        """Takes a batch of its gym. Out of training it only measures."""
        samples = self._samples(batch)
        self._note_format(batch, training)
        return self._fit(samples, lambda rows: self._terms([samples[i] for i in rows]), training)

    def _samples(self, batch: Mapping[str, Any]) -> list[Sample]:
        return responses_of(batch, SFTGym._prefixes, self._context(), self._ranks)

    def _terms(self, samples: Sequence[Sample]) -> Terms:
        tokens = sum(len(sample.scored) for sample in samples)
        if liger := self._liger:
            return lambda scored, part: {"loss": liger.negative_logp(scored) / tokens}
        return lambda scored, part: {"loss": -scored.logprobs.sum() / tokens}

    def _judge(self, batch: Mapping[str, Any]) -> list[float]:
        found = self._scorer().each(self._adapter.lora, self._samples(batch), self._logprobs)
        return [float(logp.mean()) for logp in found]

    def _logprobs(self, scored: Pass) -> Tensor:
        return scored.logprobs
