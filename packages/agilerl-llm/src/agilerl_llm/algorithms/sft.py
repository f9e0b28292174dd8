"""Supervised fine-tuning, and the same on logged dialogues."""

from typing import ClassVar

from torch import Tensor

from agilerl.plugin_api import RLParameter
from agilerl_llm.algorithms.base import LLMAlgorithm, LossFn
from agilerl_llm.algorithms.supervised import SupervisedAlgorithm
from agilerl_llm.batch import DatasetBatch
from agilerl_llm.data.dialogues import DialogueLoader
from agilerl_llm.data.loaders import DataLoader, SFTLoader
from agilerl_llm.model.scoring import ForwardPass


class SFT(SupervisedAlgorithm):
    """Lowers the mean negative log-probability of the targets' tokens."""

    algo = "SFT"
    loaders: ClassVar[tuple[type[DataLoader], ...]] = (SFTLoader,)

    lr = LLMAlgorithm.lr.with_default(3e-4, search=RLParameter(5e-5, 2e-3, 0.5, 2))
    batch_size = LLMAlgorithm.batch_size.with_default(8, search=RLParameter(4, 32, 0.5, 2, int))

    def loss_fn(self, batch: DatasetBatch) -> LossFn:
        tokens = batch.scored_tokens
        if liger := self.liger:
            return lambda output, part: {"loss": liger.negative_logp(output) / tokens}
        return lambda output, part: {"loss": -output.logprobs.sum() / tokens}

    def score(self, batch: DatasetBatch) -> list[float]:
        found = self.scorer().per_sample(self.adapter.lora, batch.samples, self.policy_logprobs)
        return [float(logp.mean()) for logp in found]

    def policy_logprobs(self, output: ForwardPass) -> Tensor:
        """Under the policy that `act` decodes with."""
        return output.logprobs


class BC_LM(SFT):
    """Behaviour cloning: learns all of the assistant's turns, whatever they earned."""

    algo = "BC_LM"
    schedule = (16_384, 256)
    loaders = (DialogueLoader,)
