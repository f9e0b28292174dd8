"""Munchausen DQN (Vieillard et al., 2020): soft Q-learning with log π added to the reward."""

from __future__ import annotations

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.plugin_api import (
    AsTensors,
    ByRow,
    Hyperparameter,
    Network,
    OffPolicyAlgorithm,
    Phase,
    ReplayBatch,
    RLParameter,
    UsageError,
)


class Networks:
    actor: Network
    actor_target: Network


def soft_value(q: Tensor, heat: Tensor) -> Tensor:
    return heat * (q / heat).logsumexp(1)


def loss(networks: Networks, batch: ReplayBatch, hp: Hyperparameters) -> Tensor:
    action = batch.action.long()[:, None]
    with torch.no_grad():
        now = networks.actor_target(batch.obs)  # [batch, actions]
        after = batch.legal_next(networks.actor_target(batch.next_obs), otherwise=-1e9)
        log_policy = now.gather(1, action)[:, 0] - soft_value(now, hp.heat)  # times the heat
        bonus = hp.habit * log_policy.clamp(min=-1)
        target = batch.reward + bonus + batch.discount * soft_value(after, hp.heat)
    return (networks.actor(batch.obs).gather(1, action)[:, 0] - target) ** 2


class MunchausenDQN(OffPolicyAlgorithm):
    """For a Discrete action space."""

    algo = "MunchausenDQN"
    phases = (Phase("loss", trains=("actor",), loss=loss, targets=("actor",)),)

    lr = Hyperparameter(1e-3, "Adam's step size.", above=0, search=RLParameter(5e-4, 5e-3))
    heat = Hyperparameter(0.03, "The temperature.", above=0, search=RLParameter(0.01, 0.1))
    habit = Hyperparameter(0.9, "The weight of log π.", low=0, high=1, search=RLParameter(0.3, 1))
    epsilon = Hyperparameter(0.1, "The lasting chance of a random action.", low=0, high=1)

    def build_networks(self) -> dict[str, nn.Module]:
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(f"{self.algo} needs a Discrete action space, not {self.action_space}.")
        return {"actor": self.make_actor(int(self.action_space.n))}

    def choose(self, output: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return np.where(mask, np.nan_to_num(output), -np.inf).argmax(1) + self.first_action

    def explore(
        self,
        output: np.ndarray,
        mask: np.ndarray,
        hp: ByRow,
        memory: dict[str, np.ndarray],
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Each row has its own member's `hp`. A new member acts at random."""
        random = rng.random(len(output)) < np.maximum(hp.epsilon, 0.99**hp.age)
        return self.choose(np.where(random[:, None], rng.random(output.shape), output), mask)


class Hyperparameters(AsTensors, MunchausenDQN):
    """The type of the loss's `hp`."""
