"""Independent PPO (de Witt et al., 2020), and MAPPO (Yu et al., 2022), with centralised critics.

The policy and the loss are PPO's, called for each group on a view of its agents' rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from agilerl.algorithms import PPO
from agilerl.plugin_api import (
    AsTensors,
    Observation,
    Phase,
    Policy,
    RLParameter,
    RolloutBatch,
    UsageError,
)
from agilerl_marl.algorithms.base import LoopMethod, MultiAgentRLAlgorithm
from agilerl_marl.algorithms.groups import Group, all_observations, concatenate, split_by_agent
from agilerl_marl.envs.team import JointObservation, TeamSpec, slices

__all__ = ["IPPO", "MAPPO"]


class TeamRollout(RolloutBatch):
    """`log_prob`, `advantage` and `target` end in an axis for the agents. `action`, `noise` and
    `state` hold the agents' side by side.
    """

    obs: Mapping[str, Observation]


@dataclass(frozen=True)
class GroupPPO:
    """One group's part of the policy and of the loss. Both give [agents * batch, ...]."""

    team: TeamSpec
    group: Group
    central_critic: bool
    roles: tuple[str, ...]
    """Its networks' names in PPO."""
    single_policy: Callable[..., Tensor]
    single_loss: Callable[..., tuple[Tensor, Tensor]]

    def policy(self, networks: object, batch: TeamRollout) -> Tensor:
        rows = self._inputs(batch)
        rows.noise = self.group.rows(batch.noise, self.team.entries)
        return self.single_policy(self._networks(networks, batch), rows)

    def loss(
        self, networks: object, batch: TeamRollout, hp: Hyperparameters
    ) -> tuple[Tensor, Tensor]:
        team, group, obs = self.team, self.group, JointObservation[Tensor](batch.obs)
        agents, size, rows = range(len(team.ids)), len(group.indices), self._inputs(batch)
        rows.action = group.rows(batch.action, slices([a.action_dim for a in team.actions]))
        rows.log_prob, rows.advantage, rows.target = (
            group.rows(x, agents) for x in (batch.log_prob, batch.advantage, batch.target)
        )
        acting = group.rows(obs.players.acting, agents)
        rows.real = acting.view(len(rows.action), -1)  # [rows, steps of a sequence]
        if batch.starts is not None and batch.real is not None:
            rows.starts = concatenate([batch.starts] * size)
            rows.real = rows.real * concatenate([batch.real] * size)
        # Only the critic learns from an action that the environment forced.
        chosen = 1 - group.rows(obs.limits[1], team.entries).amin(1)
        rows.advantage = rows.advantage.flatten() * chosen
        by_row = SimpleNamespace(**vars(hp) | {"ent_coef": hp.ent_coef * chosen})
        return self.single_loss(self._networks(networks, batch), rows, by_row)

    def _inputs(self, batch: TeamRollout) -> RolloutBatch:
        team, group, obs = self.team, self.group, JointObservation[Tensor](batch.obs)
        rows = RolloutBatch(obs=group.observations(obs))
        allowed = group.rows(obs.limits[0], team.entries) > 0
        spans = team.actions[group.indices[0]].spans
        if masks := [allowed[:, entries] for kind, entries in spans if kind != "box"]:
            rows.mask = torch.cat(masks, 1)
        if batch.state is not None:
            count = len(team.ids)
            rows.state = group.rows(batch.state, slices([batch.state.shape[1] // count] * count))
        return rows

    def _networks(self, networks: object, batch: TeamRollout) -> SimpleNamespace:
        view = {role: self.group.network(networks, role) for role in self.roles}
        if self.central_critic:
            obs, critic = JointObservation[Tensor](batch.obs), view["critic"]
            seen = all_observations(obs, obs.players.present)
            everyone = concatenate([seen] * len(self.group.indices))
            view["critic"] = lambda local, **state: critic((local, everyone), **state)
        return SimpleNamespace(**view)


@dataclass(frozen=True)
class TeamPPO:
    """The team's policy and loss, from its groups'."""

    team: TeamSpec
    groups: Sequence[Group]
    parts: Sequence[GroupPPO]

    def policy(self, networks: object, batch: TeamRollout) -> Tensor:
        """All the agents' actions, then their log-probabilities, entropies, values and states."""
        outputs = split_by_agent(self.groups, (part.policy(networks, batch) for part in self.parts))
        fields = [
            output.split([actions.action_dim, 1, 1, 1, output.shape[1] - actions.action_dim - 3], 1)
            for output, actions in zip(outputs, self.team.actions, strict=True)
        ]
        return torch.cat([x for field in zip(*fields, strict=True) for x in field if x.shape[1]], 1)

    def loss(
        self, networks: object, batch: TeamRollout, hp: Hyperparameters
    ) -> tuple[Tensor, Tensor]:
        """The loss and the divergence, each [batch, agents]."""
        results = zip(*(part.loss(networks, batch, hp) for part in self.parts), strict=True)
        loss, divergence = (torch.stack(split_by_agent(self.groups, rows), 1) for rows in results)
        return loss, divergence


class IPPO(MultiAgentRLAlgorithm, PPO):
    """For any actions. An agent's actor and critic read only its own observation."""

    algo = "IPPO"
    schedule = (1_000_000, 4_096)
    prefers_halving = False
    central_critics: ClassVar[bool] = False

    share_policies = MultiAgentRLAlgorithm.share_policies.with_default(True)
    gamma = PPO.gamma.with_default(
        0.95, search=RLParameter(0.9, 0.99, 0.5, 2, scale="horizon"), wide=PPO.gamma.wide
    )
    lr = PPO.lr.with_default(1e-3, search=RLParameter(2e-4, 2e-3, 0.5, 2), wide=PPO.lr.wide)
    noise_hold = PPO.noise_hold.with_default(1.0, search=None)

    if not TYPE_CHECKING:
        get_action, learn = LoopMethod("ippo_get_action"), LoopMethod("ippo_learn")

    def build_networks(self) -> dict[str, nn.Module]:
        team, networks, parts = self.team, dict[str, nn.Module](), []
        for group, actor, critic in self.group_parts():
            critic = self.centralised(critic, with_own=True) if self.central_critics else critic
            space = team.actions[group.indices[0]].space
            by_role, policy, loss = self.make_actor_critic(space, actor, critic)
            networks |= {group.network_name(role): network for role, network in by_role.items()}
            parts.append(GroupPPO(team, group, self.central_critics, tuple(by_role), policy, loss))
        if len(_state_sizes(networks)) > 1:
            raise UsageError("Every agent needs the same size of memory. Give all one LSTM config.")
        ppo = TeamPPO(team, self.policy_groups, parts)
        phase = Phase("loss", tuple(networks), ppo.loss, clip="max_grad_norm")
        self.learn_by(IPPO, (phase,), Policy(ppo.policy, tuple(networks)))
        if unknown := {name for phase in self.phases for name in phase.trains} - networks.keys():
            raise UsageError(
                f"{type(self).__name__}'s phases train {min(unknown)!r}, but a team's networks "
                f"are {list(networks)}."
            )
        return networks

    @property
    def state_size(self) -> int:
        """Of the whole team: every agent's actor and critic."""
        return 2 * self.n_agents * sum(_state_sizes(self.networks()))


class MAPPO(IPPO):
    """IPPO whose critics read every agent's observation, after that of the agent they value."""

    algo = "MAPPO"
    central_critics = True


class Hyperparameters(AsTensors, IPPO):
    """As the loss reads them."""


def _state_sizes(networks: Mapping[str, Any]) -> set[int]:
    recurrent = (
        net for net in networks.values() if hasattr(getattr(net, "memory", 0), "state_size")
    )
    return {network.memory.state_size for network in recurrent}
