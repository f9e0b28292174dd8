"""The losses, as pure functions. Tokens are [completions, length], with `mask` true where real.

Each returns one term for each completion or pair. A batch's loss is their weighted sum, with
weights from the whole batch, so that micro-batches add up to exactly the same.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

_SMALLEST_DEVIATION = 1e-4


def group_advantages(rewards: Tensor, scaled: bool, unscored: Tensor | None = None) -> Tensor:
    """[prompts, completions]. A group of equal rewards gets exactly zero. Those that are
    `unscored` stand at their group's mean, and do not count in its deviation.
    """
    rewards = rewards.double()
    advantages = rewards - rewards.mean(1, keepdim=True)
    if scaled:
        deviation, size = rewards.std(1, keepdim=True), rewards.shape[1]
        if unscored is not None:
            deviation *= (
                (size - 1) / (size - 1 - unscored.sum(1, keepdim=True)).clamp(min=1)
            ).sqrt()
        advantages = advantages / (deviation + _SMALLEST_DEVIATION)
    return advantages.masked_fill(all_equal(rewards)[:, None], 0).float()


def all_equal(rewards: Tensor) -> Tensor:
    return rewards.amax(1) == rewards.amin(1)


def generalised_advantages(
    rewards: np.ndarray, values: np.ndarray, discounts: np.ndarray, trace: float
) -> np.ndarray:
    """GAE over one episode's decisions. `discounts` come after each, and nothing after the last."""
    advantages = rewards + discounts * np.append(values[1:], 0) - values
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += discounts[t] * trace * advantages[t + 1]
    return advantages


def token_rewards(
    turns: np.ndarray, rewards: np.ndarray, gamma: float
) -> tuple[np.ndarray, np.ndarray]:
    """From each token's turn and each turn's reward, to each token's reward and the discount
    after it. Both fall on a turn's last token.
    """
    last = np.diff(turns, append=len(rewards)) > 0
    discounts = np.where(last, gamma, 1.0)
    discounts[-1:] = 0
    return np.where(last, rewards[turns], 0), discounts


def whitened(episodes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """To mean 0 and deviation 1 over all of them. If all are equal they become exactly zero."""
    every = np.concatenate(episodes)
    if not len(every) or every.min() == every.max():
        return list(map(np.zeros_like, episodes))
    return [
        (values - every.mean()) / (every.std(ddof=1) + _SMALLEST_DEVIATION) for values in episodes
    ]


def clipped(
    logp: Tensor, old: Tensor, advantage: Tensor, mask: Tensor, clip: tuple[float, float]
) -> Tensor:
    """PPO's objective, token by token."""
    ratio = (logp - old).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(*clip) * advantage)


def clipped_sequence(
    logp: Tensor, old: Tensor, advantage: Tensor, mask: Tensor, clip: tuple[float, float]
) -> Tensor:
    """GSPO: every token has the geometric mean of its completion's ratios."""
    means = ((part * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True) for part in (logp, old))
    return clipped(next(means), next(means), advantage, mask, clip).expand_as(logp)


def capped_weight(
    logp: Tensor, old: Tensor, advantage: Tensor, mask: Tensor, clip: tuple[float, float]
) -> Tensor:
    """CISPO: the ratio only weights the policy gradient, so no token's gradient is cut off."""
    return -(logp - old).exp().clamp(max=clip[1]).detach() * advantage * logp


def kl(logp: Tensor, reference: Tensor) -> Tensor:
    """An unbiased estimate from sampled tokens that is never negative."""
    difference = reference - logp
    return difference.expm1() - difference


def below_the_mean(tokens: Tensor, mask: Tensor) -> Tensor:
    """How far each token's value lies below the mean of its completion's."""
    own = tokens.masked_fill(~mask, 0)
    return own.sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1) - own


def per_completion(lengths: Tensor, limit: int) -> Tensor:
    return 1 / (len(lengths) * lengths)


def per_token(lengths: Tensor, limit: int) -> Tensor:
    return (1 / lengths.sum()).expand_as(lengths)


def per_limit(lengths: Tensor, limit: int) -> Tensor:
    return torch.full(lengths.shape, 1 / (len(lengths) * limit), device=lengths.device)


@dataclass(frozen=True)
class PolicyLoss:
    tokens: Callable[[Tensor, Tensor, Tensor, Tensor, tuple[float, float]], Tensor]
    weights: Callable[[Tensor, int], Tensor]
    """Of each completion's tokens, from all their lengths and the most that one could have."""
    scaled: bool = True
    """Whether advantages are divided by their group's deviation."""
    clip_high_factor: float = 1.0
    """The upper clip as a multiple of the lower one, unless it is given."""


POLICY_LOSSES = {
    "grpo": PolicyLoss(clipped, per_completion),
    "dr_grpo": PolicyLoss(clipped, per_limit, scaled=False),
    "dapo": PolicyLoss(clipped, per_token, clip_high_factor=1.4),
    "gspo": PolicyLoss(clipped_sequence, per_completion),
    "cispo": PolicyLoss(capped_weight, per_token),
}
PPO_LOSS = PolicyLoss(clipped, per_token)


@dataclass(frozen=True)
class Objective:
    """The hyperparameters of the policy loss."""

    loss: PolicyLoss
    clip: tuple[float, float]
    """The lowest and the highest ratio."""
    beta: float = 0.0
    """The weight of the KL term."""


@dataclass(frozen=True)
class PolicyInputs:
    """One micro-batch. All but `weights` are [completions, length]."""

    mask: Tensor
    weights: Tensor  # [completions]
    advantages: Tensor
    old_logp: Tensor | None = None
    """Under the policy that sampled. None is the present policy."""
    reference_logp: Tensor | None = None
    correction: Tensor | None = None
    """Importance weights, for a sampler whose probabilities differ from the trainer's."""

    def total(self, tokens: Tensor) -> Tensor:
        """The micro-batch's share of the batch's loss, from a term for each token."""
        return (tokens.masked_fill(~self.mask, 0).sum(1) * self.weights).sum()


def policy_loss(
    logp: Tensor, batch: PolicyInputs, objective: Objective, kl: Tensor | int
) -> Tensor:
    """`kl` is the micro-batch's share of the KL term."""
    old = logp.detach() if batch.old_logp is None else batch.old_logp
    tokens = objective.loss.tokens(logp, old, batch.advantages, batch.mask, objective.clip)
    if batch.correction is not None:
        tokens = batch.correction * tokens
    return batch.total(tokens) + objective.beta * kl


def expectile(excess: Tensor, tau: float) -> Tensor:
    """A squared error weighted by `tau` where the target is above, and else by the rest."""
    return torch.where(excess > 0, tau, 1 - tau) * excess.square()


def margins(gains: Tensor) -> Tensor:
    """How much more the policy has raised each chosen response than the rejected one after it."""
    return gains[0::2] - gains[1::2]


def dpo(margin: Tensor, beta: float) -> Tensor:
    return -logsigmoid(beta * margin)
