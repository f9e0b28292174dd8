"""Direct preference optimisation (Rafailov et al., 2023)."""

import torch
from torch import Tensor

from agilerl.plugin_api import Hyperparameter, RLParameter
from agilerl_llm import losses
from agilerl_llm.algorithms.base import LLMAlgorithm, LossFn
from agilerl_llm.algorithms.supervised import SupervisedAlgorithm
from agilerl_llm.batch import DatasetBatch
from agilerl_llm.data.loaders import PreferenceLoader
from agilerl_llm.model.scoring import ForwardPass

_ROUNDING = 1e-4


class DPO(SupervisedAlgorithm):
    """Raises each chosen response over the rejected one, relative to the reference."""

    algo = "DPO"
    loaders = (PreferenceLoader,)
    samples_per_row = 2

    lr = LLMAlgorithm.lr.with_default(5e-5, search=RLParameter(5e-6, 3e-4, 0.5, 2))
    beta = Hyperparameter(
        0.1, "Larger keeps nearer the reference.", above=0, search=RLParameter(0.02, 0.5, 0.5, 2)
    )
    nll_alpha = Hyperparameter(0.0, "The weight of SFT's loss on the chosen response.", low=0)

    def loss_fn(self, batch: DatasetBatch) -> LossFn:
        samples, scorer, liger = batch.samples, self.scorer(self.samples_per_row), self.liger
        pairs = len(samples) // 2
        nll_weight = self.nll_alpha * pairs / sum(len(sample.scored) for sample in samples[::2])
        if self.is_at_reference():
            frozen = None
        elif liger:  # it takes the reference's features, not its log-probabilities
            frozen = scorer.per_sample(self.reference_lora, samples, lambda output: output.features)
        else:
            frozen = scorer.cached_logprobs(self.reference_lora, samples)

        def loss_fn(output: ForwardPass, part: slice) -> dict[str, Tensor]:
            policy = output.features if liger else output.logprobs
            reference = torch.cat(frozen[part]) if frozen else policy.detach()
            if liger:
                loss, gains = liger.preference(output, reference, self.beta, nll_weight)
            else:
                gains = output.pad(policy - reference).sum(1)  # [samples]
                loss = losses.dpo(losses.margins(gains), self.beta).sum()
                loss = loss - nll_weight * output.logp[::2].sum()
            return {
                "loss": loss / pairs,
                "accuracy": _correct(losses.margins(gains)).sum() / pairs,
                "chosen_reward": self.beta * gains[0::2].sum() / pairs,
                "rejected_reward": self.beta * gains[1::2].sum() / pairs,
            }

        return loss_fn

    def score(self, batch: DatasetBatch) -> list[float]:
        """Against the policy that it started from, so that all members have the same measure."""
        samples, scorer, lora = batch.samples, self.scorer(self.samples_per_row), self.adapter.lora
        if lora.equals(self.initial_lora):
            return [0.5] * (len(samples) // 2)
        now = scorer.per_sample(lora, samples)
        before = scorer.cached_logprobs(self.initial_lora, samples)
        gains = torch.stack([(a - b).sum() for a, b in zip(now, before, strict=True)])
        return _correct(losses.margins(gains)).tolist()


def _correct(margin: Tensor) -> Tensor:
    """A tie, to within rounding, counts a half. NaN stays NaN."""
    sides = margin.detach().sign() * (margin.abs() > _ROUNDING)
    return torch.where(margin.isnan(), margin.detach(), (sides + 1) / 2)
