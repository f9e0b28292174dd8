"""TD3+BC (Fujimoto and Gu, 2021): TD3 whose actor is also pulled toward a dataset's actions."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from agilerl.algorithms import recipes
from agilerl.algorithms.categorical import RewardStatistics
from agilerl.algorithms.critics import ONE_ATOM, step_reward, value
from agilerl.algorithms.hyperparameter import Hyperparameter
from agilerl.algorithms.td3 import TD3, Networks
from agilerl.batch import ReplayBatch
from agilerl.hpo.ranges import RLParameter

__all__ = ["TD3BC"]


def actor_loss(networks: Networks, batch: ReplayBatch, hp: Hyperparameters) -> Tensor:
    """The paper divides by a batch's mean absolute value. Here the rewards tell that size."""
    wanted = networks.actor(batch.obs)
    size = step_reward(hp) / (1 - hp.gamma * (1 - hp.termination_rate)).clamp(min=1e-3)
    gain = value(networks.critic_1(batch.obs, wanted.clamp(-1, 1))) / size
    return ((wanted - batch.action) ** 2).mean(1) - hp.alpha * gain


class TD3BC(TD3):
    """For a dataset with Box actions."""

    algo = "TD3BC"
    phases = (TD3.phases[0], replace(TD3.phases[1], loss=actor_loss))
    meant_for_datasets = True
    recipe = staticmethod(recipes.offline_actor_critic)

    n_step = TD3.n_step.with_default(1, search=RLParameter(1, 3, 0.6, 1.6, int))
    num_atoms = ONE_ATOM
    alpha = Hyperparameter(
        2.5,
        "The weight of the value beside imitation. 0 is behaviour cloning.",
        low=0,
        search=RLParameter(0.5, 20, 0.5, 2),
    )


class Hyperparameters(TD3BC, RewardStatistics):
    """As the loss reads them."""
