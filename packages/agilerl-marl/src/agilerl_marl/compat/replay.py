"""A team's replay buffer: the core's, holding joint transitions, behind dicts by agent."""

import collections
import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.plugin_api import PLAYERS, Array, HasAgileRLMembers, Players, UsageError
from agilerl.protocols import State
from agilerl_marl.compat.vector_env import (
    hide_nonfinite,
    restore_step_marks,
    truncations_of,
    warn_of_reuse,
)
from agilerl_marl.envs.joint import final_observations
from agilerl_marl.envs.spaces import (
    AgentID,
    ByAgent,
    FlatActions,
    as_array,
    expand_like,
    is_missing,
    leaves,
    map_leaves,
    mask_in,
)
from agilerl_marl.envs.team import (
    ABSENT,
    AGENTS,
    FINAL_INFO,
    TeamSpec,
    VectorObservations,
    checked_ids,
    joint_observation,
    no_limits,
    slices,
    stack_agents,
)

__all__ = ["MultiAgentReplayBuffer"]

ROLES = {
    "obs": "obs state observation",
    "action": "action",
    "reward": "reward",
    "next_obs": "next_obs next_state next_observation",
    "done": "done terminal terminated termination",
}
_SPELLINGS = {
    word + s: role for role, words in ROLES.items() for word in words.split() for s in ("", "s")
}


_Limits = ByAgent[tuple[Array, Array]]
"""Where an agent may not act, and the limits on its action."""
_Step = dict[str, ByAgent[object]]
"""Batches by role."""
_WaitingStep = tuple[_Step, ByAgent[Array | None], list[_Limits]]
"""A step, its truncations, and the limits before and after it."""


class TeamSample(tuple[dict[AgentID, object], ...]):
    """It keeps its joint batch, which has masks, and which a learner can lengthen to n steps."""

    joint: Mapping[str, Any]
    buffer: "MultiAgentReplayBuffer"

    def matches(self, team: TeamSpec) -> bool:
        """Whether `joint` has the team's layout, and this sample has not been changed."""
        if not (self.buffer._fits(team) and ROLES.keys() <= set(self.buffer._roles)):
            return False
        pairs = zip(leaves(self), leaves(self.buffer._by_agent(self.joint)), strict=False)
        return all(np.array_equal(as_array(a), as_array(b), equal_nan=True) for a, b in pairs)

    def in_order(self) -> list[dict[AgentID, object]]:
        """The fields that a learner reads."""
        fields = dict(zip(self.buffer._roles, self, strict=True))
        return [fields[role] for role in ROLES if role in fields]


class MultiAgentReplayBuffer(HasAgileRLMembers):
    """Keeps the newest `memory_size` steps of a whole team.

    `field_names` are usually `obs, action, reward, next_obs, done`; `state` may stand for `obs`.
    Further fields are kept too. An absent agent is left out of a dict, or its entry is NaN.
    """

    def __init__(
        self,
        memory_size: int,
        field_names: Sequence[str],
        agent_ids: Sequence[AgentID],
        device: str | torch.device | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        self._joint = ReplayBuffer(memory_size, device or "cpu", seed=seed)
        self.memory_size, self.device = self._joint.max_size, self._joint.device
        self.field_names, self.agent_ids = list(field_names), checked_ids(agent_ids)
        self._roles = [_SPELLINGS.get(str(n).lower(), f"field {n}") for n in field_names]
        if "obs" not in self._roles or len(set(self._roles)) < len(self._roles):
            raise UsageError(
                f"Expected distinct field_names such as {list(ROLES)}, not {field_names!r}."
            )
        self._widths: list[int] = []
        self._blanks: dict[str, dict[AgentID, object]] = {}
        """An absent agent's row, by role and agent."""
        self._waiting = collections.deque[_WaitingStep](maxlen=self.memory_size)
        self._last_outcome = np.zeros(0)

    def __len__(self) -> int:
        return len(self._joint)

    @property
    def counter(self) -> int:
        """Steps stored so far, overwritten ones included."""
        return self._joint.counter

    def save_to_memory(self, *fields: ByAgent[object], is_vectorised: bool = False) -> None:
        """Store one step, or one of each of several environments: a dict for each field."""
        if len(fields) != len(self._roles) or not all(isinstance(f, Mapping) for f in fields):
            raise UsageError(f"Expected a dict by agent for each of {self.field_names}.")
        step: _Step = {}
        given = dict(zip(self._roles, fields, strict=True))
        # A vector environment's observations are new arrays, and are checked for NaN already.
        raw = "next_obs" in given and not isinstance(given["next_obs"], VectorObservations)
        if raw:
            warn_of_reuse(given["obs"], given["next_obs"])
        if given.keys() >= {"next_obs", "reward", "done"}:
            given["obs"], given["next_obs"] = restore_step_marks(
                *(given[role] for role in ("obs", "next_obs", "reward", "done"))
            )
        for role, field in given.items():
            if unknown := [agent for agent in field if agent not in self.agent_ids]:
                raise UsageError(f"{unknown[0]!r} is not among the agent_ids {self.agent_ids}.")
            values = {agent: value for agent, value in field.items() if value is not None}
            values = map_leaves(
                as_array, final_observations(values) if role == "next_obs" else values
            )
            step[role] = map_leaves(
                lambda x: np.array(x if is_vectorised else x[None], ndmin=1), values
            )
            blanks = self._blanks.setdefault(role.removeprefix("next_"), {})
            blanks |= {a: map_leaves(_blank, x) for a, x in step[role].items() if a not in blanks}
        if len(sizes := {len(leaf) for leaf in leaves(step)}) != 1:
            raise UsageError(f"With is_vectorised, all entries need one length: {sorted(sizes)}.")
        if raw:
            step["next_obs"] = hide_nonfinite(step["next_obs"], step.get("done", {}))
        after = "next_obs" if "next_obs" in step else "obs"
        rules = [
            _limits_by_agent(given[role], step[role], role != "obs") for role in ("obs", after)
        ]
        # An agent's shapes are not known until it has joined, so the steps before that must wait.
        self._waiting.append((step, truncations_of(given.get("next_obs", {})), rules))
        while self._waiting and not self._unseen():
            self._add(*self._waiting.popleft())

    def save_to_memory_single_env(self, *fields: ByAgent[object]) -> None:
        self.save_to_memory(*fields)

    def save_to_memory_vect_envs(self, *fields: ByAgent[object]) -> None:
        self.save_to_memory(*fields, is_vectorised=True)

    def sample(self, batch_size: int) -> tuple[dict[AgentID, object], ...]:
        """Uniform draws: for each field, a dict of tensors.

        Where an agent is absent, its action or next observation is NaN.
        """
        if self._waiting and not len(self):
            role, agent = self._unseen()[0]
            raise UsageError(
                f"Nothing can be sampled until {agent!r} has been saved with its {role}."
            )
        joint = self._joint.sample(batch_size)
        sample = TeamSample(self._by_agent(joint))
        sample.joint, sample.buffer = joint, self
        return sample

    def state_dict(self) -> State:
        team = self._widths, self._last_outcome, self._blanks, list(self._waiting)
        return {"joint": self._joint.state_dict(), "team": copy.deepcopy(team)}

    def load_state_dict(self, state: State) -> None:
        self._joint.load_state_dict(state["joint"])
        self._widths, self._last_outcome, self._blanks, waiting = copy.deepcopy(state["team"])
        self._waiting = collections.deque(waiting, self.memory_size)

    def joint_buffer(self, team: TeamSpec) -> ReplayBuffer:
        """The core's buffer, for a training loop that fills it with this team's steps."""
        if set(self.agent_ids) != set(team.ids):
            raise UsageError(f"The buffer is for {self.agent_ids}, but the agents are {team.ids}.")
        if set(self._roles) != set(ROLES):
            raise UsageError(f"The loop needs the fields {list(ROLES)}, not {self.field_names}.")
        if len(self) and not self._fits(team):
            raise UsageError(
                "To train on what the buffer holds, its agent_ids need the agents' own order, and "
                "its actions must be the second result of `get_action`."
            )
        self.agent_ids, self._widths = list(team.ids), list(team.widths)
        return self._joint

    def _fits(self, team: TeamSpec) -> bool:
        return (self.agent_ids, self._widths) == (team.ids, team.widths)

    def _unseen(self) -> list[tuple[str, AgentID]]:
        shaped = [role for role in self._roles if role not in ("reward", "done", "next_obs")]
        return [(role, a) for role in shaped for a in self.agent_ids if a not in self._blanks[role]]

    def _add(
        self, step: _Step, truncations: ByAgent[Array | None], rules: Sequence[_Limits]
    ) -> None:
        ids, rows = self.agent_ids, len(next(leaves(step)))
        obs, seen = self._filled("obs", step["obs"], rows)
        after, present = self._filled("obs", step.get("next_obs", step["obs"]), rows)
        actions, acted = self._filled("action", step.get("action", {}), rows)
        flat = [as_rows(value, rows) for value in actions.values()]
        self._widths = [value.shape[1] for value in flat]
        (idle, limits), (next_idle, next_limits) = (
            self._joint_limits(value, rows) for value in rules
        )
        acted = seen & ~idle & (acted | ("action" not in step))
        reward, done = (stack_agents(step.get(role, {}), ids, rows) for role in ("reward", "done"))
        reward, done = np.where(~acted & np.isnan(reward), 0, reward), done != 0
        truncated = (stack_agents(truncations, ids, rows) > 0) & ~done
        outcome = Players(reward, done, truncated, present & ~done & (~next_idle | truncated))
        # A row continues the one before only if it starts on the very observation that ended that.
        same = self._last_outcome.shape == (2, *reward.shape)
        earned, ended = self._last_outcome if same else np.zeros((2, *done.shape))
        before = Players(np.asarray(earned), np.asarray(ended), 0 * done, acted)
        self._last_outcome = np.array(outcome[:2], np.float32)
        batch = {
            "obs": joint_observation(obs, before, limits),
            "action": np.concatenate(flat, 1, dtype=np.float32),
            "reward": reward.mean(1),
            "next_obs": joint_observation(after, outcome, next_limits),
            "done": done.all(1),
        }
        for role in step.keys() - ROLES.keys():
            values, _ = self._filled(role, step[role], rows)
            batch |= {f"{role} {index}": value for index, value in enumerate(values.values())}
        self._joint.add(batch)

    def _joint_limits(self, rules: _Limits, rows: int) -> tuple[Array, Array]:
        """[rows, agents] flags for those who may not act, and the limits on the joint action."""
        limits = no_limits((rows,), sum(self._widths))
        for agent, entries in zip(self.agent_ids, slices(self._widths), strict=True):
            if agent in rules and rules[agent][1].shape == limits[..., entries].shape:
                limits[..., entries] = rules[agent][1]
        idle = {agent: flags for agent, (flags, _) in rules.items()}
        return stack_agents(idle, self.agent_ids, rows) > 0, limits

    def _filled(
        self, role: str, given: ByAgent[object], rows: int
    ) -> tuple[dict[str, object], Array]:
        """Each agent's value by name, blank where it has none, and [rows, agents] flags."""
        values, present = {}, np.zeros((rows, len(self.agent_ids)), bool)
        for index, agent in enumerate(self.agent_ids):
            blank = self._blanks.get(role, {}).get(agent, np.zeros(1))
            flags = present[:, index]
            flags[:] = agent in given and ~is_missing(given[agent])
            values[str(agent)] = map_leaves(
                lambda x, other, flags=flags: np.where(expand_like(flags, x), x, other),
                given.get(agent, blank),
                blank,
            )
        return values, present

    def _by_agent(self, joint: Mapping[str, Any]) -> tuple[dict[AgentID, object], ...]:
        now, after = (Players.of(joint[field][PLAYERS]) for field in ("obs", "next_obs"))

        def entry(role: str, index: int, agent: AgentID) -> object:
            if role == "obs":
                return map_leaves(torch.clone, joint[role][AGENTS][str(agent)])
            if role == "next_obs":
                absent = (after.present + after.terminated)[:, index] == 0
                return map_leaves(lambda x: _hidden(x, absent), joint[role][AGENTS][str(agent)])
            if role == "action":
                action = joint[role][:, slices(self._widths)[index]]
                return _hidden(action, now.acting[:, index] == 0)
            if role in ("reward", "done"):
                return (after.reward if role == "reward" else after.terminated)[:, [index]]
            return joint[f"{role} {index}"].clone()

        ids = list(enumerate(self.agent_ids))
        return tuple({a: entry(role, index, a) for index, a in ids} for role in self._roles)


def _limits_by_agent(given: ByAgent[object], batches: ByAgent[object], final: bool) -> _Limits:
    """By agent, where it may not act and its limits, as far as these observations tell."""
    rules = {}
    for agent, obs in batches.items():
        mask = mask_in(obs) if isinstance(obs, Mapping) else None
        if isinstance(given, VectorObservations):
            actions, info = given.team.actions[given.team.ids.index(agent)], given.infos[agent]
            if final and isinstance(last := info.get(FINAL_INFO), Mapping):
                info = last
        elif isinstance(mask, np.ndarray) and mask.ndim == 2:
            actions, info = FlatActions(spaces.Discrete(mask.shape[1])), {}
        else:
            continue
        if mask is not None:
            obs = {"action_mask": map_leaves(np.nan_to_num, mask)}
        absent = np.asarray(info.get(ABSENT, False))
        limits = no_limits((len(next(leaves(obs))),), actions.width)
        rules[agent] = actions.write_limits(limits, obs, info) | absent, limits
    return rules


def _blank(batch: Array) -> Array:
    """An integer space may not contain zero, so a value that it has given is used."""
    return np.zeros_like(batch[:1]) if batch.dtype.kind == "f" else batch[:1].copy()


def _hidden(leaf: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    floats = leaf.is_floating_point()
    return leaf.masked_fill(expand_like(rows, leaf), torch.nan) if floats else leaf.clone()


def as_rows(value: object, rows: int) -> Array:
    if isinstance(value, Mapping | tuple):
        raise UsageError("Save nested actions flat, as the second result of `get_action` has them.")
    return as_array(value).reshape(rows, -1)
