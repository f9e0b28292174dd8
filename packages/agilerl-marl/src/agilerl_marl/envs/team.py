"""All the agents of an environment as one agent, with joint observations and joint actions.

So the core's environments, buffers and engine serve a team unchanged.
"""

import copy
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv

from agilerl.plugin_api import PLAYERS, Array, Players, Space, UsageError, refuse_unknown
from agilerl_marl.envs.spaces import (
    AgentID,
    ByAgent,
    FlatActions,
    Info,
    Leaf,
    as_array,
    blank,
    is_missing,
    leaves,
    map_leaves,
    mask_in,
)

if TYPE_CHECKING:
    from agilerl.plugin_api import Observation

AGENTS, STATE, LIMITS = "agents", "env.state", "agilerl:limits"
ABSENT, FINAL_INFO = "absent", "final_info"
"""Keys in an agent's info from a vector environment: where it does not act, and its last info."""
MAX_AGENTS = 1024
_RULES = frozenset(["action_mask", "action_masks", "env_defined_actions"])
_RECORD_FIELDS = {key: json.dumps([key]) for key in (PLAYERS, LIMITS)}
_Leaf = TypeVar("_Leaf")


class JointObservation(dict[str, Any], Generic[_Leaf]):
    """One of them or a batch, of arrays or of tensors."""

    @property
    def agents(self) -> Mapping[str, "Observation"]:
        """Each agent's observation, by its name."""
        return self[AGENTS]

    @property
    def players(self) -> Players:
        """Each agent's reward, end and presence."""
        return Players.of(self[PLAYERS])

    @property
    def limits(self) -> _Leaf:
        """[2, ..., width]: the masks and forced values for the next joint action."""
        flat = self[LIMITS]
        return flat.reshape(*flat.shape[:-1], 2, -1).swapaxes(0, -2)


def joint_observation(
    by_name: Mapping[str, object], players: Players, limits: Array
) -> JointObservation[Array]:
    flags, flat = np.concatenate(players, -1, dtype=np.float32), np.concatenate(limits, -1)
    return JointObservation({AGENTS: by_name, PLAYERS: flags, LIMITS: flat})


def from_records(rows: Array) -> JointObservation[Array]:
    """The players and limits in a `VecEnv`'s record array of observations."""
    return JointObservation({key: rows[field] for key, field in _RECORD_FIELDS.items()})


class JointSpace(spaces.Dict):
    """A joint observation space. It carries its team to the constructor of an algorithm."""

    team: "TeamSpec"


class VectorObservations(dict[AgentID, object]):
    """A vector environment's observations. They carry their infos, which a buffer is not given."""

    team: "TeamSpec"
    infos: ByAgent[Info]


class TeamSpec:
    """The agents' ids and spaces, and the conversions between dicts by agent and joint values."""

    state_space: Space | None = None
    _blank_state: Mapping[str, object] = {}

    def __init__(
        self, observations: object, actions: object, ids: Iterable[AgentID] | None = None
    ) -> None:
        """The spaces are lists in the order of `ids`, or dicts by id."""
        if ids is None:
            numbered = (f"agent_{i}" for i in range(len(_collection("observation", observations))))
            ids = list(observations if isinstance(observations, Mapping) else numbered)
        self.ids = checked_ids(ids)
        self.names = tuple(map(str, self.ids))
        self.observation_spaces = _spaces_by_id("observation", observations, self.ids)
        self.action_spaces = _spaces_by_id("action", actions, self.ids)
        for agent, space in self.observation_spaces.items():
            if not all(isinstance(leaf, Leaf) for leaf in leaves(space)):
                raise UsageError(
                    f"{agent}'s observation space {space} is not supported. Use Box, Discrete, "
                    "MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
                )
        self.actions = [FlatActions(space) for space in self.action_spaces.values()]
        self.widths = [actions.width for actions in self.actions]
        self.entries = slices(self.widths)
        """Each agent's part of a flat joint action."""
        self.width = self.entries[-1].stop
        self.blanks: dict[str, object] = {
            str(agent): map_leaves(blank, space) for agent, space in self.observation_spaces.items()
        }
        """By name, what stands for the observation of an agent that has had none."""
        self._observes_masks = any(map(_holds_mask, self.observation_spaces.values()))
        self._free = no_limits((), self.width).ravel()
        self._free.flags.writeable = False
        self.options: Array | None = None
        """If all actions are Discrete, their entries as [agents, most], padded by the last."""
        if all(isinstance(space, spaces.Discrete) for space in self.action_spaces.values()):
            first, last = np.array([[e.start, e.stop - 1] for e in self.entries]).T[..., None]
            self.options = np.minimum(first + np.arange(max(self.widths)), last)
            self._starts = np.array([vars(s)["start"] for s in self.action_spaces.values()], int)

    def with_state(self, space: Space | None) -> Self:
        """The same team, whose joint observations also hold a state of the environment."""
        twin = copy.copy(self)
        twin.state_space = space
        twin._blank_state = {} if space is None else {STATE: map_leaves(blank, space)}
        return twin

    @classmethod
    def of(cls, env: ParallelEnv, ids: Sequence[AgentID] | None = None) -> Self:
        """Of a parallel or a vector environment, in its own order or in that of `ids`."""
        if not hasattr(env, "possible_agents"):
            raise UsageError(
                "Expected a PettingZoo parallel environment that lists its possible_agents, or a "
                f"vector of them, not {env!r}."
            )
        if ids is not None and set(ids) != set(env.possible_agents):
            raise UsageError(
                f"The agent was built for {list(ids)}, but the environment has "
                f"{list(env.possible_agents)}."
            )
        order, single = ids or env.possible_agents, "single_" if hasattr(env, "num_envs") else ""
        observations = _spaces_of(env, f"{single}observation", order)
        return cls(observations, _spaces_of(env, f"{single}action", order), order)

    def joint_spaces(self, flat: bool) -> tuple[JointSpace, Space]:
        """The action is a `flat` Box, or else a Dict of the agents' actions."""
        observations, actions = (
            spaces.Dict(list(zip(self.names, by_id.values(), strict=True)))
            for by_id in (self.observation_spaces, self.action_spaces)
        )
        players = spaces.Box(-np.inf, np.inf, (len(Players._fields) * len(self.ids),))
        limits = spaces.Box(-np.inf, np.inf, (2 * self.width,))
        state = [] if self.state_space is None else [(STATE, self.state_space)]
        joint = JointSpace([(AGENTS, observations), *state, (PLAYERS, players), (LIMITS, limits)])
        joint.team = self
        low, high = np.concatenate([agent.bounds for agent in self.actions], 1)
        return joint, spaces.Box(low, high) if flat else actions

    def observe_one(
        self, observations: ByAgent[object], infos: ByAgent[Info], table: Array
    ) -> JointObservation[Array]:
        """`observe` for one environment. Both the observations and `table`, which holds the fields
        of `Players`, are in the team's order.
        """
        if self._observes_masks or not all(
            map(_RULES.isdisjoint, filter(None, map(infos.get, self.ids)))
        ):
            return self.observe(observations, infos, Players(*table))
        by_name = dict(zip(self.names, observations.values(), strict=False))
        flags = table.astype(np.float32).ravel()
        return JointObservation({AGENTS: by_name, PLAYERS: flags, LIMITS: self._free})

    def observe(
        self, observations: ByAgent[object], infos: ByAgent[Info], players: Players
    ) -> JointObservation[Array]:
        """From every agent's observation, or batch. One with no legal action does not act."""
        present = np.array(players.present, np.float32)
        limits = no_limits(present.shape[:-1], self.width)
        for index, (agent, actions) in enumerate(zip(self.ids, self.actions, strict=True)):
            part = limits[..., self.entries[index]]
            stuck = actions.write_limits(part, observations[agent], infos.get(agent) or {})
            if stuck is not np.False_:
                present[..., index] *= ~stuck | (players.truncated[..., index] > 0)
        return joint_observation(
            dict(zip(self.names, map(observations.__getitem__, self.ids), strict=True)),
            players._replace(present=present),
            limits,
        )

    def observe_batch(
        self,
        observations: ByAgent[object],
        infos: ByAgent[Info] | None = None,
        outcome: Players | None = None,
        previous: Mapping[str, object] | None = None,
    ) -> JointObservation[Array]:
        """A batch from a user's dicts, of single observations or of batches.

        Who is present follows from them and from the `outcome` of the step. A missing observation
        is replaced by the `previous` one, or else by a blank. Any state is blank.
        """
        batches, infos = self._batches(observations), infos or infos_of(observations) or {}
        rows = len(next(leaves(batches)))
        zeros = np.zeros((rows, len(self.ids)), np.float32)
        outcome, present = outcome or Players(zeros, zeros, zeros, zeros + 1), zeros.copy()
        for index, (agent, name) in enumerate(zip(self.ids, self.names, strict=True)):
            unseen = np.broadcast_to(agent not in batches or is_missing(batches[agent]), rows)
            absent = np.asarray((infos.get(agent) or {}).get(ABSENT, False), bool)
            present[:, index] = ~unseen & (~absent | (outcome.truncated[:, index] > 0))
            if unseen.any():
                filler = (previous or self.blanks)[name]
                batches[agent] = _filled(unseen, batches.get(agent), filler, self.blanks[name])
        present *= outcome.present * (1 - outcome.terminated)
        joint = self.observe(batches, infos, outcome._replace(present=present))
        joint.update(map_leaves(lambda x: np.repeat(x[None], rows, 0), self._blank_state))
        return joint

    def _batches(self, observations: ByAgent[object]) -> dict[AgentID, object]:
        if not isinstance(observations, Mapping):
            raise UsageError(f"Expected a dict of observations by agent, not {observations!r}.")
        refuse_unknown("agent", map(str, observations), self.names)
        batches = {}
        for agent, space in self.observation_spaces.items():
            try:
                if observations.get(agent) is not None:
                    batches[agent] = map_leaves(_as_batch, space, observations[agent])
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(f"{agent}'s observation does not fit {space}: {error}") from None
        if len(sizes := {len(leaf) for leaf in leaves(batches)}) != 1:
            raise UsageError(f"The observations must be of one batch size, not {sorted(sizes)}.")
        return batches

    def is_masked_by_infos(self, limits: Array) -> bool:
        """Whether a mask forbids something, for an agent whose observation holds no mask."""
        if limits[0].all():
            return False
        # The row of an environment that has not been reset holds only zeros.
        forbidden = (limits[0] == 0) & (limits[1] == 0) & limits[0].any(-1, keepdims=True)
        return any(
            forbidden[..., entries].any() and not _holds_mask(space)
            for space, entries in zip(self.observation_spaces.values(), self.entries, strict=True)
        )

    def legal_actions(
        self, action: Array | Mapping[str, object], observation: JointObservation[Array]
    ) -> dict[AgentID, object]:
        """By agent, from a joint action in either form, or a batch of them."""
        is_free = observation[LIMITS] is self._free
        if isinstance(action, np.ndarray) and self.options is not None:
            # A forced choice is the only one that is allowed.
            legal = action if is_free else np.where(observation.limits[0], action, -np.inf)
            chosen = legal.take(self.options, -1).argmax(-1) + self._starts
            return dict(zip(self.ids, chosen.T, strict=False))
        if is_free and isinstance(action, dict):
            return dict(zip(self.ids, map(action.__getitem__, self.names), strict=False))
        limits, result = observation.limits, {}
        forced, masked = limits[1].any(), limits.ndim == 2 and not limits[0].all()
        for agent, actions, entries in zip(self.ids, self.actions, self.entries, strict=True):
            part = limits[..., entries]
            if not isinstance(action, Mapping):
                result[agent] = actions.unflatten(action[..., entries], part)
                continue
            chosen = action[str(agent)]
            if (forced and part[1].any()) or (masked and actions.forbids(part[0], chosen)):
                chosen = actions.unflatten(actions.flatten(chosen).reshape(part[0].shape), part)
            result[agent] = chosen
        return result


def _holds_mask(space: Space) -> bool:
    return isinstance(space, Mapping) and mask_in(space) is not None


def no_limits(shape: tuple[int, ...], width: int) -> Array:
    limits = np.zeros((2, *shape, width), np.float32)
    limits[0] = 1
    return limits


def infos_of(observations: ByAgent[object]) -> ByAgent[Info] | None:
    return observations.infos if isinstance(observations, VectorObservations) else None


def stack_agents(by_agent: ByAgent[object], ids: Sequence[AgentID], rows: int) -> Array:
    """[rows, agents] from a dict of numbers. What is missing is zero."""
    table = np.zeros((rows, len(ids)))
    for index, agent in enumerate(ids):
        if by_agent.get(agent) is not None:
            table[:, index] = as_array(by_agent[agent]).ravel()
    return table


def slices(sizes: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate([0, *sizes]))))


def prefix(name: str) -> str:
    """`speaker` of `speaker_0`."""
    return name.rpartition("_")[0] if re.fullmatch(r".+_\d+", name) else name


def checked_ids(ids: Iterable[AgentID]) -> list[AgentID]:
    listed = [] if isinstance(ids, str) else [i.item() if hasattr(i, "item") else i for i in ids]
    if not 0 < len(listed) <= MAX_AGENTS:
        raise UsageError(f"Expected a list of 1 to {MAX_AGENTS} agent ids, not {str(ids)[:200]}.")
    distinct = len(set(map(str, listed))) == len(listed)
    if not distinct or not all(isinstance(i, str | int) for i in listed):
        raise UsageError(f"Agent ids must be distinct texts or whole numbers, not {listed}.")
    return listed


def _spaces_of(env: object, kind: str, ids: Sequence[AgentID]) -> list[Space]:
    """From PettingZoo's method, or from a dict by agent, as RLlib's environments have."""
    if callable(space_of := getattr(env, f"{kind}_space", None)):
        return list(map(space_of, ids))
    given = getattr(env, f"{kind}_spaces", None) or space_of
    if not isinstance(given, Mapping) or not set(ids) <= set(given):
        raise UsageError(f"The environment needs a method `{kind}_space(agent)`.")
    return [given[agent] for agent in ids]


def _collection(kind: str, given: object) -> ByAgent[Space] | Sequence[Space]:
    if not isinstance(given, Mapping | list | tuple | spaces.Tuple):
        raise UsageError(f"Expected each agent's {kind} space, in a list or a dict, not {given!r}.")
    return given


def _spaces_by_id(kind: str, given: object, ids: list[AgentID]) -> dict[AgentID, Space]:
    if isinstance(found := _collection(kind, given), Mapping):
        if set(found) != set(ids):
            raise UsageError(f"The {kind} spaces are for {list(found)}, but the agents are {ids}.")
        found = [found[agent] for agent in ids]
    if len(found) != len(ids) or not all(isinstance(space, spaces.Space) for space in found):
        raise UsageError(f"Expected one {kind} space for each of {ids}, not {found!r}.")
    return dict(zip(ids, found, strict=True))


def _as_batch(leaf: Leaf, given: object) -> Array:
    value, shape = as_array(given), leaf.shape or ()
    column = value.size == len(np.atleast_1d(value)) and math.prod(shape) == 1
    if shape not in (value.shape, value.shape[1:]) and not column:
        raise ValueError(f"it has shape {value.shape}.")
    return value.reshape(-1, *shape)


def _filled(unseen: Array, batch: object, filler: object, blanks: object) -> object:
    """`batch`, with `filler` in the rows that are `unseen`."""

    def fill(one: Array, given: Array, other: Array) -> Array:
        shape = len(unseen), *one.shape
        return np.where(unseen.reshape(-1, *[1] * one.ndim), np.broadcast_to(other, shape), given)

    return map_leaves(fill, blanks, filler if batch is None else batch, filler)
