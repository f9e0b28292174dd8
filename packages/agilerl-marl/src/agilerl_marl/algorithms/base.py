"""What makes one of the core's algorithms a team's: dicts by agent outside, joint values inside."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
from gymnasium import spaces
from torch import nn

from agilerl.plugin_api import Hyperparameter, Part, UsageError, restore_space, space_state
from agilerl.protocols import State
from agilerl_marl.algorithms.groups import (
    Group,
    central,
    configs,
    encoders_again,
    make_groups,
    modules,
)
from agilerl_marl.algorithms.scored import ScoredTeam
from agilerl_marl.envs.actions import mask_in
from agilerl_marl.envs.probe import SideBySide
from agilerl_marl.envs.team import AGENTS, Team, limits_of
from agilerl_marl.envs.trees import ByAgent, array, leaves, mapped, missing


class MultiAgentRLAlgorithm(ScoredTeam):
    """It stands before a single-agent algorithm in a list of bases.

    Spaces are lists in the order of `agent_ids`, or dicts by id. `net_config`, its `encoder_cls`,
    `actor_network` and `critic_network` are for all agents, or dicts by id or prefix.
    """

    init_hp_keywords: ClassVar[Mapping[str, str]] = {"agent_ids": "agent_ids"}

    share_policies = Hyperparameter(
        False,
        "Whether agents with one prefix, as in speaker_0 and speaker_1, and equal spaces share "
        "their networks.",
        fixed=True,
    )

    def __init__(
        self,
        observation_spaces: Any = None,
        action_spaces: Any = None,
        agent_ids: Sequence[Any] | None = None,
        *,
        net_config: Mapping[str, Any] | None = None,
        actor_network: Any = None,
        critic_network: Any = None,
        **options: Any,
    ) -> None:
        observed = options.pop("observation_space", observation_spaces)
        acted = options.pop("action_space", action_spaces)
        team = options.pop("_team", None) or getattr(observed, "team", None)
        self._team = team = team or Team(observed, acted, agent_ids)
        self.players, self._given = team.names, (net_config, actor_network, critic_network)
        super().__init__(
            *team.joint_spaces(self._flat_actions),
            net_config=net_config,
            # The core needs to know only that observations go to networks of the user's own.
            actor_network=None if actor_network is None else nn.ModuleList(),
            **options,
        )
        del self._given

    def _plan(self) -> list[tuple[Group, Part, Part]]:
        """For `build_networks`: each group, with what its actor and its critics are made from.

        The critics read its own observation here.
        """
        team, (config, actors, critics) = self._team, self._given
        self._groups = groups = make_groups(team, self.share_policies)
        rows = zip(
            groups,
            configs(config, team, groups),
            modules("actor_network", actors, team, groups),
            modules("critic_network", critics, team, groups),
            strict=True,
        )
        plan = []
        for group, own, actor, critic in rows:
            space = team.observation_spaces[team.ids[group.places[0]]]
            if own and actor is not None and critic is not None:
                raise UsageError("Pass net_config, or networks of your own, not both.")
            actor_part = Part(space, own if actor is None else None, actor)
            plan.append(
                (group, actor_part, Part(space, own if critic is None else None, None, critic))
            )
        return plan

    def _central(self, critic: Part, with_own: bool = False) -> Part:
        """For critics that read every agent's observation, perhaps after their own agent's."""
        space = self.observation_space[AGENTS]  # type: ignore[index]
        space = spaces.Tuple([critic.observation_space, space]) if with_own else space
        return Part(space, central(critic.net_config or {}), None, critic.critic_network)

    @classmethod
    def probe_task(cls, make: Callable[[], Any]) -> Any:
        """For `agilerl.testing`: a team whose agents each play what `make` makes."""
        return SideBySide(make)

    @property
    def agent_ids(self) -> list[Any]:
        return list(self._team.ids)

    @property
    def n_agents(self) -> int:
        return len(self._team.ids)

    @property
    def observation_spaces(self) -> dict[Any, Any]:
        return dict(self._team.observation_spaces)

    @property
    def action_spaces(self) -> dict[Any, Any]:
        return dict(self._team.action_spaces)

    @property
    def groups(self) -> dict[str, list[Any]]:
        """The agents that share each set of networks."""
        return {group.name: [self._team.ids[i] for i in group.places] for group in self._groups}

    @property
    def actor(self) -> nn.ModuleDict:
        """Each group's actor."""
        actors = {g.name.replace(".", "_"): getattr(self, g.network("actor")) for g in self._groups}
        return nn.ModuleDict(actors)

    @property
    def actors(self) -> dict[Any, nn.Module]:
        return self.networks_by_agent("actor")

    def networks_by_agent(self, role: str) -> dict[Any, nn.Module]:
        """`role` is a network's name in the single-agent algorithm, such as `critic_target`."""
        owners = {place: group for group in self._groups for place in group.places}
        return {a: getattr(self, owners[i].network(role)) for i, a in enumerate(self._team.ids)}

    def preprocess_observation(self, observation: ByAgent) -> dict[Any, Any]:
        encoded = super().preprocess_observation(self._team.observe_batch(observation))[AGENTS]
        return self._given_only(
            observation, dict(zip(self._team.ids, encoded.values(), strict=True))
        )

    def act(self, observation: ByAgent, infos: ByAgent | None = None) -> dict[Any, Any]:
        """Greedy actions for the agents that have an observation, ready for the environment.

        One that has learned with masks from infos needs those.
        """
        joint = self._team.observe_batch(observation, infos)
        if self._needs_masks:
            _ask_for_masks(getattr(observation, "infos", None) if infos is None else infos)
        if len(next(leaves(joint))) != 1:
            raise UsageError("`act` takes one observation each. For batches, use `get_action`.")
        single = mapped(lambda batch: batch[0], joint)
        actions = self._team.legal_actions(super().act(joint), single)
        return {
            a: own
            for a, own in self._given_only(observation, actions).items()
            if not missing(mapped(lambda x: array(x)[None], observation[a]))
        }

    def _observe(self, obs: ByAgent, infos: ByAgent | None) -> dict[str, Any]:
        joint = self._team.observe_batch(obs, infos)
        self._needs_masks = self._needs_masks or self._team.masked_from_outside(limits_of(joint))
        return joint

    def _given_only(self, observation: ByAgent, values: ByAgent) -> dict[Any, Any]:
        return {a: value for a, value in values.items() if observation.get(a) is not None}

    def state_dict(self) -> State:
        actions = [space_state(space) for space in self._team.action_spaces.values()]
        own = {"agent_ids": self.agent_ids, "action_spaces": actions}
        return super().state_dict() | own

    def load_state_dict(self, state: State) -> None:
        if state["algo"] == self.algo:
            shared = state["hyperparameters"]["share_policies"]
            theirs = _saved_team(state).action_spaces, shared
            if theirs != (self.action_spaces, self.share_policies):
                raise UsageError(
                    f"The saved agents have the actions {theirs[0]} and share_policies={shared}, "
                    f"but these have {self.action_spaces} and {self.share_policies}."
                )
        super().load_state_dict(state)

    @classmethod
    def blank_for(cls, state: State, device: str | torch.device, **objects: Any) -> Self:
        if (given := objects.get("encoder_cls")) is not None:
            config, objects["encoder_cls"] = encoders_again(state["net_config"], given)
            state = {**state, "net_config": config}
        return super().blank_for(state, device, _team=_saved_team(state), **objects)


def _ask_for_masks(infos: ByAgent | None) -> None:
    cause = (
        "This team has learned with action masks, so it knows nothing of illegal actions. Give "
        'them too, as in `act(observations, infos)`, with each under `infos[agent]["action_mask"]`.'
    )
    if infos is None:
        raise UsageError(cause)
    if all(mask_in(own) is None for own in infos.values() if isinstance(own, Mapping)):
        warnings.warn(cause, stacklevel=3)


def _saved_team(state: State) -> Team:
    observed = restore_space(state["observation_space"])[AGENTS]  # type: ignore[index]
    actions = list(map(restore_space, state["action_spaces"]))
    return Team(list(observed.values()), actions, state["agent_ids"])
