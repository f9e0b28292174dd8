"""Group-relative policy optimisation (Shao et al., 2024), and the losses that grew from it."""

import numpy as np

from agilerl.plugin_api import Hyperparameter
from agilerl_llm import losses
from agilerl_llm.algorithms.policy_gradient import Advantages, PolicyGradient
from agilerl_llm.batch import RolloutBatch


class GRPO(PolicyGradient):
    """Samples a group of completions for each prompt, and favours those above the group's mean."""

    algo = "GRPO"
    min_group_size = 2

    loss_type = Hyperparameter("grpo", "The loss.", words=tuple(losses.POLICY_LOSSES))
    group_size = PolicyGradient.group_size.with_default(8, low=min_group_size)
    adv_norm = Hyperparameter(
        "auto",
        "Whether advantages are divided by their deviation. auto: unless dr_grpo.",
        words=("auto", "mean_std", "mean_only"),
    )
    use_kl_advantage_shaping = Hyperparameter(False, "Put the KL term into the advantages.")

    @property
    def loss(self) -> losses.PolicyLoss:
        return losses.POLICY_LOSSES[self.loss_type]

    @property
    def shapes_by_kl(self) -> bool:
        return self.use_kl_advantage_shaping

    def advantages(self, batch: RolloutBatch) -> Advantages:
        scaled = self.loss.scaled if self.adv_norm == "auto" else self.adv_norm == "mean_std"
        advantages = (
            losses.group_advantages(batch.returns, scaled, batch.unscored).flatten().tolist()
        )
        lengths = [len(sample.scored) for sample in batch.samples]
        return Advantages(list(map(np.full, lengths, advantages)))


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
