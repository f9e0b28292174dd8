"""MADDPG (Lowe et al., 2017) and MATD3 (Ackermann et al., 2019).

Each actor reads its own observation, and each critic every agent's observation and action. The
losses are DDPG's and TD3's own, called on views in which one agent's sample is a row.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms import DDPG, TD3
from agilerl.plugin_api import (
    PLAYERS,
    Hyperparameter,
    Players,
    Policy,
    ReplayBatch,
    RLParameter,
    UsageError,
)
from agilerl_marl.algorithms.base import MultiAgentRLAlgorithm
from agilerl_marl.algorithms.batches import joint_batch
from agilerl_marl.algorithms.groups import Group
from agilerl_marl.algorithms.relaxed import Relaxed
from agilerl_marl.algorithms.views import all_observations, by_agent, in_rows, own_observations
from agilerl_marl.envs.copies import original
from agilerl_marl.envs.team import Team
from agilerl_marl.envs.trees import Array, ByAgent

__all__ = ["MADDPG", "MATD3"]


@dataclasses.dataclass(frozen=True)
class _Central:
    """A group's critic has an output for each of its agents."""

    team: Team
    groups: Sequence[Group]
    relaxed: Relaxed
    critics: tuple[str, ...]

    def outputs(self, networks: Any, role: str, obs: Any) -> Tensor:
        rows = (getattr(networks, g.network(role))(own_observations(g, obs)) for g in self.groups)
        return torch.cat(by_agent(self.groups, rows), 1)

    def policy(self, networks: Any, inputs: Any) -> Tensor:
        return self.relaxed.masked(self.outputs(networks, "actor", inputs.obs), inputs.obs)

    def actions(self, outputs: Tensor, obs: Any, there: Tensor) -> list[Tensor]:
        return [
            self.relaxed.taken(place, outputs[:, entries], obs) * there[:, place, None]
            for place, entries in enumerate(self.team.entries)
        ]

    def critic_loss(self, single: Callable[..., Tensor], networks: Any, batch: Any, hp: Any) -> Any:
        acted = Players.of(batch.obs[PLAYERS]).acting  # [batch, agents]
        present = Players.of(batch.next_obs[PLAYERS]).present

        def reader(obs: Any, there: Tensor) -> Callable[[str, Any, Tensor], Tensor]:
            seen = all_observations(obs, there)
            taken = functools.cache(lambda outputs: torch.cat(self.actions(outputs, obs, there), 1))

            def values(role: str, _: Any, outputs: Tensor) -> Tensor:
                critics = (getattr(networks, group.network(role)) for group in self.groups)
                rows = (critic(seen, taken(outputs)).mT.flatten() for critic in critics)
                return torch.cat(by_agent(self.groups, rows))[:, None]

            return values

        now, later = reader(batch.obs, acted), reader(batch.next_obs, present)
        view = {"actor_target": functools.partial(self.outputs, networks, "actor_target")}
        for role in self.critics:
            view[role] = functools.partial(now, role)
            view[f"{role}_target"] = functools.partial(later, f"{role}_target")
        rows = vars(batch) | {k: getattr(batch, k).mT.flatten() for k in ("reward", "discount")}
        errors = single(SimpleNamespace(**view), ReplayBatch(**rows), hp)
        # No value is known for a turn that an agent skips.
        return errors.view(acted.mT.shape).mT * acted * torch.where(batch.discount > 0, present, 1)

    def actor_loss(self, single: Callable[..., Tensor], networks: Any, batch: Any, hp: Any) -> Any:
        acted = Players.of(batch.obs[PLAYERS]).acting
        seen, stored = (
            all_observations(batch.obs, acted),
            self.actions(batch.action, batch.obs, acted),
        )
        drawing = (batch.gumbel, hp.temperature) if self.relaxed.has_discrete else ()

        def values(group: Group, _: Any, outputs: Tensor) -> Tensor:
            """Each agent's, if it alone changed what it did."""
            size, joint = len(group.places), []
            for place, own in zip(group.places, outputs.chunk(size), strict=True):
                taken = self.relaxed.taken(place, own, batch.obs, *drawing)
                joint.append(torch.cat([*stored[:place], taken, *stored[place + 1 :]], 1))
            critic = getattr(networks, group.network(self.critics[0]))
            blocks = critic(in_rows([seen] * size), in_rows(joint)).chunk(size)
            return in_rows(block[:, i, None] for i, block in enumerate(blocks))

        def loss(group: Group) -> Tensor:
            view = {self.critics[0]: functools.partial(values, group)}
            view["actor"] = getattr(networks, group.network("actor"))
            rows = ReplayBatch(obs=own_observations(group, batch.obs))
            return single(SimpleNamespace(**view), rows, hp)

        return torch.stack(by_agent(self.groups, map(loss, self.groups)), 1) * acted


class MADDPG(MultiAgentRLAlgorithm, DDPG):
    """For discrete actions, bounded Boxes, and Dicts and Tuples of them."""

    algo = "MADDPG"
    _flat_actions = True

    gamma = DDPG.gamma.with_default(0.95, search=RLParameter(0.9, 0.99, 0.6, 1.6, scale="horizon"))
    temperature = Hyperparameter(
        0.4,
        "Divides an actor's preferences, from -1 to 1, when a discrete action is drawn.",
        above=0,
        search=RLParameter(0.25, 0.7, 0.75, 1.33),
    )

    def build_networks(self) -> dict[str, nn.Module]:
        if len(self.phases) != 2:
            raise UsageError(f"{self.algo}'s phases must be a critic's and then an actor's.")
        team, (critic_phase, actor_phase) = self._team, self.phases
        for agent, actions in zip(team.ids, team.actions, strict=True):
            if not np.isfinite(actions.bounds).all():
                raise UsageError(
                    f"{self.algo} follows a critic's gradient as far as actions go, so {agent}'s "
                    f"{actions.space} needs finite bounds. IPPO and MAPPO take any."
                )
        networks, plan = {}, self._plan()
        for group, actor, critic in plan:
            width, part = team.actions[group.places[0]].width, self._central(critic)
            networks[group.network("actor")] = self.make_actor(width, soft=True, part=actor)
            for role in critic_phase.trains:
                made = self.make_critic(team.width, outputs=len(group.places), part=part)
                networks[group.network(role)] = made

        def named(roles: Sequence[str]) -> tuple[str, ...]:
            return tuple(group.network(role) for group in self._groups for role in roles)

        self._relaxed = Relaxed(team)
        central = _Central(team, self._groups, self._relaxed, critic_phase.trains)
        self.learn_by(MADDPG, self.phases, Policy(central.policy, named(["actor"])))
        # A subclass's phases are those of one agent too, and are applied to each.
        self.phases = tuple(  # type: ignore[assignment]
            dataclasses.replace(
                phase,
                trains=named(phase.trains),
                targets=named(phase.targets),
                loss=functools.partial(loss, phase.loss),
            )
            for phase, loss in (
                (critic_phase, central.critic_loss),
                (actor_phase, central.actor_loss),
            )
        )
        return networks

    def choose(self, output: Array, mask: Array) -> Array:
        return super().choose(self._relaxed.decided(output), mask)

    def explore(
        self,
        output: Array,
        mask: Array,
        hp: Any,
        memory: dict[str, Array],
        rng: np.random.Generator,
    ) -> Array:
        noise = np.reshape(hp.temperature, (-1, 1)) * self._relaxed.noise(rng, len(output))
        return super().explore(self._relaxed.decided(output, noise), mask, hp, memory, rng)

    def draw_noise(self, updates: int, batch_size: int) -> dict[str, Array]:
        noise = super().draw_noise(updates, batch_size)
        if self._relaxed.has_discrete:
            noise["gumbel"] = self._relaxed.noise(self.rng, updates, batch_size)
        return noise

    def get_action(  # type: ignore[override]
        self, obs: ByAgent, infos: ByAgent | None = None, training: bool = True
    ) -> tuple[dict[Any, Any], dict[Any, Array]]:
        """By agent, a batch of legal actions for the environment, and the same for a buffer.

        Those are flat, with each choice one-hot, and NaN where the agent is absent.
        """
        team = self._team
        joint = self._observe(original(obs), infos)
        actions = team.legal_actions(super().get_action(joint, training), joint)
        acting = Players.of(joint[PLAYERS]).acting > 0
        raw = {
            agent: np.where(acting[:, [place]], own.flatten(actions[agent]), np.nan)
            for place, (agent, own) in enumerate(zip(team.ids, team.actions, strict=True))
        }
        return self._given_only(obs, actions), self._given_only(obs, raw)

    def learn(self, experiences: Any) -> dict[Any, tuple[float | None, float]]:  # type: ignore[override]
        """One update on `(obs, action, reward, next_obs, done)`, each a dict of batches by agent.

        Returns each agent's actor loss, if that was due, and its critics' loss.
        """
        losses: Any = super().learn(joint_batch(self._team, experiences))
        actors = losses[0] or [None] * self.n_agents
        return dict(zip(self._team.ids, zip(actors, losses[1], strict=True), strict=True))


class MATD3(MADDPG, TD3):
    """MADDPG with twin critics and a smoothed target."""

    algo = "MATD3"
