"""Implicit Q-learning (Kostrikov et al., 2022), which never values an action outside its dataset.

A state's value is an upper expectile of its logged actions' values. The actor imitates each action
by how far it lies above that.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from agilerl.algorithms import recipes
from agilerl.algorithms.categorical import RewardStatistics
from agilerl.algorithms.critics import ONE_ATOM, TwinCritics, step_reward, twin_error, value
from agilerl.algorithms.ddpg import DDPG
from agilerl.algorithms.hyperparameter import Hyperparameter
from agilerl.batch import ReplayBatch
from agilerl.engine.phase import Network, Phase
from agilerl.hpo.ranges import RLParameter

__all__ = ["IQL"]

_CRITICS = ("critic_1", "critic_2")
_LARGEST_WEIGHT = 100


class Networks(TwinCritics):
    actor: Network
    critic_state: Network
    """A state's value."""


def advantage(networks: Networks, batch: ReplayBatch) -> Tensor:
    with torch.no_grad():
        first = networks.critic_1_target(batch.obs, batch.action)
        second = networks.critic_2_target(batch.obs, batch.action)
    return value(first).minimum(value(second)) - value(networks.critic_state(batch.obs))


def critic_loss(networks: Networks, batch: ReplayBatch, hp: Hyperparameters) -> Tensor:
    with torch.no_grad():
        wanted = batch.reward + batch.discount * value(networks.critic_state(batch.next_obs))
    gap = advantage(networks, batch)
    expectile = torch.where(gap > 0, hp.expectile, 1 - hp.expectile) * gap**2
    return twin_error(networks, batch, wanted[:, None]) + expectile


def actor_loss(networks: Networks, batch: ReplayBatch, hp: Hyperparameters) -> Tensor:
    with torch.no_grad():
        exponent = hp.beta * advantage(networks, batch) / step_reward(hp)
        weight = exponent.clamp(max=math.log(_LARGEST_WEIGHT)).exp()
    return weight * ((networks.actor(batch.obs) - batch.action) ** 2).sum(1)


class IQL(DDPG):
    """For a dataset with Box actions."""

    algo = "IQL"
    phases = (
        Phase(
            "critic_loss", (*_CRITICS, "critic_state"), critic_loss, "lr_critic", targets=_CRITICS
        ),
        Phase("actor_loss", ("actor",), actor_loss, "lr_actor", "policy_freq"),
    )
    meant_for_datasets = True
    recipe = staticmethod(recipes.offline_actor_critic)

    n_step = DDPG.n_step.with_default(1, search=RLParameter(1, 3, 0.6, 1.6, int))
    policy_freq = DDPG.policy_freq.with_default(1)
    num_atoms = ONE_ATOM
    expectile = Hyperparameter(
        0.7,
        "0.5 values the logged behaviour, and nearly 1 its best actions.",
        above=0,
        high=0.999,
        search=RLParameter(0.6, 0.9, 0.6, 1.6, scale="horizon"),
    )
    beta = Hyperparameter(
        3.0,
        "How strongly an advantage of one mean reward raises an action's weight. 0 is cloning.",
        low=0,
        search=RLParameter(1, 10, 0.5, 2),
    )

    def build_networks(self) -> dict[str, nn.Module]:
        actor = self.make_actor(self.count_actions(), soft=True)
        return {"actor": actor, **self.make_critics(*_CRITICS), "critic_state": self.make_critic()}


class Hyperparameters(IQL, RewardStatistics):
    """As the loss reads them."""
