"""What makes one of the core's algorithms a team's: dicts by agent outside, joint values inside."""

import functools
import pkgutil
import warnings
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.plugin_api import (
    ActionFunction,
    Array,
    Episode,
    Evaluator,
    Forward,
    Hyperparameter,
    Part,
    RLAlgorithm,
    Space,
    Step,
    UsageError,
    restore_space,
    space_state,
    translated,
)
from agilerl.protocols import State
from agilerl_marl.algorithms.configuration import (
    UserNetworks,
    central_config,
    configs_by_group,
    networks_by_group,
    restore_encoders,
)
from agilerl_marl.algorithms.groups import Group, as_agent, make_groups
from agilerl_marl.envs.joint import Form
from agilerl_marl.envs.spaces import (
    AgentID,
    ByAgent,
    Info,
    as_array,
    is_missing,
    leaves,
    map_leaves,
    mask_in,
)
from agilerl_marl.envs.tasks import ProbeTeamEnv
from agilerl_marl.envs.team import (
    AGENTS,
    STATE,
    JointObservation,
    JointSpace,
    TeamSpec,
    from_records,
    infos_of,
)
from agilerl_marl.opponents import play_sides, with_random_agents
from agilerl_marl.sides import (
    Detection,
    Sides,
    describe_sides,
    detect_sides,
    one_side,
    read_sides,
)

_Value = TypeVar("_Value")
_NEEDS_INFOS = (
    "This team has learned with action masks, so it knows nothing of illegal actions. Give "
    'them too, as in `act(observations, infos)`, with each under `infos[agent]["action_mask"]`.'
)
GLOBAL_STATE = Hyperparameter[bool | None](
    None,
    "Whether central networks also read `env.state()`. Unset: yes, unless it is huge or "
    "critic_network is given.",
    kind=bool,
    fixed=True,
    unsaved=False,
)
ACTING_ROLES = "actor", "log_std"
WEIGHT_DECAY = Hyperparameter(0.0, "Adam's decoupled weight decay.", low=0)


class LoopMethod:
    """A method for hand-written loops, as AgileRL has it: a function of `compat/agents.py`."""

    def __init__(self, function: str) -> None:
        self._target = f"agilerl_marl.compat.agents:{function}"

    def __get__(self, agent: object, owner: type) -> Callable[..., object]:
        return pkgutil.resolve_name(self._target).__get__(agent, owner)


class GroupParts(NamedTuple):
    """What a group's networks are built from."""

    group: Group
    actor: Part
    critic: Part
    """For a critic that reads only its agent's observation."""


class MultiAgentRLAlgorithm(RLAlgorithm):
    """It stands before a single-agent algorithm in a list of bases.

    Spaces are lists in the order of `agent_ids`, or dicts by id. `net_config`, its `encoder_cls`,
    `actor_network` and `critic_network` are for all agents, or dicts by id or prefix.
    """

    init_hp_keywords: ClassVar[Mapping[str, str]] = {"agent_ids": "agent_ids"}
    flat_actions: ClassVar[bool] = False
    """Whether its joint action is a flat vector, rather than a dict of the agents' actions."""
    local_roles: ClassVar[tuple[str, ...]] = ("actor",)
    """The networks that read only one agent's observation, and any identity."""
    has_one_reward: ClassVar[bool] = False
    """Whether all its agents learn from the score, so that it can have no opposed sides."""
    policy_groups: list[Group]
    side_indices: Sides | None = None
    """`sides`, with each agent as its index."""
    aggregate = "mean"
    """How the environment on which it is about to be scored combines the agents' returns."""
    draws_actions = False
    """Whether it draws its actions in play too. A run sets it if that scores clearly higher."""
    needs_infos = False
    """Whether it has met masks that its observations do not hold."""

    share_policies = Hyperparameter(
        False,
        "Whether agents with one prefix, as in speaker_0 and speaker_1, and equal spaces share "
        "their networks.",
        fixed=True,
    )
    identify_agents = Hyperparameter[bool | None](
        None,
        "Whether shared networks are told which agent they serve. Unset: yes, but for networks "
        "of your own.",
        kind=bool,
        fixed=True,
        unsaved=False,
    )

    if not TYPE_CHECKING:
        test = LoopMethod("team_test")

    @translated
    def __init__(
        self,
        observation_spaces: object = None,
        action_spaces: object = None,
        agent_ids: Sequence[AgentID] | None = None,
        *,
        net_config: Mapping[str, object] | None = None,
        actor_network: UserNetworks = None,
        critic_network: UserNetworks = None,
        **options: Any,
    ) -> None:
        observations = options.pop("observation_space", observation_spaces)
        actions = options.pop("action_space", action_spaces)
        # A run gives the joint spaces, and `blank_for` the saved team.
        team = observations.team if isinstance(observations, JointSpace) else None
        self.team: TeamSpec = options.pop("_team", team) or TeamSpec(
            observations, actions, agent_ids
        )
        self.players, self._given = self.team.names, (net_config, actor_network, critic_network)
        super().__init__(
            *self.team.joint_spaces(self.flat_actions),
            net_config=net_config,
            # The core needs to know only that observations go to networks of the user's own.
            actor_network=None if actor_network is None else nn.ModuleList(),
            **options,
        )
        del self._given

    # What a subclass defines, and what it calls in doing so

    def build_networks(self) -> dict[str, nn.Module]:
        has_own = any(given is not None for given in self._given[1:])
        has_state = self.team.state_space is not None
        if self.identify_agents and has_own:
            raise UsageError("Networks of your own take no identity. Leave identify_agents out.")
        if self._values.get("global_state") and not has_state:
            raise UsageError(
                "Only a run gives a team the environment's state. Leave global_state out."
            )
        self._values["identify_agents"] = not has_own and self.identify_agents is not False
        self._values |= {"global_state": has_state} if "global_state" in self._values else {}
        self.policy_groups = make_groups(self.team, self.share_policies, bool(self.identify_agents))
        networks = self.build_groups(self._group_parts())
        self.connect(tuple(networks))
        return networks

    @abstractmethod
    def build_groups(self, parts: Sequence[GroupParts]) -> dict[str, nn.Module]:
        """The trained networks by name. Refuse an unsupported action space here."""

    @abstractmethod
    def connect(self, networks: tuple[str, ...]) -> None:
        """Set `phases` and `policy` for these networks, which may be those of a saved team."""

    def network_names(self, *roles: str) -> tuple[str, ...]:
        return tuple(group.network_name(role) for group in self.policy_groups for role in roles)

    def _group_parts(self) -> list[GroupParts]:
        team, groups, (net_config, actors, critics) = self.team, self.policy_groups, self._given
        given = zip(
            groups,
            configs_by_group(net_config, team, groups),
            networks_by_group("actor_network", actors, team, groups),
            networks_by_group("critic_network", critics, team, groups),
            strict=True,
        )
        parts = []
        for group, config, actor, critic in given:
            if config and actor is not None and critic is not None:
                raise UsageError("Pass net_config, or networks of your own, not both.")
            space = team.observation_spaces[team.ids[group.indices[0]]]
            actor_part = Part(
                space, config if actor is None else None, actor, None, group.identities
            )
            critic_part = Part(
                space, config if critic is None else None, None, critic, group.identities
            )
            parts.append(GroupParts(group, actor_part, critic_part))
        return parts

    def centralised(self, critic: Part, with_own: bool = False, has_memory: bool = True) -> Part:
        """For a network that reads a `central_view`, perhaps after its own agent's observation."""
        team = self.team
        seen = list(zip(team.names, team.observation_spaces.values(), strict=True))
        whole = spaces.Dict(
            seen + ([] if team.state_space is None else [(STATE, team.state_space)])
        )
        space = spaces.Tuple([critic.observation_space, whole]) if with_own else whole
        config = central_config(critic.net_config or {}, has_memory)
        return Part(space, config, None, critic.critic_network, has_memory=has_memory)

    @property
    def form(self) -> Form:
        """That of an environment in which it is only to act."""
        state = self.team.state_space
        return Form(self.flat_actions, False if state is None else state, self.team.ids)

    @classmethod
    def probe_task(cls, make: Callable[[], gymnasium.Env[object, object]]) -> ProbeTeamEnv:
        """For `agilerl.testing`: a team whose agents each play what `make` makes."""
        return ProbeTeamEnv(make)

    # The agents and their networks

    @property
    def agent_ids(self) -> list[AgentID]:
        return list(self.team.ids)

    @property
    def n_agents(self) -> int:
        return len(self.team.ids)

    @property
    def observation_spaces(self) -> dict[AgentID, Space]:
        return dict(self.team.observation_spaces)

    @property
    def action_spaces(self) -> dict[AgentID, Space]:
        return dict(self.team.action_spaces)

    @property
    def groups(self) -> dict[str, list[AgentID]]:
        """The agents that share each set of networks."""
        return {g.name: [self.team.ids[i] for i in g.indices] for g in self.policy_groups}

    @property
    def actor(self) -> nn.ModuleDict:
        """Each group's actor, as its first agent has it."""
        actors = list(self.actors.values())
        return nn.ModuleDict(
            {g.name.replace(".", "_"): actors[g.indices[0]] for g in self.policy_groups}
        )

    @property
    def actors(self) -> dict[AgentID, nn.Module]:
        return self.networks_by_agent("actor")

    def networks_by_agent(self, role: str) -> dict[AgentID, nn.Module]:
        """`role` is a network's name in the single-agent algorithm, such as `critic_target`."""
        found = {}
        for group in self.policy_groups:
            network = getattr(self, group.network_name(role))
            context = None
            if role == "critic" and group.network_name("context") in self.networks():
                context = self.network(group.network_name("context"))
            is_told = context is not None or (
                group.identities and role.removesuffix("_target") in self.local_roles
            )
            for place, index in enumerate(group.indices):
                found[index] = as_agent(network, group, place, context) if is_told else network
        return {agent: found[index] for index, agent in enumerate(self.team.ids)}

    # Acting

    @translated
    def preprocess_observation(  # type: ignore[override]
        self, observation: ByAgent[object]
    ) -> dict[AgentID, object]:
        encoded = super().preprocess_observation(self.team.observe_batch(observation))
        assert isinstance(encoded, Mapping)
        by_name = JointObservation[Tensor](encoded).agents
        return for_observed(observation, dict(zip(self.team.ids, by_name.values(), strict=True)))

    def act(  # type: ignore[override]
        self,
        observation: ByAgent[object],
        infos: ByAgent[Info] | None = None,
        *,
        deterministic: bool | None = None,
    ) -> dict[AgentID, object]:
        """Actions for the agents that have an observation, ready for the environment.

        One that has learned with masks from infos needs those. Unless told, it is `deterministic`
        if it does not have `draws_actions`.
        """
        deterministic = not self.draws_actions if deterministic is None else deterministic
        joint = self.team.observe_batch(observation, infos)
        if self.needs_infos:
            _require_masks(infos_of(observation) if infos is None else infos)
        if len(next(leaves(joint))) != 1:
            raise UsageError("`act` takes one observation each. For batches, use `get_action`.")
        single = JointObservation[Array](map_leaves(lambda batch: batch[0], joint))
        actions = self.team.legal_actions(super().act(joint, deterministic=deterministic), single)
        return {
            agent: action
            for agent, action in for_observed(observation, actions).items()
            if not is_missing(map_leaves(lambda x: as_array(x)[None], observation[agent]))
        }

    def drawing(self, forward: Forward, rng: np.random.Generator) -> Forward:
        """`forward` with the noise that turns greedy actions into draws, if it has any."""
        return forward

    def greedy_policy(self, forward: Forward) -> ActionFunction:
        rng = np.random.default_rng(0)
        return super().greedy_policy(self.drawing(forward, rng) if self.draws_actions else forward)

    def note_limits(self, joint: JointObservation[Array]) -> None:
        """Remember whether it has met masks that come from infos."""
        self.needs_infos = self.needs_infos or self.team.is_masked_by_infos(joint.limits)

    # Scoring

    @property
    def sides(self) -> list[list[AgentID]] | None:
        """The agents whose interests go together, or None until it has been scored.

        Each of several sides is scored against opponents that act at random.
        """
        if not self.side_indices:
            return None
        return [[self.team.ids[index] for index in side] for side in self.side_indices]

    @sides.setter
    def sides(self, given: object) -> None:
        self.side_indices = None if given is None else read_sides(given, self.players)

    def evaluation_episodes(
        self,
        evaluator: Evaluator,
        policy: ActionFunction,
        agents: int,
        seeds: Sequence[int],
        watch: Callable[[Step], None] | None,
    ) -> list[list[Episode]]:
        """Episodes against random opponents are not watched, so that no replay gets them."""

        def noting_limits(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
            if not self.needs_infos:
                self.note_limits(from_records(obs))
            return policy(owners, obs, mask, starts)

        sides = self.side_indices = self.side_indices or self.detect_sides(evaluator).sides
        if len(sides) == 1:
            return evaluator.play(noting_limits, agents, seeds, self.players, watch)
        opposed = functools.partial(with_random_agents, self.team, noting_limits, seeds=seeds)
        return play_sides(self.team, sides, self.aggregate, evaluator, opposed, agents, seeds)

    def check_sides(self, sides: Sides) -> None:
        if self.has_one_reward and len(sides) > 1:
            raise UsageError(
                f"{self.algo} learns one value for the whole team, but its interests are opposed: "
                f"{describe_sides(sides, self.players)}. Use MAPPO or MATD3, or give sides=one."
            )

    def detect_sides(self, evaluator: Evaluator) -> Detection:
        evaluator.envs.check_fits(self.observation_space, self.action_space)
        return detect_sides(self.team, evaluator, self.note_limits)

    # State

    def state_dict(self) -> State:
        return super().state_dict() | {
            "sides": self.side_indices and list(map(list, self.side_indices)),
            "needs_masks": self.needs_infos,
            "draws_actions": self.draws_actions,
            "agent_ids": self.agent_ids,
            "action_spaces": [space_state(space) for space in self.team.action_spaces.values()],
        }

    def load_state_dict(self, state: State) -> None:
        if state["algo"] == self.algo:
            actions = _saved_team(state).action_spaces
            shared = state["hyperparameters"]["share_policies"]
            if (actions, shared) != (self.action_spaces, self.share_policies):
                raise UsageError(
                    f"The saved agents have the actions {actions} and share_policies={shared}, "
                    f"but these have {self.action_spaces} and {self.share_policies}."
                )
            self._take_structure(state, _saved_team(state).state_space)
        super().load_state_dict(state)
        self.needs_infos = bool(state.get("needs_masks"))
        self.draws_actions = bool(state.get("draws_actions"))
        sides = state.get("sides", one_side(self.n_agents))  # format 1 scored all as one
        self.side_indices = sides and tuple(map(tuple, sides))

    def start_from(self, state: State, source: type[RLAlgorithm]) -> None:
        if source.algo == self.algo and set(_trained(state)) < set(self.networks()):
            self._take_structure(state, self.team.state_space)
        if issubclass(source, MultiAgentRLAlgorithm):
            saved = _saved_team(state).state_space
            if saved != self.team.state_space:
                raise UsageError(
                    f"The team to start from reads the state {saved}, but this {self.algo} reads "
                    f"{self.team.state_space}. Both need the same global_state."
                )
        super().start_from(state, source)
        self.draws_actions = bool(state.get("draws_actions"))

    @classmethod
    def network_roles(cls, hyperparameters: Mapping[str, object]) -> dict[str, str]:
        """Only what acts passes from one algorithm to another, and only between like groups."""
        groups = [hyperparameters.get(name) for name in ("share_policies", "identify_agents")]
        roles = super().network_roles(hyperparameters).items()
        return {name: f"{role}, for {groups}" for name, role in roles if name in ACTING_ROLES}

    @staticmethod
    def role_of(network: str) -> str:
        return network.partition("_[")[0]

    def _take_structure(self, state: State, state_space: Space | None) -> None:
        """A saved team may differ from this one in what its networks read."""
        saved = state_space, _trained(state), bool(state["hyperparameters"].get("identify_agents"))
        if saved != (self.team.state_space, tuple(self.networks()), self.identify_agents):
            self.team = self.team.with_state(state_space)
            self.observation_space = self.team.joint_spaces(self.flat_actions)[0]
            self.policy_groups = make_groups(self.team, self.share_policies, saved[2])
            self.connect(saved[1])

    @classmethod
    def blank_for(cls, state: State, device: str | torch.device, **objects: object) -> Self:
        if (given := objects.get("encoder_cls")) is not None:
            config, objects["encoder_cls"] = restore_encoders(state["net_config"], given)
            state = {**state, "net_config": config}
        return super().blank_for(state, device, _team=_saved_team(state), **objects)


def for_observed(observations: ByAgent[object], values: ByAgent[_Value]) -> dict[AgentID, _Value]:
    """The values of those agents that have an observation."""
    return {agent: value for agent, value in values.items() if observations.get(agent) is not None}


def _require_masks(infos: ByAgent[Info] | None) -> None:
    if infos is None:
        raise UsageError(_NEEDS_INFOS)
    if all(mask_in(info) is None for info in infos.values() if isinstance(info, Mapping)):
        warnings.warn(_NEEDS_INFOS, stacklevel=3)


def _saved_team(state: State) -> TeamSpec:
    joint = restore_space(state["observation_space"])
    assert isinstance(joint, spaces.Dict)
    observations = joint[AGENTS]
    assert isinstance(observations, spaces.Dict)
    actions = list(map(restore_space, state["action_spaces"]))
    team = TeamSpec(list(observations.values()), actions, state["agent_ids"])
    return team.with_state(joint.spaces.get(STATE))


def _trained(state: State) -> tuple[str, ...]:
    return tuple(name for name in state["networks"] if not name.endswith("_target"))
