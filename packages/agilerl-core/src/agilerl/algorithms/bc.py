"""Behaviour cloning: the policy under which a dataset's actions are most likely."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms import recipes
from agilerl.algorithms.hyperparameter import STEP_SIZE, AsTensors, ByRow, Hyperparameter
from agilerl.algorithms.off_policy import OffPolicyAlgorithm
from agilerl.batch import Batch, ReplayBatch
from agilerl.engine.phase import Network, Phase, Policy
from agilerl.envs.spaces import Array
from agilerl.errors import UsageError
from agilerl.hpo.ranges import RLParameter
from agilerl.networks.distributions import Distribution, DistributionInputs, Draws
from agilerl.networks.parameter import LearnedVector

__all__ = ["BC"]

_LEAST_LOG_STD = -4
"""Actions that the observation determines exactly would drive the deviation to 0."""


class Networks:
    actor: Network
    log_std: Callable[[], Tensor]
    """Only for Box actions."""


def parameters(distribution: Distribution, networks: Networks, batch: Batch) -> Tensor:
    """The logits or means, and then any log deviations."""
    output = networks.actor(batch.obs)
    if not distribution.deviations:
        return output
    log_std = networks.log_std().clamp(min=_LEAST_LOG_STD)
    return torch.cat([output, log_std.expand_as(output)], 1)


def _inputs(distribution: Distribution, flat: Tensor, mask: Tensor | None) -> DistributionInputs:
    output, log_std = flat[:, : distribution.outputs], flat[:, distribution.outputs :]
    if distribution.deviations:
        return DistributionInputs(output, None, log_std)
    return DistributionInputs(output, output == output if mask is None else mask, None)


def likelihood_loss(
    distribution: Distribution, networks: Networks, batch: ReplayBatch, hp: AsTensors
) -> Tensor:
    inputs = _inputs(distribution, parameters(distribution, networks, batch), None)
    return -distribution.score(inputs, batch.action)[0]


class BC(OffPolicyAlgorithm):
    """Imitates a dataset, whatever its rewards."""

    algo = "BC"
    meant_for_datasets = needs_dataset = True
    recipe = staticmethod(recipes.bc)

    # It learns no values, so these are no hyperparameters of its.
    learn_step = gamma = n_step = tau = 1
    lr = Hyperparameter(
        1e-3, "Adam's step size.", above=0, search=RLParameter(2e-4, 3e-3, 0.5, 2), wide=STEP_SIZE
    )

    def build_networks(self) -> dict[str, nn.Module]:
        self.distribution = distribution = Distribution(self.action_space)
        networks = {"actor": self.make_actor(distribution.outputs, soft=True)}
        if distribution.deviations:
            networks["log_std"] = LearnedVector(distribution.deviations, -1.0)
        phase = Phase("loss", tuple(networks), functools.partial(likelihood_loss, distribution))
        policy = Policy(functools.partial(parameters, distribution), tuple(networks))
        self.learn_by(BC, (phase,), policy)
        return networks

    @classmethod
    def network_roles(cls, hyperparameters: Mapping[str, object]) -> dict[str, str]:
        return {"actor": "means or logits", "log_std": "deviations"}

    def network_actions(self, stored: Tensor, *batch_shape: int) -> Tensor:
        start = np.ravel(getattr(self.action_space, "start", 0))
        return stored.reshape(*batch_shape, -1).float() - stored.new_tensor(start).float()

    def leaves_a_choice(self, mask: Array) -> bool:
        return self.distribution.leaves_a_choice(mask)

    def choose(self, output: Array, mask: Array) -> Array:
        flat, _ = self.greedy_step(lambda: torch.tensor(output), torch.tensor(mask), torch.zeros(0))
        return self.distribution.to_env(flat.numpy())

    def greedy_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs = _inputs(self.distribution, policy(), mask)
        return self.distribution.sample(inputs, torch.zeros_like(inputs.output)), state

    def sampled_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        inputs = _inputs(self.distribution, policy(), mask)
        return self.distribution.sample(inputs, self.distribution.drawn_noise(draws)), state

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: ByRow,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        raise UsageError("BC gathers no experience. Use `act`.")
