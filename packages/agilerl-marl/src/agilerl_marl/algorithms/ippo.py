"""Independent PPO (de Witt et al., 2020), and MAPPO (Yu et al., 2022), with centralised critics.

The policy and the loss are PPO's, called for each group on a view of its agents' rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms import PPO
from agilerl.plugin_api import (
    Adam,
    Array,
    AsTensors,
    Forward,
    Observation,
    Phase,
    Policy,
    RLParameter,
    RolloutBatch,
    UsageError,
)
from agilerl_marl.algorithms import recipes
from agilerl_marl.algorithms.base import (
    GLOBAL_STATE,
    WEIGHT_DECAY,
    GroupParts,
    LoopMethod,
    MultiAgentRLAlgorithm,
)
from agilerl_marl.algorithms.groups import (
    Group,
    central_view,
    concatenate,
    memory_size,
    side_by_side,
)
from agilerl_marl.envs.team import JointObservation, TeamSpec, slices

__all__ = ["IPPO", "MAPPO"]

_CONTEXT = 32
_ROLES = "actor", "critic", "log_std", "context"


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
    """Its networks' names in PPO, and perhaps `context`."""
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
        size, rows = len(group.indices), self._inputs(batch)
        rows.action = group.rows(batch.action, slices([a.action_dim for a in team.actions]))
        rows.log_prob, rows.advantage, rows.target = (
            group.rows(x) for x in (batch.log_prob, batch.advantage, batch.target)
        )
        acting = group.rows(obs.players.acting)
        rows.real = acting.reshape(len(rows.action), -1)  # [rows, steps of a sequence]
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
        group, obs = self.group, JointObservation[Tensor](batch.obs)
        view = {role: group.network(networks, role) for role in self.roles}
        view |= {role: group.for_agents(networks, role) for role in ("actor", "critic")}
        if "context" in view:
            context = view["context"](central_view(obs, obs.players.present))
            view["critic"] = group.for_agents(networks, "critic", context)
        elif self.central_critic:
            everyone = concatenate([central_view(obs, obs.players.present)] * len(group.indices))
            critic = view["critic"]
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
        by_group = []
        for part in self.parts:
            output, width = (
                part.policy(networks, batch),
                self.team.actions[part.group.indices[0]].action_dim,
            )
            by_group.append(output.split([width, 1, 1, 1, output.shape[1] - width - 3], 1))
        fields = (field for field in zip(*by_group, strict=True) if field[0].shape[1])
        return torch.cat([side_by_side(self.groups, field) for field in fields], 1)

    def loss(
        self, networks: object, batch: TeamRollout, hp: Hyperparameters
    ) -> tuple[Tensor, Tensor]:
        """The loss and the divergence, each [batch, agents]."""
        results = zip(*(part.loss(networks, batch, hp) for part in self.parts), strict=True)
        loss, divergence = (side_by_side(self.groups, rows) for rows in results)
        return loss, divergence


class IPPO(MultiAgentRLAlgorithm, PPO):
    """For any actions. An agent's actor and critic read only its own observation."""

    algo = "IPPO"
    schedule = (1_000_000, 4_096)
    prefers_halving = False
    central_critics: ClassVar[bool] = False
    local_roles: ClassVar[tuple[str, ...]] = ("actor", "critic")
    recipe = staticmethod(recipes.on_policy)

    share_policies = MultiAgentRLAlgorithm.share_policies.with_default(True)
    gamma = PPO.gamma.with_default(
        0.95, search=RLParameter(0.9, 0.99, 0.5, 2, scale="horizon"), wide=PPO.gamma.wide
    )
    lr = PPO.lr.with_default(1e-3, search=RLParameter(2e-4, 2e-3, 0.5, 2), wide=PPO.lr.wide)
    noise_hold = PPO.noise_hold.with_default(1.0, search=None)
    weight_decay = WEIGHT_DECAY

    if not TYPE_CHECKING:
        get_action, learn = LoopMethod("ippo_get_action"), LoopMethod("ippo_learn")

    def build_groups(self, parts: Sequence[GroupParts]) -> dict[str, nn.Module]:
        networks, self._singles = dict[str, nn.Module](), []
        for group, actor, critic in parts:
            context = None
            if self.central_critics and critic.critic_network is None:
                context = self.centralised(critic, has_memory=False)
                critic = replace(critic, extra_inputs=critic.extra_inputs + _CONTEXT)
            elif self.central_critics:
                critic = self.centralised(critic, with_own=True)
            space = self.team.actions[group.indices[0]].space
            by_role, policy, loss = self.make_actor_critic(space, actor, critic)
            if context:
                by_role["context"] = self.make_critic(outputs=_CONTEXT, part=context)
            networks |= {group.network_name(role): network for role, network in by_role.items()}
            self._singles.append((policy, loss))
        memory_size(networks.values())
        return networks

    def connect(self, networks: tuple[str, ...]) -> None:
        team, parts = self.team, []
        for group, (policy, loss) in zip(self.policy_groups, self._singles, strict=True):
            roles = tuple(role for role in _ROLES if group.network_name(role) in networks)
            parts.append(GroupPPO(team, group, self.central_critics, roles, policy, loss))
        ppo = TeamPPO(team, self.policy_groups, parts)
        phase = Phase(
            "loss",
            networks,
            ppo.loss,
            clip="max_grad_norm",
            optimizer=Adam(weight_decay="weight_decay"),
        )
        self.learn_by(IPPO, (phase,), Policy(ppo.policy, networks))
        if unknown := {name for phase in self.phases for name in phase.trains} - set(networks):
            raise UsageError(
                f"{type(self).__name__}'s phases train {min(unknown)!r}, but a team's networks "
                f"are {list(networks)}."
            )

    def drawing(self, forward: Forward, rng: np.random.Generator) -> Forward:
        def noisy(owners: Array, obs: Array, **inputs: Array) -> Array:
            return forward(
                owners, obs, **inputs | {"noise": self.distribution.noise(rng, len(obs))}
            )

        return noisy

    @property
    def state_size(self) -> int:
        """Of the whole team: every agent's actor and critic."""
        return 2 * self.n_agents * memory_size(self.networks().values())


class MAPPO(IPPO):
    """IPPO whose critics also read every agent's observation, and any state.

    A `context` network sums those up once for all the agents of a group, so that the cost grows
    only linearly with them. A critic without one reads them whole, after its agent's observation.
    """

    algo = "MAPPO"
    central_critics = True
    local_roles = ("actor",)
    recipe = staticmethod(recipes.on_policy)

    global_state = GLOBAL_STATE


class Hyperparameters(AsTensors, IPPO):
    """As the loss reads them."""
