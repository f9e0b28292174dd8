"""Twin delayed DDPG (Fujimoto et al., 2018): two critics, and noise on the target's action."""

from __future__ import annotations

import torch
from torch import Tensor

from agilerl.algorithms import recipes
from agilerl.algorithms.categorical import RewardStatistics
from agilerl.algorithms.continuous import NoisyBatch
from agilerl.algorithms.critics import PESSIMISM, TwinCritics, bellman, twin_belief, twin_error
from agilerl.algorithms.ddpg import DDPG, actor_phase
from agilerl.algorithms.hyperparameter import Hyperparameter
from agilerl.engine.phase import Network, Phase
from agilerl.envs.spaces import Array

__all__ = ["TD3"]

_CRITICS = ("critic_1", "critic_2")


class Networks(TwinCritics):
    actor_target: Network


def critic_loss(networks: Networks, batch: NoisyBatch, hp: Hyperparameters) -> Tensor:
    with torch.no_grad():
        smoothing = (hp.policy_noise * batch.noise).clamp(-hp.noise_clip, hp.noise_clip)
        next_action = (networks.actor_target(batch.next_obs).clamp(-1, 1) + smoothing).clamp(-1, 1)
        wanted = bellman(
            twin_belief(networks, batch.next_obs, next_action, hp.pessimism), batch, hp
        )
    return twin_error(networks, batch, wanted)


class TD3(DDPG):
    """DDPG that overestimates less, for a Box action space."""

    algo = "TD3"
    phases = (Phase("critic_loss", _CRITICS, critic_loss, "lr_critic"), actor_phase(*_CRITICS))
    recipe = staticmethod(recipes.td3)

    pessimism = PESSIMISM
    policy_noise = Hyperparameter(0.2, "The deviation of the noise on the target's action.", low=0)
    noise_clip = Hyperparameter(0.5, "The most that this noise can be.", low=0)

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        return self.normal_noise(updates, batch_size)


class Hyperparameters(TD3, RewardStatistics):
    """As the loss reads them."""
