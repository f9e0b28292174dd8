"""Deep deterministic policy gradients (Lillicrap et al., 2016).

The actor's output is cut at the bounds and penalised beyond them, rather than squashed, so that it
cannot saturate and stop learning.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms import recipes
from agilerl.algorithms.categorical import RewardStatistics
from agilerl.algorithms.continuous import ContinuousAlgorithm
from agilerl.algorithms.critics import belief, bellman, error, value
from agilerl.algorithms.hyperparameter import AsTensors, ByRow, Hyperparameter
from agilerl.batch import ReplayBatch
from agilerl.engine.phase import Critic, Network, Phase
from agilerl.envs.spaces import Array
from agilerl.hpo.ranges import Choice, RLParameter, Wide
from agilerl.networks.distributions import Draws

__all__ = ["DDPG"]


class Networks:
    actor: Network
    actor_target: Network
    critic: Critic
    critic_target: Critic


def critic_loss(networks: Networks, batch: ReplayBatch, hp: RewardStatistics) -> Tensor:
    with torch.no_grad():
        next_action = networks.actor_target(batch.next_obs).clamp(-1, 1)
        wanted = bellman(belief(networks.critic_target(batch.next_obs, next_action)), batch, hp)
    return error(networks.critic(batch.obs, batch.action), wanted)


def actor_loss(critic_name: str, networks: Networks, batch: ReplayBatch, hp: AsTensors) -> Tensor:
    critic: Critic = vars(networks)[critic_name]
    wanted = networks.actor(batch.obs)  # [batch, actions]
    action = wanted.clamp(-1, 1)
    return ((wanted - action) ** 2).sum(1) - value(critic(batch.obs, action))


def actor_phase(*critics: str) -> Phase:
    """The actor follows the first critic's gradient, and then all the targets move."""
    loss, targets = functools.partial(actor_loss, critics[0]), ("actor", *critics)
    return Phase("actor_loss", ("actor",), loss, "lr_actor", "policy_freq", targets)


class DDPG(ContinuousAlgorithm):
    """A deterministic actor and one critic, for a Box action space."""

    algo = "DDPG"
    phases = (Phase("critic_loss", ("critic",), critic_loss, "lr_critic"), actor_phase("critic"))
    exploration_hyperparameters = ("learn_step", "action_repeat", "O_U_noise", "expl_noise")
    recipe = staticmethod(recipes.ddpg)

    tau = ContinuousAlgorithm.tau.with_default(0.02, search=RLParameter(0.01, 0.1, 0.5, 2))
    expl_noise = Hyperparameter(
        0.15,
        "The deviation of the noise on actions, as a share of half their range.",
        low=0,
        search=RLParameter(0.05, 0.4, 0.6, 1.6),
        wide=Wide("exploration", 0.25, 4),
    )
    O_U_noise = Hyperparameter(
        False,
        "Whether that noise is an Ornstein-Uhlenbeck process, rather than independent.",
        search=Choice([False, True]),
    )
    mean_noise = Hyperparameter(0.0, "The noise's mean.")
    theta = Hyperparameter(0.15, "How fast that process returns to the mean.", low=0)
    dt = Hyperparameter(1.0, "Its time step.", above=0)
    vect_noise_dim = Hyperparameter(
        1, "Its rows at first. `get_action` keeps one for each observation.", low=1, fixed=True
    )

    def build_networks(self) -> dict[str, nn.Module]:
        actor = self.make_actor(self.count_actions(), soft=True)
        return {"actor": actor} | self.make_critics(*self.phases[0].trains)

    def choose(self, output: Array, mask: Array) -> Array:
        return self.to_env(output)

    def sampled_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        noise = self.expl_noise * draws.normal(self.count_actions())
        return self.greedy_step(lambda: policy().clamp(-1, 1) + noise, mask, state)

    @classmethod
    def network_roles(cls, hyperparameters: Mapping[str, object]) -> dict[str, str]:
        return super().network_roles(hyperparameters) | {"actor": "means or logits"}

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: ByRow,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        noisy = self.with_noise(output, hp, memory, rng)
        return self.after_warm_up(self.repeated(noisy, hp, memory, rng), hp, rng)

    def with_noise(
        self, output: Array, hp: ByRow, memory: dict[str, Array], rng: np.random.Generator
    ) -> Array:
        memory["noise"] = _next_noise(memory.get("noise", np.zeros(output.shape)), hp, rng)
        return output.clip(-1, 1) + memory["noise"]


def _next_noise(noise: Array, hp: ByRow, rng: np.random.Generator) -> Array:
    noise, shock = noise.T, hp.expl_noise * rng.standard_normal(noise.shape).T  # [actions, rows]
    drifted = noise + hp.theta * (hp.mean_noise - noise) * hp.dt + shock * hp.dt**0.5
    return np.where(hp.O_U_noise, drifted, hp.mean_noise + shock).T
