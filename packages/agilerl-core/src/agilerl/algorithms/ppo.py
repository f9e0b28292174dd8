"""Proximal policy optimisation (Schulman et al., 2017)."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from gymnasium import spaces
from torch import Tensor, nn

from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.core._on_policy import OnPolicyAlgorithm, decide, evaluate
from agilerl.algorithms.core.registry import RLParameter
from agilerl.engine._learner import Phase, Policy
from agilerl.networks._builder import Part
from agilerl.networks._distributions import Distribution

__all__ = ["PPO"]


def _loss(distribution: Distribution, networks: Any, batch: Any, hp: Any) -> tuple[Tensor, Tensor]:
    reading, value, _ = evaluate(networks, batch, getattr(batch, "starts", None))
    log_prob, entropy = distribution.score(reading, batch.action.flatten(0, -2))
    log_ratio = (log_prob - batch.log_prob.flatten()).clamp(max=20)  # so that exp stays finite
    ratio, advantage = log_ratio.exp(), batch.advantage.flatten()
    clipped = ratio.clamp(1 - hp.clip_coef, 1 + hp.clip_coef)
    gain = (ratio * advantage).minimum(clipped * advantage)
    value_error = 0.5 * (value - batch.target.flatten()) ** 2
    loss = -gain + hp.vf_coef * value_error - hp.ent_coef * entropy
    return _by_row(loss, batch), _by_row(ratio - 1 - log_ratio, batch)


def _by_row(by_step: Tensor, batch: Any) -> Tensor:
    if not hasattr(batch, "real"):
        return by_step
    return (by_step.view_as(batch.real) * batch.real).mean(1)


class ActorCritic(NamedTuple):
    """Networks, and the functions that read them by these names."""

    networks: dict[str, nn.Module]
    policy: Callable[[Any, Any], Tensor]
    """To each row's action, log-probability, entropy, value and any memory, side by side."""
    loss: Callable[[Any, Any, Any], tuple[Tensor, Tensor]]


class PPO(OnPolicyAlgorithm):
    """A clipped policy gradient, for any action space."""

    algo = "PPO"
    _halves = True

    lr = Hyperparameter(1e-3, "Adam's step size.", above=0, search=RLParameter(2e-4, 1e-3, 0.5, 2))
    clip_coef = Hyperparameter(
        0.2,
        "How far an action's probability ratio may move from 1.",
        above=0,
        search=RLParameter(0.1, 0.3, 0.75, 1.33),
    )
    ent_coef = Hyperparameter(
        0.003, "The weight of entropy.", low=0, search=RLParameter(0.001, 0.03, 0.5, 2)
    )
    vf_coef = Hyperparameter(0.5, "The weight of the critic's loss.", low=0)
    max_grad_norm = Hyperparameter(0.5, "The largest norm of the whole gradient.", above=0)

    def build_networks(self) -> dict[str, nn.Module]:
        networks, policy, loss = self.make_actor_critic(self.action_space)
        phase = Phase("loss", tuple(networks), loss, clip="max_grad_norm")
        self.learn_by(PPO, (phase,), Policy(policy, tuple(networks)))
        return networks

    def make_actor_critic(
        self, action_space: spaces.Space[Any], actor: Part | None = None, critic: Part | None = None
    ) -> ActorCritic:
        """For `build_networks`: all of PPO for these actions, which may be one player's."""
        distribution = Distribution(action_space)
        policy = functools.partial(decide, distribution)
        loss = functools.partial(_loss, distribution)
        return ActorCritic(self._networks_for(distribution, actor, critic), policy, loss)
