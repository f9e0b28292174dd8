"""Soft actor-critic (Haarnoja et al., 2018), with a temperature that is learned too."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms import recipes
from agilerl.algorithms.categorical import RewardStatistics
from agilerl.algorithms.continuous import ContinuousAlgorithm, NoisyBatch
from agilerl.algorithms.critics import (
    PESSIMISM,
    TwinCritics,
    bellman,
    twin_belief,
    twin_error,
    value,
)
from agilerl.algorithms.hyperparameter import ByRow, Hyperparameter
from agilerl.batch import Batch, Observation
from agilerl.engine.phase import Network, Phase, Policy
from agilerl.envs.spaces import Array
from agilerl.hpo.ranges import RLParameter, Wide
from agilerl.networks.distributions import LOG_ROOT_TAU, Draws, log_tanh_slope
from agilerl.networks.parameter import LearnedVector

__all__ = ["SAC"]

_CRITICS = ("critic_1", "critic_2")


class Networks(TwinCritics):
    actor: Network
    log_alpha: Callable[[], Tensor]


def gaussian(actor: Network, obs: Observation) -> tuple[Tensor, Tensor]:
    """The mean, and a log deviation between -5 and 2. Each is [batch, actions]."""
    mean, spread = actor(obs).unflatten(1, (2, -1)).unbind(1)
    return mean, 7 * (spread + 0.5).sigmoid() - 5


def squashed(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action between -1 and 1, and its log density."""
    u = mean + log_std.exp() * noise
    return u.tanh(), (-0.5 * noise**2 - log_std - LOG_ROOT_TAU - log_tanh_slope(u)).sum(1)


def critic_loss(networks: Networks, batch: NoisyBatch, hp: Hyperparameters) -> Tensor:
    with torch.no_grad():
        action, log_p = squashed(*gaussian(networks.actor, batch.next_obs), batch.noise[:, 0])
        after = twin_belief(networks, batch.next_obs, action, hp.pessimism)
        wanted = bellman(after, batch, hp, bonus=-networks.log_alpha().exp() * log_p)
    return twin_error(networks, batch, wanted)


def actor_loss(networks: Networks, batch: NoisyBatch, hp: Hyperparameters) -> Tensor:
    action, log_p = squashed(*gaussian(networks.actor, batch.obs), batch.noise[:, 1])
    first, second = networks.critic_1(batch.obs, action), networks.critic_2(batch.obs, action)
    return entropy_loss(networks, log_p, action.shape[1], hp) - value(first).minimum(value(second))


def entropy_loss(networks: Networks, log_p: Tensor, size: int, hp: Hyperparameters) -> Tensor:
    log_alpha = networks.log_alpha()
    lacking = log_p.detach() + hp.target_entropy * size
    # The last term is zero, but its gradient is the temperature's.
    return log_alpha.detach().exp() * log_p - (log_alpha - log_alpha.detach()) * lacking


def _mean_and_deviation(networks: Networks, batch: Batch) -> Tensor:
    mean, log_std = gaussian(networks.actor, batch.obs)
    return torch.cat([mean, log_std.exp()], 1)


class SAC(ContinuousAlgorithm):
    """A stochastic actor, for a Box action space. It gives each action's mean, then its spread."""

    algo = "SAC"
    phases = (
        Phase("critic_loss", _CRITICS, critic_loss, "lr_critic", targets=_CRITICS),
        Phase("actor_loss", ("actor", "log_alpha"), actor_loss, "lr_actor", "policy_freq"),
    )
    policy = Policy(_mean_and_deviation)
    recipe = staticmethod(recipes.sac)

    pessimism = PESSIMISM
    alpha = Hyperparameter(0.2, "The first temperature.", above=0, fixed=True)
    target_entropy = Hyperparameter(
        -1.0,
        "The entropy that the temperature aims for, in each dimension of the action.",
        high=math.log(2),
        search=RLParameter(-2, -0.25, 0.6, 1.6),
        wide=Wide("exploration", 4, -0.6),
    )

    def build_networks(self) -> dict[str, nn.Module]:
        actions = self.count_actions()
        self._builder.squashes = True
        meaning = "These are each action's mean, and then each one's spread."
        networks = {"actor": self.make_actor(2 * actions, soft=True, meaning=meaning)}
        networks |= self.make_critics(*_CRITICS)
        return networks | {"log_alpha": LearnedVector(1, math.log(self.alpha))}

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        return self.normal_noise(updates, batch_size, 2)  # one draw for each phase

    def choose(self, output: Array, mask: Array) -> Array:
        return self.to_env(np.tanh(output[:, : output.shape[1] // 2]))

    def greedy_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        actions = self.count_actions()
        return super().greedy_step(lambda: policy()[:, :actions].tanh(), mask, state)

    def sampled_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        mean, deviation = policy().unflatten(1, (2, -1)).unbind(1)
        drawn = mean + deviation * draws.normal(self.count_actions())
        return self.greedy_step(lambda: drawn, mask, state)

    @classmethod
    def network_roles(cls, hyperparameters: Mapping[str, object]) -> dict[str, str]:
        own = {"actor": "means and spreads", "log_alpha": "the temperature"}
        return super().network_roles(hyperparameters) | own

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: ByRow,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        return self.after_warm_up(self.repeated(self.sample(output, rng), hp, memory, rng), hp, rng)

    def sample(self, output: Array, rng: np.random.Generator) -> Array:
        """Actions between -1 and 1."""
        mean, deviation = np.hsplit(output, 2)
        return np.tanh(mean + deviation * rng.standard_normal(mean.shape))


class Hyperparameters(SAC, RewardStatistics):
    """As the loss reads them."""
