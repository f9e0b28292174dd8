"""Twin delayed DDPG (Fujimoto et al., 2018): two critics, and noise on the target's action."""

from typing import Any

import torch
from torch import Tensor

from agilerl.algorithms.core._continuous import twin_error, twin_target
from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.ddpg import DDPG, _actor_phase
from agilerl.engine._learner import Phase
from agilerl.envs._lanes import Array

__all__ = ["TD3"]

_CRITICS = ("critic_1", "critic_2")


def _critic_loss(networks: Any, batch: Any, hp: Any) -> Tensor:
    with torch.no_grad():
        blur = (hp.policy_noise * batch.noise).clamp(-hp.noise_clip, hp.noise_clip)
        next_action = (networks.actor_target(batch.next_obs).clamp(-1, 1) + blur).clamp(-1, 1)
        next_value = twin_target(networks, batch.next_obs, next_action)
    return twin_error(networks, batch, next_value)


class TD3(DDPG):
    """DDPG that overestimates less, for a Box action space."""

    algo = "TD3"
    phases = (Phase("critic_loss", _CRITICS, _critic_loss, "lr_critic"), _actor_phase(*_CRITICS))

    policy_noise = Hyperparameter(0.2, "The deviation of the noise on the target's action.", low=0)
    noise_clip = Hyperparameter(0.5, "The most that this noise can be.", low=0)

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        return self._normal_noise(updates, batch_size)
