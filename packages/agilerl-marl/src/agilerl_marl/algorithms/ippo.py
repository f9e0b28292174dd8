"""Independent PPO (de Witt et al., 2020), and MAPPO (Yu et al., 2022), whose critics see everyone.

The policy and the loss are PPO's own, called for each group on a view of its agents' rows.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms import PPO
from agilerl.plugin_api import (
    PLAYERS,
    Phase,
    Players,
    Policy,
    RLParameter,
    RolloutBatch,
    UsageError,
    integer,
)
from agilerl.protocols import State
from agilerl_marl.algorithms.base import MultiAgentRLAlgorithm
from agilerl_marl.algorithms.groups import Group
from agilerl_marl.algorithms.lists import Calls, joint_lists
from agilerl_marl.algorithms.views import all_observations, by_agent, in_rows, own_observations
from agilerl_marl.envs.copies import original
from agilerl_marl.envs.team import Team, limits_of, slices
from agilerl_marl.envs.trees import Array, ByAgent

__all__ = ["IPPO", "MAPPO"]


@dataclasses.dataclass(frozen=True)
class _Share:
    """One group's part of the policy and of the loss."""

    team: Team
    group: Group
    central: bool
    roles: tuple[str, ...]
    single_policy: Callable[..., Tensor]
    single_loss: Callable[..., tuple[Tensor, Tensor]]

    def policy(self, networks: Any, inputs: Any) -> Tensor:
        rows = self._inputs(inputs) | {"noise": self._rows(inputs.noise, self.team.entries)}
        return self.single_policy(self._networks(networks, inputs.obs), RolloutBatch(**rows))

    def loss(self, networks: Any, batch: Any, hp: Any) -> tuple[Tensor, Tensor]:
        each, size = range(len(self.team.ids)), len(self.group.places)
        rows = self._inputs(batch)
        rows["action"] = self._rows(batch.action, slices([a.numbers for a in self.team.actions]))
        rows |= {
            k: self._rows(getattr(batch, k), each) for k in ("log_prob", "advantage", "target")
        }
        acting = self._rows(Players.of(batch.obs[PLAYERS]).acting, each)
        rows["real"] = acting.view(len(rows["action"]), -1)  # [rows, steps of a sequence]
        if batch.state is not None:
            rows["starts"] = in_rows([batch.starts] * size)
            rows["real"] = rows["real"] * in_rows([batch.real] * size)
        # Only the critic learns from an action that the environment dictated.
        free = 1 - self._rows(limits_of(batch.obs)[1], self.team.entries).amin(1)
        rows["advantage"] = rows["advantage"].flatten() * free
        hp = SimpleNamespace(**vars(hp) | {"ent_coef": hp.ent_coef * free})
        return self.single_loss(self._networks(networks, batch.obs), RolloutBatch(**rows), hp)

    def _rows(self, joint: Tensor, columns: Sequence[Any]) -> Tensor:
        return in_rows(joint[..., columns[place]] for place in self.group.places)

    def _inputs(self, joint: Any) -> dict[str, Any]:
        rows = {"obs": own_observations(self.group, joint.obs)}
        allowed = self._rows(limits_of(joint.obs)[0], self.team.entries) > 0
        spans = self.team.actions[self.group.places[0]].spans
        if masks := [allowed[:, entries] for kind, entries in spans if kind != "box"]:
            rows["mask"] = torch.cat(masks, 1)
        if joint.state is not None:
            count = len(self.team.ids)
            rows["state"] = self._rows(joint.state, slices([joint.state.shape[1] // count] * count))
        return rows

    def _networks(self, networks: Any, obs: Any) -> Any:
        view = {role: getattr(networks, self.group.network(role)) for role in self.roles}
        if self.central:
            seen, critic = all_observations(obs, Players.of(obs[PLAYERS]).present), view["critic"]
            everyone = in_rows([seen] * len(self.group.places))
            view["critic"] = lambda own, **memory: critic((own, everyone), **memory)
        return SimpleNamespace(**view)


@dataclasses.dataclass(frozen=True)
class _Shares:
    team: Team
    groups: Sequence[Group]
    shares: Sequence[_Share]

    def policy(self, networks: Any, inputs: Any) -> Tensor:
        """PPO's columns, each for every agent before the next."""
        outputs = by_agent(self.groups, (share.policy(networks, inputs) for share in self.shares))
        parts = [
            output.split([own.numbers, 1, 1, 1, output.shape[1] - own.numbers - 3], 1)
            for output, own in zip(outputs, self.team.actions, strict=True)
        ]
        return torch.cat([x for kind in zip(*parts, strict=True) for x in kind if x.shape[1]], 1)

    def loss(self, networks: Any, batch: Any, hp: Any) -> tuple[Tensor, ...]:
        results = zip(*(share.loss(networks, batch, hp) for share in self.shares), strict=True)
        return tuple(torch.stack(by_agent(self.groups, rows), 1) for rows in results)


class IPPO(MultiAgentRLAlgorithm, PPO):
    """For any actions. An agent's actor and critic read only its own observation."""

    algo = "IPPO"
    schedule = (1_000_000, 4_096)
    prefers_halving = False
    _central_critics: ClassVar[bool] = False

    share_policies = MultiAgentRLAlgorithm.share_policies.with_default(True)
    gamma = PPO.gamma.with_default(0.95, search=RLParameter(0.9, 0.99, 0.5, 2, scale="horizon"))
    lr = PPO.lr.with_default(1e-3, search=RLParameter(2e-4, 2e-3, 0.5, 2))
    noise_hold = PPO.noise_hold.with_default(1.0, search=None)

    def build_networks(self) -> dict[str, nn.Module]:
        team, networks, shares = self._team, dict[str, nn.Module](), []
        for group, actor, critic in self._plan():
            critic = self._central(critic, with_own=True) if self._central_critics else critic
            own, policy, loss = self.make_actor_critic(
                team.actions[group.places[0]].space, actor, critic
            )
            networks |= {group.network(role): network for role, network in own.items()}
            shares.append(_Share(team, group, self._central_critics, tuple(own), policy, loss))
        if len(_memory_sizes(networks)) > 1:
            raise UsageError("Every agent needs the same size of memory. Give all one LSTM config.")
        together, self._calls = _Shares(team, self._groups, shares), Calls()
        phase = Phase("loss", tuple(networks), together.loss, clip="max_grad_norm")
        self.learn_by(IPPO, (phase,), Policy(together.policy, tuple(networks)))
        if strangers := {name for own in self.phases for name in own.trains} - networks.keys():
            raise UsageError(
                f"{type(self).__name__}'s phases train {min(strangers)!r}, but a team's networks "
                f"are {list(networks)}."
            )
        return networks

    def get_initial_hidden_state(self, num_envs: int | None = None) -> Array:
        """Zeros for the whole team, with a row for each environment."""
        size = 2 * self.n_agents * sum(_memory_sizes(self.networks()))
        return np.zeros((integer("num_envs", num_envs or self.num_envs), size), np.float32)

    def get_action(
        self, obs: ByAgent, infos: ByAgent | None = None, hidden_state: Any = None
    ) -> tuple[Any, ...]:
        """Dicts by agent of legal actions, their log-probabilities, entropies and values.

        A log-probability is NaN where the agent is absent. A recurrent team also returns its next
        `hidden_state`.
        """
        team, obs = self._team, original(obs)
        joint = self._observe(obs, infos)
        drawn, log_prob, entropy, value, *state = super().get_action(joint, None, hidden_state)
        actions = team.legal_actions(drawn, joint)
        shown = np.where(Players.of(joint[PLAYERS]).acting > 0, log_prob, np.nan)
        if self.training:
            self._calls.add(team, obs, actions, shown, joint, drawn, log_prob, self.learn_step)
        tables = (dict(zip(team.ids, x.T.copy(), strict=True)) for x in (shown, entropy, value))
        return *(self._given_only(obs, each) for each in (actions, *tables)), *state

    def learn(self, experiences: Sequence[Any] | None = None) -> dict[Any, float]:  # type: ignore[override]
        """Run the epochs on PPO's tuple, of dicts by agent. Returns each one's loss."""
        losses: Any = super().learn(joint_lists(self._team, experiences, self._calls))
        self._calls = Calls()
        return dict(zip(self._team.ids, losses, strict=True))

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._calls = Calls()


class MAPPO(IPPO):
    """IPPO whose critics read every agent's observation, after that of the agent they value."""

    algo = "MAPPO"
    _central_critics = True


def _memory_sizes(networks: Mapping[str, Any]) -> set[int]:
    ours = (net for net in networks.values() if hasattr(getattr(net, "memory", 0), "state_size"))
    return {network.memory.state_size for network in ours}
