"""Proximal policy optimisation (Schulman et al., 2017)."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from agilerl.algorithms import recipes
from agilerl.algorithms.hyperparameter import STEP_SIZE, AsTensors, Hyperparameter
from agilerl.algorithms.on_policy import Networks, OnPolicyAlgorithm, decide, evaluate
from agilerl.batch import PolicyBatch, RolloutBatch
from agilerl.engine.phase import Phase, Policy
from agilerl.envs.spaces import Space
from agilerl.hpo.ranges import RLParameter, Wide
from agilerl.networks.builder import Part
from agilerl.networks.distributions import Distribution

__all__ = ["PPO"]


def clipped_loss(
    distribution: Distribution, networks: Networks, batch: RolloutBatch, hp: Hyperparameters
) -> tuple[Tensor, Tensor]:
    """Also returns an estimate of the divergence from the policy that acted."""
    parameters, value, _ = evaluate(distribution, networks, batch, batch.starts)
    log_prob, entropy = distribution.score(parameters, batch.action.flatten(0, -2))
    log_ratio = (log_prob - batch.log_prob.flatten()).clamp(max=20)  # so that exp stays finite
    ratio, advantage = log_ratio.exp(), batch.advantage.flatten()
    clipped = ratio.clamp(1 - hp.clip_coef, 1 + hp.clip_coef)
    gain = (ratio * advantage).minimum(clipped * advantage)
    value_error = 0.5 * (value - batch.target.flatten()) ** 2
    loss = -gain + hp.vf_coef * value_error - hp.ent_coef * entropy
    return _by_row(loss, batch.real), _by_row(ratio - 1 - log_ratio, batch.real)


def _by_row(by_step: Tensor, real: Tensor | None) -> Tensor:
    return by_step if real is None else (by_step.view_as(real) * real).mean(1)


class ActorCritic(NamedTuple):
    """Networks, and the functions that read them by these names."""

    networks: dict[str, nn.Module]
    policy: Callable[[Networks, PolicyBatch], Tensor]
    """To each row's action, log-probability, entropy, value and any state, side by side."""
    loss: Callable[[Networks, RolloutBatch, Hyperparameters], tuple[Tensor, Tensor]]


class PPO(OnPolicyAlgorithm):
    """A clipped policy gradient, for any action space."""

    algo = "PPO"
    prefers_halving = True
    recipe = staticmethod(recipes.ppo)

    lr = Hyperparameter(
        1e-3, "Adam's step size.", above=0, search=RLParameter(2e-4, 1e-3, 0.5, 2), wide=STEP_SIZE
    )
    clip_coef = Hyperparameter(
        0.2,
        "How far an action's probability ratio may move from 1.",
        above=0,
        search=RLParameter(0.1, 0.3, 0.75, 1.33),
    )
    ent_coef = Hyperparameter(
        0.003,
        "The weight of entropy.",
        low=0,
        search=RLParameter(0.001, 0.03, 0.5, 2),
        wide=Wide("exploration", 0.1, 200, most=0.05),
    )
    vf_coef = Hyperparameter(0.5, "The weight of the critic's loss.", low=0)
    max_grad_norm = Hyperparameter(0.5, "The largest norm of the whole gradient.", above=0)

    def build_networks(self) -> dict[str, nn.Module]:
        networks, policy, loss = self.make_actor_critic(self.action_space)
        phase = Phase("loss", tuple(networks), loss, clip="max_grad_norm")
        self.learn_by(PPO, (phase,), Policy(policy, tuple(networks)))
        return networks

    def make_actor_critic(
        self, action_space: Space, actor: Part | None = None, critic: Part | None = None
    ) -> ActorCritic:
        """For `build_networks`: all of PPO for these actions, which may be one player's."""
        distribution = self.make_distribution(action_space)
        policy = functools.partial(decide, distribution)
        loss = functools.partial(clipped_loss, distribution)
        return ActorCritic(self.make_networks(distribution, actor, critic), policy, loss)


class Hyperparameters(AsTensors, PPO):
    """As the loss reads them."""
