"""Returns as distributions over evenly spaced atoms (Bellemare et al., 2017).

Tensors here are [atoms, batch]: the samples' axis is the long one, and is vectorised.
"""

import torch
from torch import Tensor

from agilerl.algorithms.hyperparameter import AsTensors


class RewardStatistics(AsTensors):
    """What a loss's `hp` knows of the rewards so far. They are rescaled, like a batch's."""

    gamma: Tensor
    reward_scale: Tensor
    mean_rewards: Tensor
    """The mean cost and the mean gain of a step: [negative, positive]."""
    extreme_rewards: Tensor
    """[lowest, highest]"""
    termination_rate: Tensor


def return_bounds(hp: RewardStatistics, headroom: float) -> Tensor:
    """[lowest, highest]: the extreme reward once, then `headroom` times the mean for a horizon."""
    horizon = 1 / (1 - hp.gamma).maximum(hp.termination_rate / 10).clamp(min=1e-3)
    steady = (headroom * hp.mean_rewards).clamp(*hp.extreme_rewards)
    return hp.extreme_rewards + steady * (horizon - 1)


def _atoms(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device).float()[:, None]


def mean_atom(logits: Tensor) -> Tensor:
    """The expected value, counted in atoms from the lowest."""
    return (logits.softmax(0) * _atoms(logits)).sum(0)


def project(p: Tensor, shift: Tensor, discount: Tensor) -> Tensor:
    """Move atom i to `shift + discount * i`, and split its mass between its new neighbours."""
    moved = (shift + discount * _atoms(p)).clamp(0, len(p) - 1)
    return (p * (1 - (moved - _atoms(p)[:, None]).abs()).relu()).sum(1)
