"""Soft actor-critic (Haarnoja et al., 2018), with a temperature that is learned too."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agilerl.algorithms.core._continuous import ContinuousAlgorithm, twin_error, twin_target
from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.core.registry import RLParameter
from agilerl.engine._learner import Phase, Policy
from agilerl.envs._lanes import Array
from agilerl.networks._distributions import LOG_ROOT_TAU
from agilerl.networks._free import Free

__all__ = ["SAC"]

_CRITICS = ("critic_1", "critic_2")


def _gaussian(actor: Any, obs: Any) -> tuple[Tensor, Tensor]:
    """The mean, and a log deviation between -5 and 2. Each is [batch, actions]."""
    mean, spread = actor(obs).unflatten(1, (2, -1)).unbind(1)
    return mean, 7 * (spread + 0.5).sigmoid() - 5


def _sample(actor: Any, obs: Any, noise: Tensor) -> tuple[Tensor, Tensor]:
    """A squashed action, and its log density."""
    return _squashed(*_gaussian(actor, obs), noise)


def _squashed(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    u = mean + log_std.exp() * noise
    log_slope = 2 * (math.log(2) - u - functional.softplus(-2 * u))  # of tanh, without overflow
    return u.tanh(), (-0.5 * noise**2 - log_std - LOG_ROOT_TAU - log_slope).sum(1)


def _critic_loss(networks: Any, batch: Any, hp: Any) -> Tensor:
    with torch.no_grad():
        action, log_p = _sample(networks.actor, batch.next_obs, batch.noise[:, 0])
        soft = twin_target(networks, batch.next_obs, action) - networks.log_alpha().exp() * log_p
    return twin_error(networks, batch, soft)


def _actor_loss(networks: Any, batch: Any, hp: Any) -> Tensor:
    action, log_p = _sample(networks.actor, batch.obs, batch.noise[:, 1])
    q = networks.critic_1(batch.obs, action).minimum(networks.critic_2(batch.obs, action))[:, 0]
    return _tempered(networks, log_p, action.shape[1], hp) - q


def _tempered(networks: SimpleNamespace, log_p: Tensor, size: int, hp: SimpleNamespace) -> Tensor:
    log_alpha = networks.log_alpha()
    lacking = log_p.detach() + hp.target_entropy * size
    # The last term is worth nothing, but its gradient is the temperature's.
    return log_alpha.detach().exp() * log_p - (log_alpha - log_alpha.detach()) * lacking


def _mean_and_deviation(networks: Any, inputs: Any) -> Tensor:
    mean, log_std = _gaussian(networks.actor, inputs.obs)
    return torch.cat([mean, log_std.exp()], 1)


class SAC(ContinuousAlgorithm):
    """A stochastic actor, for a Box action space. It gives each action's mean, then its spread."""

    algo = "SAC"
    phases = (
        Phase("critic_loss", _CRITICS, _critic_loss, "lr_critic", targets=_CRITICS),
        Phase("actor_loss", ("actor", "log_alpha"), _actor_loss, "lr_actor", "policy_freq"),
    )
    _policy = Policy(_mean_and_deviation)

    alpha = Hyperparameter(0.2, "The first temperature.", above=0, fixed=True)
    target_entropy = Hyperparameter(
        -1.0,
        "The entropy that the temperature aims for, in each dimension of the action.",
        high=math.log(2),
        search=RLParameter(-2, -0.25, 0.6, 1.6),
    )

    def build_networks(self) -> dict[str, nn.Module]:
        actions = self._count_actions()
        meaning = "These are each action's mean, and then each one's spread."
        networks = {"actor": self._builder.actor(2 * actions, meaning, soft=True)}
        networks |= {name: self.make_critic(actions) for name in _CRITICS}
        return networks | {"log_alpha": Free(1, math.log(self.alpha))}

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        return self._normal_noise(updates, batch_size, 2)  # one draw for each phase

    def choose(self, output: Array, mask: Array) -> Array:
        return self._to_env(np.tanh(output[:, : output.shape[1] // 2]))

    def _greedy_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        actions = self._count_actions()
        return super()._greedy_step(lambda: policy()[:, :actions].tanh(), mask, state)

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: Any,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        return self._warm_up(_draw(output, rng), hp, rng)

    def get_action(self, obs: Any, training: bool = True) -> Array:
        """[observations, *action shape], within the environment's bounds."""
        output, mask = self._outputs(obs)
        if training and self.training:
            return self._to_env(_draw(output, self.rng))
        return self.choose(output, mask)


def _draw(output: Array, rng: np.random.Generator) -> Array:
    mean, deviation = np.hsplit(output, 2)
    return np.tanh(mean + deviation * rng.standard_normal(mean.shape))
