"""Twin delayed DDPG (Fujimoto et al., 2018): two critics, and noise on the target's action."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from agilerl.algorithms import recipes
from agilerl.algorithms.categorical import RewardStatistics
from agilerl.algorithms.continuous import NoisyBatch
from agilerl.algorithms.critics import (
    PESSIMISM,
    TwinCritics,
    bellman,
    twin_belief,
    twin_error,
    value,
)
from agilerl.algorithms.ddpg import DDPG, actor_phase
from agilerl.algorithms.hyperparameter import Hyperparameter
from agilerl.engine.phase import Network, Phase
from agilerl.envs.spaces import Array
from agilerl.errors import UsageError

__all__ = ["TD3"]

_CRITICS = ("critic_1", "critic_2")
_PULL = 0.1
"""Toward the middle of the actions, from whose bounds half the noise explores nothing."""


class Networks(TwinCritics):
    actor: Network
    actor_target: Network


def critic_loss(networks: Networks, batch: NoisyBatch, hp: Hyperparameters) -> Tensor:
    with torch.no_grad():
        smoothing = (hp.policy_noise * batch.noise).clamp(-hp.noise_clip, hp.noise_clip)
        next_action = (networks.actor_target(batch.next_obs).clamp(-1, 1) + smoothing).clamp(-1, 1)
        wanted = bellman(
            twin_belief(networks, batch.next_obs, next_action, hp.pessimism), batch, hp
        )
    return twin_error(networks, batch, wanted)


def smooth_actor_loss(networks: Networks, batch: NoisyBatch, hp: Hyperparameters) -> Tensor:
    wanted = networks.actor(batch.obs)  # [batch, actions]
    noisy = (wanted + hp.policy_noise * batch.noise).clamp(-1, 1)
    action = wanted + (noisy - wanted).detach()  # so that a clipped action still has a gradient
    first, second = networks.critic_1(batch.obs, action), networks.critic_2(batch.obs, action)
    penalty = (wanted - wanted.clamp(-1, 1)) ** 2 + _PULL * wanted**2
    return penalty.sum(1) - value(first).minimum(value(second))


class TD3(DDPG):
    """DDPG that overestimates less, for a Box action space."""

    algo = "TD3"
    phases = (Phase("critic_loss", _CRITICS, critic_loss, "lr_critic"), actor_phase(*_CRITICS))
    recipe = staticmethod(recipes.td3)

    pessimism = PESSIMISM
    policy_noise = Hyperparameter(0.2, "The deviation of the noise on the target's action.", low=0)
    noise_clip = Hyperparameter(0.5, "The most that this noise can be.", low=0)
    smooth_actor = Hyperparameter(
        False, "Whether the actor too learns at noisy actions, and from both critics.", fixed=True
    )

    def active_phases(self) -> tuple[Phase, ...]:
        if not self.smooth_actor:
            return self.phases
        if (usual := TD3.phases[1]) not in self.phases:
            raise UsageError(f"{self.algo}'s actor has a loss of its own. Leave smooth_actor out.")
        return tuple(replace(p, loss=smooth_actor_loss) if p == usual else p for p in self.phases)

    def structure(self) -> dict[str, object]:
        return super().structure() | {"smooth_actor": self.smooth_actor}

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        return self.normal_noise(updates, batch_size)


class Hyperparameters(TD3, RewardStatistics):
    """As the loss reads them."""
