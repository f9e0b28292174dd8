"""Conservative Q-learning for Box actions (Kumar et al., 2020).

It is SAC with a penalty on a soft maximum of the values over all actions, which is estimated by
importance sampling from the policy and from the uniform distribution.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from agilerl.algorithms import recipes, sac
from agilerl.algorithms.categorical import RewardStatistics
from agilerl.algorithms.continuous import NoisyBatch
from agilerl.algorithms.critics import ONE_ATOM, bellman, twin_belief, twin_error, value
from agilerl.algorithms.hyperparameter import Hyperparameter
from agilerl.envs.spaces import Array
from agilerl.hpo.ranges import RLParameter

__all__ = ["ContinuousCQL"]

_DRAWS = 2
"""From each of the two distributions."""


class Batch(NoisyBatch):
    uniform: Tensor
    """[batch, draws, actions], from -1 to 1."""


def critic_loss(networks: sac.Networks, batch: Batch, hp: Hyperparameters) -> Tensor:
    with torch.no_grad():
        following, _ = sac.squashed(
            *sac.gaussian(networks.actor, batch.next_obs), batch.noise[:, 0]
        )
        wanted = bellman(twin_belief(networks, batch.next_obs, following, hp.pessimism), batch, hp)
        policy, flat = sac.gaussian(networks.actor, batch.obs), -batch.action.shape[1] * math.log(2)
        own = [sac.squashed(*policy, batch.noise[:, 2 + i]) for i in range(_DRAWS)]
    drawn = own + [
        (batch.uniform[:, i], torch.full_like(batch.reward, flat)) for i in range(_DRAWS)
    ]
    loss = twin_error(networks, batch, wanted)
    for critic in (networks.critic_1, networks.critic_2):
        values = torch.stack([value(critic(batch.obs, a)) - log_p for a, log_p in drawn], 1)
        loss = loss + hp.cql_alpha * (values.logsumexp(1) - value(critic(batch.obs, batch.action)))
    return loss


class ContinuousCQL(sac.SAC):
    """What the name CQL trains if actions are a Box."""

    algo = "ContinuousCQL"
    phases = (replace(sac.SAC.phases[0], loss=critic_loss), sac.SAC.phases[1])
    batch_type = Batch
    meant_for_datasets = True
    recipe = staticmethod(recipes.offline_actor_critic)

    n_step = sac.SAC.n_step.with_default(1, search=RLParameter(1, 3, 0.6, 1.6, int))
    policy_freq = sac.SAC.policy_freq.with_default(1)
    num_atoms = ONE_ATOM
    cql_alpha = Hyperparameter(
        5.0, "The weight of the penalty.", low=0, search=RLParameter(0.5, 20, 0.5, 2)
    )

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        uniform = self.rng.random((updates, batch_size, _DRAWS, self.count_actions()), np.float32)
        return self.normal_noise(updates, batch_size, 2 + _DRAWS) | {"uniform": 2 * uniform - 1}


class Hyperparameters(ContinuousCQL, RewardStatistics):
    """As the loss reads them."""
