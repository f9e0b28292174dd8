"""Rainbow (Hessel et al., 2018): DQN that learns a distribution of returns, on a dueling, noisy
network, from prioritised n-step replay.
"""

import functools
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agilerl._errors import UsageError
from agilerl.algorithms.core._hyperparameter import Hyperparameter
from agilerl.algorithms.core.registry import RLParameter
from agilerl.algorithms.dqn import DQN, _next_action
from agilerl.engine._learner import WEIGHT_NOISE, Phase, Policy
from agilerl.envs._lanes import Array
from agilerl.networks._noise import draw_weight_noise, weight_noise_shape

__all__ = ["RainbowDQN"]


def _logits(network: Any, obs: Any, actions: int, noise: Tensor | None) -> Tensor:
    """[batch, actions, atoms], from a value stream and one advantage stream for each action."""
    output = network(obs) if noise is None else network(obs, noise=noise)
    value, advantage = output.unflatten(1, (1 + actions, -1)).split([1, actions], 1)
    return value + advantage - advantage.mean(1, keepdim=True)


def _mean_atom(logits: Tensor) -> Tensor:
    """The expected value, counted in atoms. It ranks actions alike on any support."""
    return (logits.softmax(-1) * torch.arange(logits.shape[-1], device=logits.device)).sum(-1)


def _of(action: Tensor, logits: Tensor) -> Tensor:
    chosen = action[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return (logits * chosen[..., None]).sum(1)


def _support(hp: Any) -> tuple[Tensor, Tensor]:
    """Unless it is set: the extreme reward once, and twice the mean one for a whole horizon."""
    horizon = 1 / (1 - hp.gamma).maximum(hp.termination_rate / 10).clamp(min=1e-3)
    steady = (2 * hp.mean_rewards).clamp(*hp.extreme_rewards)  # each is [lowest, highest]
    low, high = hp.extreme_rewards + steady * (horizon - 1)
    low = torch.where(hp.v_min.isnan(), low, hp.v_min / hp.reward_scale)
    high = torch.where(hp.v_max.isnan(), high, hp.v_max / hp.reward_scale)
    return low, high.maximum(low + 1e-3)


def _project(p: Tensor, reward: Tensor, discount: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Move each atom of `p` by one Bellman step, and split its mass between its new neighbours."""
    places = torch.arange(p.shape[1], device=p.device).float()
    gap = (high - low) / (p.shape[1] - 1)
    moved = reward[:, None] + discount[:, None] * (low + gap * places)
    moved = ((moved - low) / gap).clamp(0, p.shape[1] - 1)  # [batch, atoms]
    return (p[:, None] * (1 - (moved[:, None] - places[:, None]).abs()).relu()).sum(2)


def _loss(actions: int, networks: Any, batch: Any, hp: Any) -> tuple[Tensor, Tensor]:
    online, target = getattr(batch, WEIGHT_NOISE, (None, None))
    log_p = _of(batch.action, _logits(networks.actor, batch.obs, actions, online)).log_softmax(1)

    @torch.no_grad()
    def aim(step: Any) -> Tensor:
        logits = _logits(networks.actor_target, step.next_obs, actions, target)
        ranking = _logits(networks.actor, step.next_obs, actions, online)
        best = _next_action(_mean_atom(torch.where(hp.double, ranking, logits)), step)
        return _project(_of(best, logits).softmax(1), step.reward, step.discount, *_support(hp))

    wanted = aim(batch)
    if first := {
        k.removeprefix("first_"): v for k, v in vars(batch).items() if k.startswith("first_")
    }:
        wanted = wanted + hp.combined_reward * aim(SimpleNamespace(**first))
    cross_entropy = -(wanted * log_p).sum(1)
    return cross_entropy, cross_entropy + hp.prior_eps


def _ranking(actions: int, networks: Any, inputs: Any) -> Tensor:
    noise = getattr(inputs, WEIGHT_NOISE, None)
    return _mean_atom(_logits(networks.actor, inputs.obs, actions, noise))


class RainbowDQN(DQN):
    """Its actor gives `(1 + actions) * num_atoms` logits: the value stream, then the advantages."""

    algo = "RainbowDQN"
    _prioritised = True

    learn_step = DQN.learn_step.with_default(1.0)
    n_step = DQN.n_step.with_default(3)
    eps_end = DQN.eps_end.with_default(0.01, search=RLParameter(0.005, 0.1, 0.5, 2))
    alpha = Hyperparameter(0.5, "The exponent of replay priorities. 0 samples evenly.", low=0)
    beta = Hyperparameter(0.5, "How far importance weights undo priorities.", low=0, high=1)
    prior_eps = Hyperparameter(1e-6, "Added to every priority.", low=0)
    num_atoms = Hyperparameter(51, "Points of the support.", low=2, high=1001, fixed=True)
    v_min = Hyperparameter[float | None](None, "The lowest return. Unset: follows the rewards.")
    v_max = Hyperparameter[float | None](None, "The highest return. Unset: follows the rewards.")
    noise_std = Hyperparameter(0.5, "The first scale of the weight noise.", low=0, fixed=True)
    combined_reward = Hyperparameter(False, "Whether the one-step loss joins the n-step one.")

    def build_networks(self) -> dict[str, nn.Module]:
        if self.v_min is not None and self.v_max is not None and self.v_min >= self.v_max:
            raise UsageError(f"v_min ({self.v_min:g}) must be below v_max ({self.v_max:g}).")
        actions = self._count_actions()
        loss = functools.partial(_loss, actions)
        phase = Phase("loss", trains=("actor",), loss=loss, targets=("actor",))
        self.learn_by(RainbowDQN, (phase,), Policy(functools.partial(_ranking, actions)))
        outputs, meaning = (1 + actions) * self.num_atoms, "That is (1 + actions) * num_atoms."
        return {
            "actor": self._builder.actor(outputs, meaning, noisy=True, noise_std=self.noise_std)
        }

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        shape = weight_noise_shape([self.actor])  # one draw for the network, one for its target
        return {WEIGHT_NOISE: draw_weight_noise(self.rng, updates, 2, *shape)} if shape else {}

    def _acting_noise(self, peers: Sequence[Any], rng: np.random.Generator) -> dict[str, Array]:
        shape = weight_noise_shape([peer.actor for peer in peers])
        return {WEIGHT_NOISE: draw_weight_noise(rng, *shape)} if shape else {}

    @property
    def _single_steps_too(self) -> bool:
        return self.combined_reward

    def _structure(self) -> dict[str, Any]:
        return super()._structure() | {"num_atoms": self.num_atoms}

    def get_action(self, obs: Any, action_mask: Any = None, training: bool = True) -> Array:  # type: ignore[override]
        """Greedy actions under fresh weight noise. Your own network explores by `eps_end`."""
        training = training and self.training
        if training and (noise := self._acting_noise([self], self.rng)):
            return self.choose(*self._outputs(obs, action_mask, **noise))
        return super().get_action(obs, self.eps_end * training, action_mask)

    def learn(  # type: ignore[override]
        self,
        experiences: Mapping[str, Any],
        n_experiences: Mapping[str, Any] | None = None,
        per: bool = False,
    ) -> tuple[float, Any, Array | None]:
        """Take one update. Returns the loss and, with `per`, the rows and their new priorities."""
        if per and not {"idxs", "weights"} <= set(experiences.keys()):
            raise UsageError("per=True needs a sample from a PrioritizedReplayBuffer.")
        losses, priorities = self._update(experiences, n_experiences)
        return losses["loss"], experiences["idxs"] if per else None, priorities if per else None
