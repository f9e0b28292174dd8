"""All the agents of an environment as one, with joint observations and actions.

A joint observation has each agent's own under `AGENTS`, the core's `Players`, and the `LIMITS` on
the next joint action. So the core's environments, buffers and engine serve a team as they are.
"""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from agilerl.plugin_api import PLAYERS, Players, UsageError, refuse_unknown
from agilerl_marl.envs.actions import Actions, mask_in
from agilerl_marl.envs.trees import Array, ByAgent, Space, array, blank, leaves, mapped, missing

AGENTS, LIMITS = "agents", "agilerl:limits"
ABSENT = "absent"
"""The key, in an agent's info from a vector environment, of the flags that say it does not act."""
MOST_AGENTS = 1024
_ARRAYS = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class JointSpace(spaces.Dict):
    """A joint observation space that knows its team."""

    team: "Team"


class Shown(dict[Any, Any]):
    """A vector environment's observations. They keep their infos, which a buffer is not given."""

    team: "Team"
    infos: ByAgent


class Team:
    def __init__(self, observations: Any, actions: Any, ids: Sequence[Any] | None = None) -> None:
        """The spaces are lists in the order of `ids`, or dicts by id."""
        if ids is None:
            listed = (f"agent_{i}" for i in range(len(_listed("observation", observations))))
            ids = list(observations if isinstance(observations, Mapping) else listed)
        self.ids = checked_ids(ids)
        self.names = tuple(map(str, self.ids))
        self.observation_spaces = _by_id("observation", observations, self.ids)
        self.action_spaces = _by_id("action", actions, self.ids)
        for agent, space in self.observation_spaces.items():
            if not all(isinstance(leaf, _ARRAYS) for leaf in leaves(space)):
                raise UsageError(
                    f"{agent}'s observation space {space} is not supported. Use Box, Discrete, "
                    "MultiDiscrete or MultiBinary, alone or in a Dict or Tuple."
                )
        self.actions = [Actions(space) for space in self.action_spaces.values()]
        self.entries = slices([own.width for own in self.actions])
        """Each agent's part of a flat joint action."""
        self.width = self.entries[-1].stop
        self.blanks = {
            str(agent): mapped(blank, space) for agent, space in self.observation_spaces.items()
        }

    @classmethod
    def of(cls, env: Any, ids: Sequence[Any] | None = None) -> Self:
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
        ids, single = ids or env.possible_agents, "single_" * hasattr(env, "num_envs")
        observed, acted = (_spaces(env, single + kind, ids) for kind in ("observation", "action"))
        return cls(observed, acted, ids)

    def joint_spaces(self, flat: bool) -> tuple[JointSpace, Space]:
        """The action is `flat`, or else a Dict of the agents' own."""

        def numbers(size: int) -> spaces.Box:
            return spaces.Box(-np.inf, np.inf, (size,))

        observed, acted = (
            spaces.Dict(list(zip(self.names, each.values(), strict=True)))
            for each in (self.observation_spaces, self.action_spaces)
        )
        sizes = {PLAYERS: len(Players._fields) * len(self.ids), LIMITS: 2 * self.width}
        joint = JointSpace([(AGENTS, observed), *((k, numbers(n)) for k, n in sizes.items())])
        joint.team = self
        low, high = np.concatenate([own.bounds for own in self.actions], 1)
        return joint, spaces.Box(low, high) if flat else acted

    def observe(self, observations: ByAgent, infos: ByAgent, players: Players) -> dict[str, Any]:
        """A joint observation, or a batch of them. An agent with no legal action skips its turn."""
        present = np.array(players.present, np.float32)
        limits = free_limits(present.shape[:-1], self.width)
        for place, (agent, actions) in enumerate(zip(self.ids, self.actions, strict=True)):
            own = limits[..., self.entries[place]]
            stuck = actions.restrict(own, observations[agent], infos.get(agent) or {})
            if stuck is not np.False_:
                present[..., place] *= ~stuck | (players.truncated[..., place] > 0)
        return joint_observation(
            dict(zip(self.names, map(observations.__getitem__, self.ids), strict=True)),
            players._replace(present=present),
            limits,
        )

    def observe_batch(
        self,
        observations: ByAgent,
        infos: ByAgent | None = None,
        outcome: Players | None = None,
        before: ByAgent | None = None,
    ) -> dict[str, Any]:
        """The same from a user's dicts, of single observations or of batches.

        Who is present follows from them and from the `outcome` of the step. Where an observation
        is missing, it is the one from `before`, or else blank.
        """
        batches, infos = self._batches(observations), infos or getattr(observations, "infos", {})
        rows = len(next(leaves(batches)))
        zeros = np.zeros((rows, len(self.ids)), np.float32)
        outcome, present = outcome or Players(zeros, zeros, zeros, zeros + 1), zeros.copy()
        for place, (agent, name) in enumerate(zip(self.ids, self.names, strict=True)):
            unseen = np.broadcast_to(agent not in batches or missing(batches[agent]), rows)
            absent = np.asarray((infos.get(agent) or {}).get(ABSENT, False), bool)
            present[:, place] = ~unseen & (~absent | (outcome.truncated[:, place] > 0))
            if unseen.any():
                filler = (before or self.blanks)[name]
                batches[agent] = _filled(unseen, batches.get(agent), filler, self.blanks[name])
        present *= outcome.present * (1 - outcome.terminated)
        return self.observe(batches, infos, outcome._replace(present=present))

    def _batches(self, observations: ByAgent) -> dict[Any, Any]:
        if not isinstance(observations, Mapping):
            raise UsageError(f"Expected a dict of observations by agent, not {observations!r}.")
        refuse_unknown("agent", map(str, observations), self.names)
        batches = {}
        for agent, space in self.observation_spaces.items():
            try:
                if observations.get(agent) is not None:
                    batches[agent] = mapped(_batch, space, observations[agent])
            except (LookupError, TypeError, ValueError) as error:
                raise UsageError(f"{agent}'s observation does not fit {space}: {error}") from None
        if len(sizes := {len(leaf) for leaf in leaves(batches)}) != 1:
            raise UsageError(f"The observations must be of one batch size, not {sorted(sizes)}.")
        return batches

    def masked_from_outside(self, limits: Array) -> bool:
        """Whether a mask forbids something, for an agent whose observation holds no mask."""
        if limits[0].all():
            return False
        # A lane that has not begun holds only zeros.
        forbidden = (limits[0] == 0) & (limits[1] == 0) & limits[0].any(-1, keepdims=True)
        return any(
            forbidden[..., entries].any()
            and not (isinstance(space, Mapping) and mask_in(space) is not None)
            for space, entries in zip(self.observation_spaces.values(), self.entries, strict=True)
        )

    def legal_actions(self, action: Any, observation: Mapping[str, Any]) -> dict[Any, Any]:
        """By agent, from a joint action in either form, or a batch of them."""
        limits, result = limits_of(observation), {}
        dictates, masks = limits[1].any(), limits.ndim == 2 and not limits[0].all()
        for agent, actions, entries in zip(self.ids, self.actions, self.entries, strict=True):
            own = limits[..., entries]
            if not isinstance(action, Mapping):
                result[agent] = actions.unflatten(action[..., entries], own)
            elif (dictates and own[1].any()) or (
                masks and actions.forbids(own[0], action[str(agent)])
            ):
                flat = actions.flatten(action[str(agent)]).reshape(own[0].shape)
                result[agent] = actions.unflatten(flat, own)
            else:
                result[agent] = action[str(agent)]
        return result


def joint_observation(by_name: ByAgent, players: Players, limits: Array) -> dict[str, Any]:
    return {
        AGENTS: by_name,
        PLAYERS: np.concatenate(players, -1, dtype=np.float32),
        LIMITS: np.concatenate(limits, -1),
    }


def free_limits(shape: tuple[int, ...], width: int) -> Array:
    limits = np.zeros((2, *shape, width), np.float32)
    limits[0] = 1
    return limits


def limits_of(observation: Mapping[str, Any]) -> Any:
    """[2, ..., width], as an array or a tensor."""
    both = observation[LIMITS]
    return both.reshape(*both.shape[:-1], 2, -1).swapaxes(0, -2)


def limits_in(rows: Array) -> Array:
    """The same from the core's record array of observations."""
    return limits_of({LIMITS: rows[json.dumps([LIMITS])]})


def slices(sizes: Sequence[int]) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise(itertools.accumulate([0, *sizes]))))


def prefix(name: str) -> str:
    """`speaker` of `speaker_0`."""
    return name.rpartition("_")[0] if re.fullmatch(r".+_\d+", name) else name


def checked_ids(ids: Any) -> list[Any]:
    listed = [] if isinstance(ids, str) else [i.item() if hasattr(i, "item") else i for i in ids]
    if not 0 < len(listed) <= MOST_AGENTS:
        raise UsageError(f"Expected a list of 1 to {MOST_AGENTS} agent ids, not {str(ids)[:200]}.")
    if not all(isinstance(i, str | int) for i in listed) or len(set(map(str, listed))) < len(
        listed
    ):
        raise UsageError(f"Agent ids must be distinct texts or whole numbers, not {listed}.")
    return listed


def _spaces(env: Any, kind: str, ids: Sequence[Any]) -> list[Space]:
    """From PettingZoo's method, or from a dict by agent, as RLlib's environments have."""
    if callable(space_of := getattr(env, f"{kind}_space", None)):
        return list(map(space_of, ids))
    given = getattr(env, f"{kind}_spaces", None) or space_of
    if not isinstance(given, Mapping) or not set(ids) <= set(given):
        raise UsageError(f"The environment needs a method `{kind}_space(agent)`.")
    return [given[agent] for agent in ids]


def _listed(role: str, given: Any) -> Any:
    if not isinstance(given, Mapping | list | tuple | spaces.Tuple):
        raise UsageError(f"Expected each agent's {role} space, in a list or a dict, not {given!r}.")
    return given


def _by_id(role: str, given: Any, ids: list[Any]) -> dict[Any, Space]:
    if isinstance(_listed(role, given), Mapping):
        if set(given) != set(ids):
            raise UsageError(f"The {role} spaces are for {list(given)}, but the agents are {ids}.")
        given = [given[agent] for agent in ids]
    if len(given) != len(ids) or not all(isinstance(space, spaces.Space) for space in given):
        raise UsageError(f"Expected one {role} space for each of {ids}, not {given!r}.")
    return dict(zip(ids, given, strict=True))


def _batch(leaf: Any, value: Any) -> Array:
    value = array(value)
    column = value.size == len(np.atleast_1d(value)) and np.prod(leaf.shape) == 1
    if leaf.shape not in (value.shape, value.shape[1:]) and not column:
        raise ValueError(f"it has shape {value.shape}.")
    return value.reshape(-1, *leaf.shape)


def _filled(unseen: Array, batch: Any, filler: Any, blanks: Any) -> Any:
    def fill(one: Array, given: Array, other: Array) -> Array:
        shape = len(unseen), *one.shape
        return np.where(unseen.reshape(-1, *[1] * one.ndim), np.broadcast_to(other, shape), given)

    return mapped(fill, blanks, filler if batch is None else batch, filler)
