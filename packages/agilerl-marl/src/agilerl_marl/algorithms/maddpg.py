"""MADDPG (Lowe et al., 2017) and MATD3 (Ackermann et al., 2019).

Each actor reads its own observation, and each critic every agent's observation and action. The
losses are DDPG's and TD3's, called on views in which one agent's sample is a row.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms import DDPG, TD3
from agilerl.plugin_api import (
    Array,
    AsTensors,
    ByRow,
    Hyperparameter,
    Observation,
    Phase,
    Policy,
    ReplayBatch,
    RLParameter,
    UsageError,
)
from agilerl_marl.algorithms import recipes
from agilerl_marl.algorithms.base import GLOBAL_STATE, GroupParts, LoopMethod, MultiAgentRLAlgorithm
from agilerl_marl.algorithms.groups import Group, central_view, concatenate, side_by_side
from agilerl_marl.envs.spaces import FlatActions
from agilerl_marl.envs.team import JointObservation, TeamSpec

__all__ = ["MADDPG", "MATD3"]

_FORBIDDEN = -1e9


class TeamBatch(ReplayBatch):
    """`reward` and `discount` are [batch, agents], and `action` is the flat joint action."""

    obs: Mapping[str, Observation]
    next_obs: Mapping[str, Observation]
    gumbel: Tensor
    """Like `action`. Present only if some action is discrete."""


class RelaxedActions:
    """Any action as a deterministic actor's output, in a form through which a gradient can flow.

    An output is a number from -1 to 1 for each entry of the flat action. For a Box it is the
    action. For a choice or a bit it is a preference, which a temperature makes the logit of a
    straight-through Gumbel-softmax (Jang et al., 2017).
    """

    def __init__(self, team: TeamSpec) -> None:
        self._team = team
        self._discrete = np.concatenate([actions.discrete for actions in team.actions])
        self.has_discrete = bool(self._discrete.any())
        self._spans = [
            (kind, slice(agent.start + entries.start, agent.start + entries.stop))
            for actions, agent in zip(team.actions, team.entries, strict=True)
            for kind, entries in actions.spans
        ]

    def masked(self, output: Tensor, obs: JointObservation[Tensor]) -> Tensor:
        """With the lowest preference for what is not allowed."""
        if not self.has_discrete:
            return output
        forbidden = (obs.limits[0] == 0) & (output.new_tensor(self._discrete) > 0)
        return torch.where(forbidden, _FORBIDDEN, output)

    def noise(self, rng: np.random.Generator, *shape: int) -> Array:
        """Gumbel for choices and logistic for bits, so that the argmax or the sign is a draw."""
        uniform = rng.random((*shape, self._team.width), np.float32).clip(1e-9)
        noise = -np.log(-np.log(uniform))
        for entries in (entries for kind, entries in self._spans if kind == "bits"):
            noise[..., entries] = np.log(uniform[..., entries] / (1 - uniform[..., entries]))
        return noise

    def hardened(self, output: Array, noise: Array | float = 0) -> Array:
        """With each preference made 1 or -1."""
        result, noisy = output.copy(), output + noise
        for kind, entries in self._spans:
            if kind != "box":
                logits = noisy[:, entries]
                best = np.arange(logits.shape[1]) == logits.argmax(1)[:, None]
                result[:, entries] = np.where(best if kind == "choice" else logits > 0, 1, -1)
        return result

    def action(
        self,
        group: Group,
        output: Tensor,
        obs: JointObservation[Tensor],
        sampling: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """A group's rows of actions as a critic reads them, after masks and forced values.

        With `sampling`, a noise and a temperature, each is drawn, with a soft sample's gradient.
        """
        actions, entries = self._team.actions[group.indices[0]], self._team.entries
        allowed, forced = (group.rows(limit, entries) for limit in obs.limits.unbind(0))
        parts = []
        for kind, span in actions.spans:
            logits = output[:, span]
            if kind == "box":
                parts.append(logits)
                continue
            if sampling:
                noise, temperature = sampling
                logits = logits / temperature + group.rows(noise, entries)[:, span]
            logits = torch.where(allowed[:, span] > 0, logits, _FORBIDDEN)
            options = torch.arange(logits.shape[1], device=logits.device)
            hard = logits.argmax(1, keepdim=True) == options if kind == "choice" else logits > 0
            if sampling:
                soft = logits.softmax(1) if kind == "choice" else logits.sigmoid()
                parts.append(hard.float() + soft - soft.detach())
            else:
                parts.append(hard.float())
        centre, half = output.new_tensor(_centre_and_half_range(actions))
        chosen = torch.cat(parts, 1) if len(parts) > 1 else parts[0]
        return torch.where(forced > 0, (allowed - centre) / half, chosen)


def _centre_and_half_range(actions: FlatActions) -> Array:
    low, high = actions.bounds.astype(np.float64)
    box = np.stack([(high + low) / 2, np.maximum((high - low) / 2, 1e-30)])
    return np.where(actions.discrete, [[0], [1]], box)


@dataclass(frozen=True)
class CentralisedCritics:
    """The team's policy, and its losses from a `single` agent's. Each loss is [batch, agents].

    A group's critic has an output for each of its agents.
    """

    team: TeamSpec
    groups: Sequence[Group]
    relaxed: RelaxedActions
    critics: tuple[str, ...]
    """Their names in the single-agent algorithm."""

    def policy(self, networks: object, batch: TeamBatch) -> Tensor:
        outputs = self._outputs(networks, "actor", batch.obs)
        return self.relaxed.masked(outputs, JointObservation(batch.obs))

    def critic_loss(
        self, single: Callable[..., Tensor], networks: object, batch: TeamBatch, hp: Hyperparameters
    ) -> Tensor:
        obs, next_obs = map(JointObservation[Tensor], (batch.obs, batch.next_obs))
        acted, present = obs.players.acting, next_obs.players.present  # [batch, agents]
        now, later = self._values(networks, obs, acted), self._values(networks, next_obs, present)
        view = {"actor_target": functools.partial(self._outputs, networks, "actor_target")}
        for role in self.critics:
            view[role] = functools.partial(now, role)
            view[f"{role}_target"] = functools.partial(later, f"{role}_target")
        rows = batch.replace(reward=batch.reward.mT.flatten(), discount=batch.discount.mT.flatten())
        errors = single(SimpleNamespace(**view), rows, hp)  # [agents * batch]
        # There is no value to bootstrap from where an agent is absent from the next step.
        return errors.view(acted.mT.shape).mT * acted * torch.where(batch.discount > 0, present, 1)

    def actor_loss(
        self, single: Callable[..., Tensor], networks: object, batch: TeamBatch, hp: Hyperparameters
    ) -> Tensor:
        obs = JointObservation[Tensor](batch.obs)
        acted = obs.players.acting
        seen, stored = central_view(obs, acted), self._actions(batch.action, obs, acted)
        sampling = (batch.gumbel, hp.temperature) if self.relaxed.has_discrete else None

        def values(group: Group, _: Observation, outputs: Tensor) -> Tensor:
            """Each agent's value if it alone changed its action."""
            size, action = len(group.indices), self.relaxed.action(group, outputs, obs, sampling)
            fresh = side_by_side(self.groups, (stored | {group: action}).values())
            if size > 1:
                owners = np.repeat(np.arange(len(self.team.ids)), self.team.widths)
                is_own = fresh.new_tensor(owners == np.array(group.indices)[:, None, None]) > 0
                joint = side_by_side(self.groups, stored.values())
                fresh = torch.where(is_own, fresh, joint).flatten(0, 1)
            every = group.network(networks, self.critics[0])(concatenate([seen] * size), fresh)
            own = torch.eye(size, device=every.device)[:, None]
            return (every.view(size, -1, size) * own).sum(2).view(-1, 1)

        def loss(group: Group) -> Tensor:
            critic = {self.critics[0]: functools.partial(values, group)}
            view = SimpleNamespace(actor=group.for_agents(networks, "actor"), **critic)
            return single(view, ReplayBatch(obs=group.observations(obs)), hp)

        return side_by_side(self.groups, map(loss, self.groups)) * acted

    def _outputs(self, networks: object, role: str, obs: Mapping[str, Observation]) -> Tensor:
        """All the actors', as [batch, joint width]."""
        joint = JointObservation[Tensor](obs)
        rows = (
            group.for_agents(networks, role)(group.observations(joint)) for group in self.groups
        )
        return side_by_side(self.groups, rows)

    def _actions(
        self, outputs: Tensor, obs: JointObservation[Tensor], present: Tensor
    ) -> dict[Group, Tensor]:
        """Each group's rows, with zeros for an agent that is not `present`."""
        return {
            group: self.relaxed.action(group, group.rows(outputs, self.team.entries), obs)
            * group.rows(present)[:, None]
            for group in self.groups
        }

    def _values(
        self, networks: object, obs: JointObservation[Tensor], present: Tensor
    ) -> Callable[[str, Observation, Tensor], Tensor]:
        """The critics of a role, at `obs`, as one critic that gives [agents * batch, 1]."""
        seen = central_view(obs, present)

        @functools.cache  # twin critics are given the same outputs
        def joint_action(outputs: Tensor) -> Tensor:
            return side_by_side(self.groups, self._actions(outputs, obs, present).values())

        def values(role: str, _: Observation, outputs: Tensor) -> Tensor:
            critics = (group.network(networks, role) for group in self.groups)
            rows = (critic(seen, joint_action(outputs)).mT.flatten() for critic in critics)
            return side_by_side(self.groups, rows).mT.reshape(-1, 1)

        return values


class MADDPG(MultiAgentRLAlgorithm, DDPG):
    """For discrete actions, bounded Boxes, and Dicts and Tuples of them."""

    algo = "MADDPG"
    flat_actions = True
    recipe = staticmethod(recipes.actor_critic)

    global_state = GLOBAL_STATE
    num_atoms = 1  # no hyperparameter: an output is one agent's value
    action_repeat = 1.0  # nor this: the next step's mask may forbid the action
    gamma = DDPG.gamma.with_default(
        0.95, search=RLParameter(0.9, 0.99, 0.6, 1.6, scale="horizon"), wide=DDPG.gamma.wide
    )
    temperature = Hyperparameter(
        0.4,
        "Divides an actor's preferences, from -1 to 1, when a discrete action is drawn.",
        above=0,
        search=RLParameter(0.25, 0.7, 0.75, 1.33),
    )

    if not TYPE_CHECKING:
        get_action, learn = LoopMethod("maddpg_get_action"), LoopMethod("maddpg_learn")

    def build_groups(self, parts: Sequence[GroupParts]) -> dict[str, nn.Module]:
        if len(self.phases) != 2:
            raise UsageError(f"{self.algo}'s phases must be a critic's and then an actor's.")
        team, self._single_phases = self.team, self.phases
        for agent, actions in zip(team.ids, team.actions, strict=True):
            if not np.isfinite(actions.bounds).all():
                raise UsageError(
                    f"{self.algo} follows a critic's gradient as far as actions go, so {agent}'s "
                    f"{actions.space} needs finite bounds. IPPO and MAPPO take any."
                )
        networks = {}
        for group, actor, critic in parts:
            width, critic = team.widths[group.indices[0]], self.centralised(critic)
            networks[group.network_name("actor")] = self.make_actor(width, soft=True, part=actor)
            for role in self.phases[0].trains:
                network = self.make_critic(team.width, outputs=len(group.indices), part=critic)
                networks[group.network_name(role)] = network
        self._relaxed = RelaxedActions(team)
        return networks

    def connect(self, networks: tuple[str, ...]) -> None:
        team, (critic_phase, actor_phase), names = (
            self.team,
            self._single_phases,
            self.network_names,
        )

        def for_team(phase: Phase, loss: Callable[..., Tensor]) -> Phase:
            trains, targets = names(*phase.trains), names(*phase.targets)
            wrapped = functools.partial(loss, phase.loss)
            return replace(phase, trains=trains, targets=targets, loss=wrapped)

        central = CentralisedCritics(team, self.policy_groups, self._relaxed, critic_phase.trains)
        self.learn_by(MADDPG, self.phases, Policy(central.policy, names("actor")))
        # A subclass's phases are written for one agent too, and so are wrapped in the same way.
        self.phases = (
            for_team(critic_phase, central.critic_loss),
            for_team(actor_phase, central.actor_loss),
        )

    def choose(self, output: Array, mask: Array) -> Array:
        return super().choose(self._relaxed.hardened(output), mask)

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: ByRow,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        noise = np.reshape(hp.temperature, (-1, 1)) * self._relaxed.noise(rng, len(output))
        noisy = self.with_noise(self._relaxed.hardened(output, noise), hp, memory, rng)
        return self.after_warm_up(noisy, hp, rng)

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        noise = super().draw_noise(updates, batch_size)
        if self._relaxed.has_discrete:
            noise["gumbel"] = self._relaxed.noise(self.rng, updates, batch_size)
        return noise


class MATD3(MADDPG, TD3):
    """MADDPG with twin critics and a smoothed target."""

    algo = "MATD3"
    recipe = staticmethod(recipes.actor_critic)
    smooth_actor = False  # no hyperparameter: it needs both critics


class Hyperparameters(AsTensors, MADDPG):
    """As the losses read them."""
