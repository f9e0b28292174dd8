"""What a loss or a policy is given. Every tensor has the batch as its first axis."""

from collections.abc import Mapping
from typing import ClassVar, Self, TypeAlias

import torch
from torch import Tensor

Observation: TypeAlias = "Tensor | Mapping[str, Observation] | tuple[Observation, ...]"
"""Encoded for the networks, and nested as the observation space is."""

WEIGHT_NOISE = "weight_noise"
"""The one field that has no batch axis: it is drawn once for the whole update."""


class Batch:
    """Named tensors. To add a field, such as one from `draw_noise`, annotate it in a subclass."""

    observation_fields: ClassVar[tuple[str, ...]] = ("obs", "next_obs")
    """Stored raw, and encoded before a loss sees them."""
    reward_fields: ClassVar[tuple[str, ...]] = ("reward",)
    """Stored raw, and divided by the reward scale before a loss sees them."""

    obs: Observation
    weight: Tensor | None = None
    """Prioritised replay's importance weights. The engine applies them to the loss."""
    weight_noise: Tensor | None = None
    """For noisy layers."""

    def __init__(self, **fields: "Observation | None") -> None:
        vars(self).update(fields)

    def replace(self, **fields: "Observation | None") -> Self:
        """A copy with these fields changed."""
        return type(self)(**vars(self) | fields)


class ReplayBatch(Batch):
    """Transitions of up to `n_step` steps each."""

    action: Tensor
    """A Discrete one counts from 0. An actor-critic's Box action lies between -1 and 1."""
    reward: Tensor
    """The discounted sum over the steps."""
    next_obs: Observation
    discount: Tensor
    """The weight of the value of `next_obs`. It is 0 where the episode terminated."""
    next_action_mask: Tensor
    """Present only if the environment gives masks. `legal_next` works either way."""

    def legal_next(self, values: Tensor, otherwise: float = -torch.inf) -> Tensor:
        """[batch, actions] `values`, with `otherwise` for actions illegal in `next_obs`."""
        if "next_action_mask" not in vars(self):
            return values
        return torch.where(self.next_action_mask.bool(), values, otherwise)


class SequenceBatch(Batch):
    """Stretches of episodes from a replay, for a recurrent agent. Fields are [sequences, steps].

    `obs` has one more step, where the last action led, and is encoded as one row for each.
    """

    action: Tensor
    reward: Tensor
    """The discounted sum over up to `n_step` steps, within the stretch."""
    ahead: Tensor
    """The step that those lead to."""
    discount: Tensor
    """The weight of the value there."""
    learned: Tensor
    """False for padding, and for the steps that only fill the memory."""


class PolicyBatch(Batch):
    """What an on-policy agent acts on."""

    noise: Tensor
    """From which actions are drawn. Zero gives the most likely one."""
    mask: Tensor | None = None
    """True for legal choices, if the action space has any choices."""
    state: Tensor | None = None
    """A recurrent agent's: the actor's and the critic's, side by side."""


class RolloutBatch(PolicyBatch):
    """Steps of a rollout. A recurrent agent's rows are sequences, each with its first `state`."""

    reward_fields = ()

    action: Tensor
    """Choices count from 0. It has the space's shape, or for PPO and for Dict and Tuple spaces
    all the numbers side by side.
    """
    output: Tensor
    """The policy's, when it acted. PPO has `log_prob` instead."""
    log_prob: Tensor
    """PPO's: of `action`, when it was taken."""
    advantage: Tensor
    """If `targets` gives one. PPO's is standardised over the rollout."""
    target: Tensor
    """If `targets` gives one. PPO's is for the critic, in its own scale."""
    starts: Tensor | None = None
    """[sequences, steps]: true where an episode begins."""
    real: Tensor | None = None
    """[sequences, steps]: false for padding."""
