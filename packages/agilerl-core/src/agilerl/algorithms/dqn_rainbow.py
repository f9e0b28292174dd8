"""Rainbow (Hessel et al., 2018): DQN that learns a distribution of returns, on a dueling, noisy
network, from prioritised n-step replay.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms import recipes
from agilerl.algorithms.categorical import RewardStatistics, mean_atom, project, return_bounds
from agilerl.algorithms.dqn import DQN, Networks
from agilerl.algorithms.hyperparameter import Hyperparameter
from agilerl.algorithms.off_policy import Prioritised
from agilerl.batch import WEIGHT_NOISE, Batch, Observation, ReplayBatch
from agilerl.engine.phase import Network, Phase, Policy
from agilerl.envs.spaces import Array
from agilerl.errors import UsageError
from agilerl.hpo.ranges import RLParameter
from agilerl.networks.encoder_head import draw_weight_noise, weight_noise_shape

__all__ = ["RainbowDQN"]


class RainbowBatch(ReplayBatch):
    """With `combined_reward`, it also has the outcome of each window's first step."""

    observation_fields = ("obs", "next_obs", "first_next_obs")
    reward_fields = ("reward", "first_reward")

    def first_step(self) -> ReplayBatch | None:
        own = {k.removeprefix("first_"): v for k, v in vars(self).items() if k.startswith("first_")}
        return ReplayBatch(**own) if own else None


def logits_of(network: Network, obs: Observation, actions: int, noise: Tensor | None) -> Tensor:
    """[batch, actions, atoms], from a value stream and one advantage stream for each action."""
    output = network(obs) if noise is None else network(obs, noise=noise)
    value, advantage = output.unflatten(1, (1 + actions, -1)).split([1, actions], 1)
    return value + advantage - advantage.mean(1, keepdim=True)


def action_values(logits: Tensor) -> Tensor:
    """[batch, actions], counted in atoms. That ranks actions alike on any support."""
    return mean_atom(logits.flatten(0, 1).mT).unflatten(0, logits.shape[:2])


def support(hp: Hyperparameters) -> tuple[Tensor, Tensor]:
    """Unless it is set, it follows the rewards."""
    low, high = return_bounds(hp, headroom=2)
    low = torch.where(hp.v_min.isnan(), low, hp.v_min / hp.reward_scale)
    high = torch.where(hp.v_max.isnan(), high, hp.v_max / hp.reward_scale)
    return low, high.maximum(low + 1e-3)


def categorical_loss(
    actions: int, networks: Networks, batch: RainbowBatch, hp: Hyperparameters
) -> tuple[Tensor, Tensor]:
    online, target = (None, None) if batch.weight_noise is None else batch.weight_noise
    logits = logits_of(networks.actor, batch.obs, actions, online)
    log_p = _select(logits, batch.action).log_softmax(1)

    @torch.no_grad()
    def target_distribution(step: ReplayBatch) -> Tensor:
        after = logits_of(networks.actor_target, step.next_obs, actions, target)
        ranking = logits_of(networks.actor, step.next_obs, actions, online)
        best = step.legal_next(action_values(torch.where(hp.double, ranking, after))).argmax(-1)
        low, high = support(hp)
        shift = (step.reward + (step.discount - 1) * low) * (after.shape[-1] - 1) / (high - low)
        return project(_select(after, best).softmax(1).mT, shift, step.discount).mT

    wanted = target_distribution(batch)
    if first := batch.first_step():
        wanted = wanted + hp.combined_reward * target_distribution(first)
    cross_entropy = -(wanted * log_p).sum(1)
    return cross_entropy, cross_entropy + hp.prior_eps


def _select(logits: Tensor, action: Tensor) -> Tensor:
    chosen = action[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return (logits * chosen[..., None]).sum(1)


def _ranking(actions: int, networks: Networks, batch: Batch) -> Tensor:
    return action_values(logits_of(networks.actor, batch.obs, actions, batch.weight_noise))


class RainbowDQN(DQN):
    """Its actor gives `(1 + actions) * num_atoms` logits: the value stream, then the advantages."""

    algo = "RainbowDQN"
    batch_type = RainbowBatch
    prioritised_replay = Prioritised("alpha", "beta")
    recipe = staticmethod(recipes.rainbow)

    learn_step = DQN.learn_step.with_default(1.0)
    n_step = DQN.n_step.with_default(3)
    eps_end = DQN.eps_end.with_default(
        0.01, search=RLParameter(0.005, 0.1, 0.5, 2), wide=DQN.eps_end.wide
    )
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
        actions = self.count_actions()
        loss = functools.partial(categorical_loss, actions)
        phase = Phase("loss", trains=("actor",), loss=loss, targets=("actor",))
        self.learn_by(RainbowDQN, (phase,), Policy(functools.partial(_ranking, actions)))
        outputs, meaning = (1 + actions) * self.num_atoms, "That is (1 + actions) * num_atoms."
        return {"actor": self.make_actor(outputs, noise_std=self.noise_std, meaning=meaning)}

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        """One draw for the network, and one for its target."""
        shape = weight_noise_shape([self.network("actor")])
        return {WEIGHT_NOISE: draw_weight_noise(self.rng, updates, 2, *shape)} if shape else {}

    def acting_noise(self, peers: Sequence[DQN], rng: np.random.Generator) -> dict[str, Array]:
        shape = weight_noise_shape([peer.network("actor") for peer in peers])
        return {WEIGHT_NOISE: draw_weight_noise(rng, *shape)} if shape else {}

    @property
    def needs_first_steps(self) -> bool:
        return self.combined_reward

    def structure(self) -> dict[str, object]:
        return super().structure() | {"num_atoms": self.num_atoms}


class Hyperparameters(RainbowDQN, RewardStatistics):
    """As the loss reads them."""
