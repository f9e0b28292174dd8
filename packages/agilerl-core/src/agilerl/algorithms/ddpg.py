"""Deep deterministic policy gradients (Lillicrap et al., 2016).

The actor's output is cut at the bounds and penalised beyond them, rather than squashed, so that it
cannot saturate and stop learning.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms.core._continuous import ContinuousAlgorithm
from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.core.registry import Choice, RLParameter
from agilerl.engine._learner import Phase
from agilerl.envs._lanes import Array
from agilerl.protocols import State

__all__ = ["DDPG"]


def _critic_loss(networks: Any, batch: Any, hp: Any) -> Tensor:
    with torch.no_grad():
        next_action = networks.actor_target(batch.next_obs).clamp(-1, 1)
        next_value = networks.critic_target(batch.next_obs, next_action)[:, 0]
    q = networks.critic(batch.obs, batch.action)[:, 0]
    return (q - (batch.reward + batch.discount * next_value)) ** 2


def _actor_loss(critic: str, networks: Any, batch: Any, hp: Any) -> Tensor:
    wanted = networks.actor(batch.obs)  # [batch, actions]
    action = wanted.clamp(-1, 1)
    return ((wanted - action) ** 2).sum(1) - getattr(networks, critic)(batch.obs, action)[:, 0]


def _actor_phase(*critics: str) -> Phase:
    loss, targets = functools.partial(_actor_loss, critics[0]), ("actor", *critics)
    return Phase("actor_loss", ("actor",), loss, "lr_actor", "policy_freq", targets)


class DDPG(ContinuousAlgorithm):
    """A deterministic actor and one critic, for a Box action space."""

    algo = "DDPG"
    phases = (Phase("critic_loss", ("critic",), _critic_loss, "lr_critic"), _actor_phase("critic"))
    _exploration = ("O_U_noise", "expl_noise")

    tau = ContinuousAlgorithm.tau.with_default(0.02, search=RLParameter(0.01, 0.1, 0.5, 2))
    expl_noise = Hyperparameter(
        0.15,
        "The deviation of the noise on actions, as a share of half their range.",
        low=0,
        search=RLParameter(0.05, 0.4, 0.6, 1.6),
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
        actions = self._count_actions()
        return {"actor": self.make_actor(actions, soft=True)} | {
            name: self.make_critic(actions) for name in self.phases[0].trains
        }

    @functools.cached_property
    def _noise(self) -> Array:
        return np.zeros((self.vect_noise_dim, self._count_actions()))

    def choose(self, output: Array, mask: Array) -> Array:
        return self._to_env(output)

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: Any,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        memory["noise"] = _next_noise(memory.get("noise", np.zeros(output.shape)), hp, rng)
        return self._warm_up(output.clip(-1, 1) + memory["noise"], hp, rng)

    def get_action(self, obs: Any, training: bool = True) -> Array:
        """[observations, *action shape], within the environment's bounds."""
        output, mask = self._outputs(obs)
        if not (training and self.training):
            return self.choose(output, mask)
        memory = {"noise": np.zeros(output.shape)}
        memory["noise"][: len(self._noise)] = self._noise[: len(output)]
        hp = SimpleNamespace(**self._values, age=np.full(len(output), np.inf))
        action = self.explore(output, mask, hp, memory, self.rng)
        self._noise = memory["noise"]
        return action

    def reset_action_noise(self, indices: Sequence[int]) -> None:
        """Start the noise again for the environments whose episodes have ended."""
        rows = np.arange(len(self._noise))
        indices = np.flatnonzero(indices) if np.asarray(indices).dtype == bool else indices  # type: ignore[assignment]
        self._noise[np.isin(rows, indices)] = 0

    def state_dict(self) -> State:
        return super().state_dict() | {"noise": self._noise.copy()}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._noise = state["noise"].copy()


def _next_noise(noise: Array, hp: Any, rng: np.random.Generator) -> Array:
    noise, shock = noise.T, hp.expl_noise * rng.standard_normal(noise.shape).T  # [actions, rows]
    drifted = noise + hp.theta * (hp.mean_noise - noise) * hp.dt + shock * hp.dt**0.5
    return np.where(hp.O_U_noise, drifted, hp.mean_noise + shock).T
