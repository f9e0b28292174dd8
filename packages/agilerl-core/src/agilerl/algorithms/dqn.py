"""Deep Q-learning (Mnih et al., 2015) with double targets (van Hasselt et al., 2016).

A random action may be held for several steps (Dabney et al., 2021), which finds rewards that
single random steps never reach.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.algorithms import recipes
from agilerl.algorithms.hyperparameter import STEP_SIZE, AsTensors, ByRow, Hyperparameter
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.batch import ReplayBatch
from agilerl.engine.phase import Network, Phase
from agilerl.envs.players import widened
from agilerl.envs.spaces import Array
from agilerl.errors import UsageError
from agilerl.hpo.ranges import RLParameter, Wide
from agilerl.networks.distributions import Draws

__all__ = ["DQN"]


class Networks:
    actor: Network
    """The Q-network: [batch, actions]."""
    actor_target: Network


def td_loss(networks: Networks, batch: ReplayBatch, hp: Hyperparameters) -> Tensor:
    q = value_of(networks.actor(batch.obs), batch.action)
    return (q - td_target(networks, batch, hp)) ** 2


@torch.no_grad()
def td_target(networks: Networks, batch: ReplayBatch, hp: Hyperparameters) -> Tensor:
    next_q = networks.actor_target(batch.next_obs)
    ranking = torch.where(hp.double, networks.actor(batch.next_obs), next_q)
    next_action = batch.legal_next(ranking).argmax(-1)
    return batch.reward + batch.discount * value_of(next_q, next_action)


def value_of(q: Tensor, action: Tensor) -> Tensor:
    return q.gather(-1, action.long()[:, None])[:, 0]


class DQN(OffPolicyAlgorithm):
    """Q-learning for a Discrete action space."""

    algo = "DQN"
    phases = (Phase("loss", trains=("actor",), loss=td_loss, targets=("actor",)),)
    exploration_hyperparameters = ("learn_step", "eps_start", "eps_end", "eps_decay", "eps_hold")
    recipe = staticmethod(recipes.dqn)

    lr = Hyperparameter(
        1e-3,
        "Adam's step size.",
        above=0,
        search=RLParameter(7e-4, 5e-3, shrink_factor=0.5, grow_factor=2),
        wide=STEP_SIZE,
    )
    double = Hyperparameter(
        True, "Whether the online network picks the action that is bootstrapped."
    )
    eps_start = Hyperparameter(1.0, "The first chance of a random action.", low=0, high=1)
    eps_end = Hyperparameter(
        0.05,
        "The floor of that chance.",
        low=0,
        high=1,
        search=RLParameter(0.02, 0.2, 0.5, 2),
        wide=Wide("exploration", 0.25, 10, most=0.3),
    )
    eps_decay = Hyperparameter(
        0.99,
        "Its factor for every `num_envs` of the member's own transitions.",
        low=0,
        high=1,
        search=RLParameter(0.95, 0.997, 0.5, 2, scale="horizon"),
    )
    eps_hold = Hyperparameter(
        1.0,
        "The mean number of steps for which a random action is held.",
        low=1,
        search=RLParameter(1, 32, 0.5, 2),
        wide=Wide("exploration", 1, 32),
    )

    def build_networks(self) -> dict[str, nn.Module]:
        return {"actor": self.make_actor(self.count_actions())}

    def count_actions(self) -> int:
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(
                f"{self.algo} needs a Discrete action space, not {self.action_space}, since it "
                "compares the values of all actions. PPO takes any."
            )
        return int(self.action_space.n)

    def choose(self, output: Array, mask: Array) -> Array:
        return _best(output, mask) + self.first_action

    def sampled_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        """A random legal action with the chance `eps_end`, and otherwise the best."""
        random = torch.where(mask, draws.uniform(self.count_actions()), -1).argmax(1, keepdim=True)
        best, state = self.greedy_step(policy, mask, state)
        return torch.where(draws.uniform(1) < self.eps_end, random, best), state

    @classmethod
    def network_roles(cls, hyperparameters: Mapping[str, object]) -> dict[str, str]:
        return {"actor": f"each action's value, in {hyperparameters.get('num_atoms', 1)} atoms"}

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: ByRow,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        return epsilon_greedy(output, mask, hp, memory, rng) + self.first_action


def epsilon_greedy(
    values: Array, mask: Array, hp: ByRow, memory: dict[str, Array], rng: np.random.Generator
) -> Array:
    """Choices along the last axis. A row with a further axis makes several, each by itself."""
    shape = values.shape[:-1]
    action = memory.get("action", np.zeros(shape, np.int64))
    is_legal = mask.reshape(action.size, -1)[np.arange(action.size), action.ravel()].reshape(shape)
    holding = memory.get("exploring", np.zeros(shape, bool)) & is_legal
    epsilon = widened(np.maximum(hp.eps_end, hp.eps_start * hp.eps_decay**hp.age), action)
    hold = widened(np.asarray(hp.eps_hold), action)
    # Held actions start more rarely, so that epsilon is still the share of random steps.
    chance = epsilon / (epsilon + hold * (1 - epsilon))
    release, start = rng.random((2, *shape))
    holding &= release * hold >= 1
    memory["exploring"] = holding | (start < chance)
    preference = np.where((start < chance)[..., None], rng.random(values.shape), values)
    memory["action"] = np.where(holding, action, _best(preference, mask))
    return memory["action"]


class Hyperparameters(AsTensors, DQN):
    """As the loss reads them."""


def _best(values: Array, mask: Array) -> Array:
    # The floor keeps the choice legal even for a network that has diverged.
    return np.where(mask, np.fmax(values, -1e38), -np.inf).argmax(-1)
