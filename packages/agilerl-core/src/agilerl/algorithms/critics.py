"""What DDPG, TD3 and SAC do with a critic's output, which is [batch, 1] or [batch, atoms].

One number is a value, and is learned by its squared error. Several are the logits of a distribution
of returns, learned by cross-entropy. Their range follows the rewards, and counts as 0 to 300, so
that nothing else depends on the rewards' scale.
"""

import torch
from torch import Tensor

from agilerl.algorithms.categorical import RewardStatistics, mean_atom, project, return_bounds
from agilerl.algorithms.hyperparameter import Hyperparameter
from agilerl.batch import Observation, ReplayBatch
from agilerl.engine.phase import Critic

_RANGE = 300
"""As wide as ordinary returns are, against which temperatures and penalties are weighed."""
_HEADROOM = 4
"""A policy that improves fast earns several times the replay's mean reward."""
_MARGIN = 0.05
"""On each side, as a share of the range. It leaves room for an entropy bonus."""

PESSIMISM = Hyperparameter(
    1.0, "The weight of the lower of the two critics in their target.", low=0, high=1
)
ONE_ATOM = Hyperparameter(1, "A critic's outputs: one value.", low=1, high=1, fixed=True)


class TwinCritics:
    critic_1: Critic
    critic_2: Critic
    critic_1_target: Critic
    critic_2_target: Critic


def value(output: Tensor) -> Tensor:
    """[batch]"""
    atoms = output.shape[1]
    return output[:, 0] if atoms == 1 else mean_atom(output.mT) * (_RANGE / (atoms - 1))


def step_reward(hp: RewardStatistics) -> Tensor:
    """The mean size of a reward."""
    return hp.mean_rewards.abs().sum().clamp(min=1e-6)


def belief(output: Tensor) -> Tensor:
    """The value itself, or the atoms' probabilities."""
    return output if output.shape[1] == 1 else output.mT.softmax(0).mT


def twin_belief(
    networks: TwinCritics, obs: Observation, action: Tensor, pessimism: Tensor
) -> Tensor:
    """The targets', with that weight on the lower, which curbs the actor's search for errors."""
    first, second = networks.critic_1_target(obs, action), networks.critic_2_target(obs, action)
    weight = torch.where(value(first) < value(second), pessimism, 1 - pessimism)
    return (weight * belief(first).mT + (1 - weight) * belief(second).mT).mT


def bellman(
    after: Tensor, batch: ReplayBatch, hp: RewardStatistics, bonus: Tensor | float = 0
) -> Tensor:
    """What a critic should believe, from the belief one window later, raised by `bonus`."""
    if (gaps := after.shape[1] - 1) == 0:
        return (batch.reward + batch.discount * (after[:, 0] + bonus))[:, None]
    low, high = return_bounds(hp, _HEADROOM)
    width = (high - low).clamp(min=1e-3)
    low, width = low - _MARGIN * width, (1 + 2 * _MARGIN) * width
    shift = (batch.reward + (batch.discount - 1) * low) / width + batch.discount * bonus / _RANGE
    return project(after.mT, gaps * shift, batch.discount).mT


def error(output: Tensor, wanted: Tensor) -> Tensor:
    """[batch]"""
    if output.shape[1] == 1:
        return (output - wanted)[:, 0] ** 2
    return -(wanted.mT * output.mT.log_softmax(0)).sum(0)


def twin_error(networks: TwinCritics, batch: ReplayBatch, wanted: Tensor) -> Tensor:
    first, second = (net(batch.obs, batch.action) for net in (networks.critic_1, networks.critic_2))
    return error(first, wanted) + error(second, wanted)
