"""What DDPG, TD3 and SAC do with a critic's output, which is [batch, 1] or [batch, atoms].

One number is a value, and is learned by its squared error. Several are the logits of a distribution
of returns, learned by cross-entropy. Their range follows the rewards, and counts as 0 to 10, so
that nothing else depends on the rewards' scale.
"""

import torch
from torch import Tensor

from agilerl.algorithms.categorical import RewardStatistics, mean_atom, project, return_bounds
from agilerl.batch import Observation, ReplayBatch
from agilerl.engine.phase import Critic

_RANGE = 10
_HEADROOM = 4
"""A policy that improves fast earns several times the replay's mean reward."""
_MARGIN = 0.05
"""On each side, as a share of the range. It leaves room for an entropy bonus."""


class TwinCritics:
    critic_1: Critic
    critic_2: Critic
    critic_1_target: Critic
    critic_2_target: Critic


def value(output: Tensor) -> Tensor:
    """[batch]"""
    atoms = output.shape[1]
    return output[:, 0] if atoms == 1 else mean_atom(output.mT) * (_RANGE / (atoms - 1))


def twin_target(networks: TwinCritics, obs: Observation, action: Tensor) -> Tensor:
    """The output with the lower value, which curbs the actor's search for errors."""
    first, second = networks.critic_1_target(obs, action), networks.critic_2_target(obs, action)
    if first.shape[1] == 1:
        return first.minimum(second)
    return torch.where(value(first) < value(second), first.mT, second.mT).mT


def bellman(
    after: Tensor, batch: ReplayBatch, hp: RewardStatistics, bonus: Tensor | float = 0
) -> Tensor:
    """What a critic should give, from its target's output one window later, raised by `bonus`."""
    if (gaps := after.shape[1] - 1) == 0:
        return (batch.reward + batch.discount * (after[:, 0] + bonus))[:, None]
    low, high = return_bounds(hp, _HEADROOM)
    width = (high - low).clamp(min=1e-3)
    low, width = low - _MARGIN * width, (1 + 2 * _MARGIN) * width
    shift = (batch.reward + (batch.discount - 1) * low) / width + batch.discount * bonus / _RANGE
    return project(after.mT.softmax(0), gaps * shift, batch.discount).mT


def error(output: Tensor, wanted: Tensor) -> Tensor:
    """[batch]"""
    if output.shape[1] == 1:
        return (output - wanted)[:, 0] ** 2
    return -(wanted.mT * output.mT.log_softmax(0)).sum(0)


def twin_error(networks: TwinCritics, batch: ReplayBatch, wanted: Tensor) -> Tensor:
    first, second = (net(batch.obs, batch.action) for net in (networks.critic_1, networks.critic_2))
    return error(first, wanted) + error(second, wanted)
