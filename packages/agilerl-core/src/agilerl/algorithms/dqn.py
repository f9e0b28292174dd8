"""Deep Q-learning (Mnih et al., 2015) with double targets (van Hasselt et al., 2016).

A random action may be held for several steps (Dabney et al., 2021), which finds rewards that
single random steps never reach.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl._errors import UsageError, number
from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.core._off_policy import OffPolicyAlgorithm
from agilerl.algorithms.core.registry import RLParameter
from agilerl.engine._learner import Phase
from agilerl.envs._lanes import Array

__all__ = ["DQN"]


def _td_loss(networks: Any, batch: Any, hp: Any) -> Tensor:
    return (_value_of(networks.actor(batch.obs), batch.action) - _target(networks, batch, hp)) ** 2


@torch.no_grad()
def _target(networks: Any, batch: Any, hp: Any) -> Tensor:
    next_q = networks.actor_target(batch.next_obs)  # [batch, actions]
    ranking = torch.where(hp.double, networks.actor(batch.next_obs), next_q)
    return batch.reward + batch.discount * _value_of(next_q, _next_action(ranking, batch))


def _next_action(ranking: Tensor, batch: Any) -> Tensor:
    if hasattr(batch, "next_action_mask"):
        ranking = torch.where(batch.next_action_mask.bool(), ranking, -torch.inf)
    return ranking.argmax(-1)


def _value_of(q: Tensor, action: Tensor) -> Tensor:
    return q.gather(-1, action.long()[:, None])[:, 0]


class DQN(OffPolicyAlgorithm):
    """Q-learning for a Discrete action space."""

    algo = "DQN"
    phases = (Phase("loss", trains=("actor",), loss=_td_loss, targets=("actor",)),)
    _exploration = ("eps_start", "eps_end", "eps_decay", "eps_hold")

    lr = Hyperparameter(1e-3, "Adam's step size.", above=0, search=RLParameter(7e-4, 5e-3, 0.5, 2))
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
    )

    def build_networks(self) -> dict[str, nn.Module]:
        return {"actor": self.make_actor(self._count_actions())}

    def _count_actions(self) -> int:
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError(
                f"{self.algo} needs a Discrete action space, not {self.action_space}, since it "
                "compares the values of all actions. PPO takes any."
            )
        return int(self.action_space.n)

    def choose(self, output: Array, mask: Array) -> Array:
        return _best(output, mask) + self.first_action

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: Any,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        rows = len(output)
        action = memory.get("action", np.zeros(rows, np.int64))
        holding = memory.get("exploring", np.zeros(rows, bool)) & mask[np.arange(rows), action]
        epsilon = np.maximum(hp.eps_end, hp.eps_start * hp.eps_decay**hp.age)
        # Held actions start more rarely, so that epsilon is still the share of random steps.
        chance = epsilon / (epsilon + hp.eps_hold * (1 - epsilon))
        release, start = rng.random((2, rows))
        holding &= release * hp.eps_hold >= 1
        memory["exploring"] = holding | (start < chance)
        preference = np.where((start < chance)[:, None], rng.random(output.shape), output)
        memory["action"] = np.where(holding, action, _best(preference, mask))
        return memory["action"] + self.first_action

    def get_action(self, obs: Any, epsilon: float = 0.0, action_mask: Any = None) -> Array:
        """Epsilon-greedy actions, one for each observation. In the mask, 1 marks a legal one."""
        output, mask = self._outputs(obs, action_mask)
        if number("epsilon", epsilon, 0, 1) and self.training:
            random = self.rng.random((len(output), 1)) < epsilon
            output = np.where(random, self.rng.random(output.shape), output)
        return self.choose(output, mask)

    def learn(self, experiences: Mapping[str, Any]) -> float:
        """Take one update on a batch, and return its loss."""
        return self._update(experiences)[0]["loss"]


def _best(values: Array, mask: Array) -> Array:
    # The floor keeps the choice legal even for a network that has diverged.
    return np.where(mask, np.fmax(values, -1e38), -np.inf).argmax(-1)
