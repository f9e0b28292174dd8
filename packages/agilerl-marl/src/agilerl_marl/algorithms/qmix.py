"""VDN (Sunehag et al., 2018) and QMIX (Rashid et al., 2018).

Each agent values its own actions, and the team's value rises with each of those. So when every
agent takes its best action, that is the team's best. The loss is DQN's, on the team's reward.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agilerl.algorithms import DQN, PPO
from agilerl.plugin_api import (
    Adam,
    Array,
    AsTensors,
    ByRow,
    Forward,
    Hyperparameter,
    Observation,
    Phase,
    Policy,
    ReplayBatch,
    RLParameter,
    SequenceBatch,
    UsageError,
    Wide,
    epsilon_greedy,
)
from agilerl_marl.algorithms import recipes
from agilerl_marl.algorithms.base import (
    GLOBAL_STATE,
    WEIGHT_DECAY,
    GroupParts,
    LoopMethod,
    MultiAgentRLAlgorithm,
)
from agilerl_marl.algorithms.groups import Group, central_view, memory_size, side_by_side
from agilerl_marl.envs.team import JointObservation, TeamSpec, slices

__all__ = ["QMIX", "VDN"]

_FORBIDDEN = -1e9
_UNITS = 32
"""In the mixer's hidden layer."""
_MEAN_REWARD, _LARGEST_REWARD = 0.4, 32
"""Rewards are scaled to that size in a step, as far as this allows."""


def mix(values: Tensor, coefficients: Tensor) -> Tensor:
    """[batch] from [batch, agents], by a network whose weights are given for each row.

    Those by which a value is multiplied are made positive, so the result never falls as one rises.
    The network adds to the values' sum, so that it begins as VDN.
    """
    first, bias, second, offset = coefficients.split(
        [values.shape[1] * _UNITS, _UNITS, _UNITS, 1], 1
    )
    hidden = (values[:, :, None] * first.abs().unflatten(1, (-1, _UNITS))).sum(1) + bias
    return values.sum(1) + (functional.elu(hidden) * second.abs()).mean(1) + offset[:, 0]


class TeamBatch(ReplayBatch):
    obs: Mapping[str, Observation]
    next_obs: Mapping[str, Observation]
    state: Tensor | None = None
    """What recurrent agents act with: their states, side by side."""


class TeamSequences(SequenceBatch):
    obs: Mapping[str, Observation]


@dataclass(frozen=True)
class TeamValues:
    """The team's policy and losses. A list of values has each group's [agents * batch, actions]."""

    team: TeamSpec
    groups: Sequence[Group]
    has_mixer: bool
    is_built_in: bool
    """Whether a network gives a state's value and then its actions' advantages (Wang et al., 2016).
    One of the user's own gives the actions' values.
    """

    def policy(self, networks: object, batch: TeamBatch) -> Tensor:
        """The value of every entry of the flat joint action, and then any next states."""
        obs, count, states = JointObservation[Tensor](batch.obs), len(self.team.ids), []
        if batch.state is None:
            values = self._values(networks, "actor", obs)
        else:
            columns = slices([batch.state.shape[1] // count] * count)
            before = [group.rows(batch.state, columns) for group in self.groups]
            values, after = self._unrolled(networks, "actor", obs, before)
            states.append(side_by_side(self.groups, after))
        # The floor keeps the choice legal even for a network that has diverged.
        joint = side_by_side(self.groups, values)
        joint = torch.where(joint > _FORBIDDEN / 2, joint, _FORBIDDEN / 2)
        return torch.cat([torch.where(obs.limits[0] > 0, joint, _FORBIDDEN), *states], 1)

    def step_loss(self, networks: object, batch: TeamBatch, hp: Hyperparameters) -> Tensor:
        obs, next_obs = (JointObservation[Tensor](x) for x in (batch.obs, batch.next_obs))
        taken = self._taken(networks, obs, self._values(networks, "actor", obs), batch.action)
        with torch.no_grad():
            online, target = (
                self._values(networks, r, next_obs) for r in ("actor", "actor_target")
            )
            best = self._best(networks, next_obs, online, target, hp)
        return (taken - batch.reward / self._unit(hp) - batch.discount * best) ** 2

    def sequence_loss(self, networks: object, batch: TeamSequences, hp: Hyperparameters) -> Tensor:
        obs, count = JointObservation[Tensor](batch.obs), len(batch.action)
        size = memory_size(group.network(networks, "actor") for group in self.groups)
        blank = [batch.reward.new_zeros(len(group.indices) * count, size) for group in self.groups]
        online, _ = self._unrolled(networks, "actor", obs, blank)
        action = functional.pad(batch.action, (0, 0, 0, 1)).flatten(0, 1)
        taken = self._taken(networks, obs, online, action).view(count, -1)[:, :-1]
        with torch.no_grad():
            target, _ = self._unrolled(networks, "actor_target", obs, blank)
            best = self._best(networks, obs, online, target, hp).view(count, -1)
        errors = (
            taken - batch.reward / self._unit(hp) - batch.discount * best.gather(1, batch.ahead)
        )
        return (errors**2 * batch.learned).mean(1)

    def _values(self, networks: object, role: str, obs: JointObservation[Tensor]) -> list[Tensor]:
        outputs = (
            group.for_agents(networks, role)(group.observations(obs)) for group in self.groups
        )
        return list(map(self._of_actions, outputs))

    def _of_actions(self, output: Tensor) -> Tensor:
        if not self.is_built_in:
            return output
        value, advantages = output[:, :1], output[:, 1:]
        return value + advantages - advantages.mean(1, keepdim=True)

    def _unit(self, hp: Hyperparameters) -> Tensor:
        """Of rewards. Unless rare ones are enlarged, the gaps between actions' values are smaller
        than the noise of an update.
        """
        usual, largest = hp.mean_rewards.abs().sum(), hp.extreme_rewards.abs().amax()
        unit = (usual / _MEAN_REWARD).maximum(largest / _LARGEST_REWARD)
        rescales = hp.rescale != 0 if self.is_built_in else hp.rescale == 1  # unset, it is NaN
        return torch.where(rescales & (unit > 0), unit, 1)

    def _unrolled(
        self, networks: object, role: str, obs: JointObservation[Tensor], states: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The values along sequences that start in these states, and the states at their ends."""
        values, after = [], []
        for group, state in zip(self.groups, states, strict=True):
            steps = len(obs.players.present) * len(group.indices) // len(state)
            starts = state.new_zeros(len(state), steps, dtype=torch.bool)
            network = group.for_agents(networks, role)
            output, state = network(group.observations(obs), state=state, starts=starts)
            values.append(self._of_actions(output))
            after.append(state)
        return values, after

    def _taken(
        self,
        networks: object,
        obs: JointObservation[Tensor],
        values: Sequence[Tensor],
        action: Tensor,
    ) -> Tensor:
        """The team's value of a flat joint action."""
        pairs = zip(self.groups, values, strict=True)
        own = ((q * group.rows(action, self.team.entries)).sum(1) for group, q in pairs)
        return self._total(
            networks, "mixer", obs, side_by_side(self.groups, own), obs.players.acting
        )

    def _best(
        self,
        networks: object,
        obs: JointObservation[Tensor],
        online: Sequence[Tensor],
        target: Sequence[Tensor],
        hp: Hyperparameters,
    ) -> Tensor:
        """The targets' value of the best legal joint action."""
        own = []
        for group, mine, theirs in zip(self.groups, online, target, strict=True):
            allowed = group.rows(obs.limits[0], self.team.entries) > 0
            ranking = torch.where(allowed, torch.where(hp.double, mine, theirs), -torch.inf)
            own.append(theirs.gather(1, ranking.argmax(1, keepdim=True)))
        values = side_by_side(self.groups, own)
        return self._total(networks, "mixer_target", obs, values, obs.players.present)

    def _total(
        self,
        networks: object,
        mixer: str,
        obs: JointObservation[Tensor],
        values: Tensor,
        counted: Tensor,
    ) -> Tensor:
        if not self.has_mixer:
            return (values * counted).sum(1)
        return mix(values * counted, getattr(networks, mixer)(central_view(obs, counted)))


class VDN(MultiAgentRLAlgorithm, DQN):
    """For agents that cooperate, each with Discrete actions. Their values are summed."""

    algo = "VDN"
    flat_actions = has_one_reward = True
    batch_type = TeamBatch
    recipe = staticmethod(recipes.value_based)

    share_policies = MultiAgentRLAlgorithm.share_policies.with_default(True)
    gamma = DQN.gamma.with_default(
        0.9, search=RLParameter(0.85, 0.99, 0.6, 1.6, scale="horizon"), wide=DQN.gamma.wide
    )
    batch_size = DQN.batch_size.with_default(128)
    learn_step = DQN.learn_step.with_default(4.0)
    temperature = Hyperparameter(
        0.7,
        "Of the softmax by which an agent explores, in deviations of its actions' values.",
        low=0,
        search=RLParameter(0.3, 1.2, 0.7, 1.4),
        wide=Wide("exploration", 0.3, 2),
    )
    weight_decay = WEIGHT_DECAY
    recurrent = PPO.recurrent.with_default(False, help="Whether each agent has an LSTM.")
    max_seq_len = PPO.max_seq_len.with_default(
        16, help="The steps of an episode from which it learns at once."
    )

    if not TYPE_CHECKING:
        get_action, learn = LoopMethod("vdn_get_action"), LoopMethod("vdn_learn")

    def build_groups(self, parts: Sequence[GroupParts]) -> dict[str, nn.Module]:
        if self.team.options is None:
            raise UsageError(
                f"{self.algo} needs a Discrete action space for every agent, not "
                f"{self.action_spaces}. IPPO and MAPPO take any."
            )
        if any(part.critic.critic_network is not None for part in parts):
            raise UsageError(f"{self.algo} has no critics. Leave critic_network out.")
        self.build_with_memory()
        self._is_built_in = parts[0].actor.actor_network is None
        networks = {
            group.network_name("actor"): self.make_actor(
                self.team.widths[group.indices[0]] + self._is_built_in, soft=True, part=actor
            )
            for group, actor, _ in parts
        }
        memory_size(networks.values())
        return networks

    def connect(self, networks: tuple[str, ...]) -> None:
        values = TeamValues(self.team, self.policy_groups, "mixer" in networks, self._is_built_in)
        loss = values.sequence_loss if self.recurrent else values.step_loss
        phase = Phase(
            "loss", networks, loss, targets=networks, optimizer=Adam(weight_decay="weight_decay")
        )
        self.learn_by(VDN, (phase,), Policy(values.policy, self.network_names("actor")))

    @property
    def reward_shape(self) -> tuple[int, ...]:
        return ()

    @property
    def sequence_length(self) -> int:
        return self.max_seq_len if self.recurrent else 1

    @property
    def state_size(self) -> int:
        return self.n_agents * memory_size(self.networks().values()) if self.recurrent else 0

    def choose(self, output: Array, mask: Array) -> Array:
        return self._flat(output[:, self.team.options].argmax(2))

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: ByRow,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        values, is_legal = self._by_agent(output)
        noisy = _with_noise(values, is_legal, hp.temperature.reshape(-1, 1, 1), rng)
        return self._flat(epsilon_greedy(noisy, is_legal, hp, memory, rng))

    def drawing(self, forward: Forward, rng: np.random.Generator) -> Forward:
        def noisy(owners: Array, obs: Array, **inputs: Array) -> Array:
            output = forward(owners, obs, **inputs)
            output[:, : self.team.width] = self._drawn(output, rng)
            return output

        return noisy

    def _sample(self, inputs: dict[str, Tensor], mask: Array) -> Array:
        return self._drawn(self.next_output(inputs), self.rng)

    def _drawn(self, output: Array, rng: np.random.Generator) -> Array:
        noisy = _with_noise(*self._by_agent(output), self.temperature, rng)
        return self._flat(noisy.argmax(2))

    def _by_agent(self, output: Array) -> tuple[Array, Array]:
        """The values as [rows, agents, actions], and which of them are of a legal action."""
        options = self.team.options
        assert options is not None
        values = output[:, options]
        return values, (np.diff(options, prepend=-1) > 0) & (values > _FORBIDDEN)

    def _flat(self, choices: Array) -> Array:
        """One-hot, from [rows, agents]."""
        assert self.team.options is not None
        flat = np.zeros((len(choices), self.team.width), np.float32)
        flat[np.arange(len(choices))[:, None], choices + self.team.options[:, 0]] = 1
        return flat


def _with_noise(
    values: Array, is_legal: Array, temperature: Array | float, rng: np.random.Generator
) -> Array:
    """The largest is then a draw from the legal actions' softmax."""
    count = np.maximum(is_legal.sum(2, keepdims=True), 1)
    centred = (values - (values * is_legal).sum(2, keepdims=True) / count) * is_legal
    deviation = np.sqrt(np.square(centred).sum(2, keepdims=True) / count)
    return np.where(
        is_legal, centred + temperature * deviation * rng.gumbel(size=values.shape), -np.inf
    )


class QMIX(VDN):
    """VDN whose values are mixed by weights that follow from all observations, and any state."""

    algo = "QMIX"
    recipe = staticmethod(recipes.value_based)

    global_state = GLOBAL_STATE

    def build_groups(self, parts: Sequence[GroupParts]) -> dict[str, nn.Module]:
        networks = super().build_groups(parts)
        part = self.centralised(parts[0].critic, has_memory=False)
        outputs = (self.n_agents + 2) * _UNITS + 1
        return networks | {"mixer": self.make_critic(outputs=outputs, part=part)}


class Hyperparameters(AsTensors, VDN):
    """As the losses read them, with the statistics of rewards."""

    mean_rewards: Tensor
    extreme_rewards: Tensor
