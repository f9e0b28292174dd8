"""A team's replay buffer: the core's, holding joint transitions, behind dicts by agent."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from agilerl.components.replay_buffer import ReplayBuffer
from agilerl.plugin_api import PLAYERS, Players, UsageError
from agilerl_marl._envs._joint import columns, reached
from agilerl_marl._envs._team import (
    AGENTS,
    ByAgent,
    Team,
    checked_ids,
    free_limits,
    joint_observation,
    slices,
)
from agilerl_marl._envs._trees import Array, array, by_row, leaves, mapped, missing

__all__ = ["MultiAgentReplayBuffer"]

_ROLES = {
    "obs": "obs state observation",
    "action": "action",
    "reward": "reward",
    "next_obs": "next_obs next_state next_observation",
    "done": "done terminal terminated termination",
}
_SPELLINGS = {
    word + s: role for role, words in _ROLES.items() for word in words.split() for s in ("", "s")
}


class _Sample(tuple[dict[Any, Any], ...]):
    """It knows its joint batch, which has masks, and which a learner can lengthen to n steps."""

    joint: Any
    buffer: "MultiAgentReplayBuffer"

    def is_untouched(self) -> bool:
        pairs = zip(leaves(self), leaves(self.buffer._present(self.joint)), strict=False)
        return all(np.array_equal(array(a), array(b), equal_nan=True) for a, b in pairs)


class MultiAgentReplayBuffer:
    """Keeps the newest `memory_size` steps of a whole team.

    `field_names` are usually `obs, action, reward, next_obs, done`; `state` may stand for `obs`.
    Further fields are kept too. An absent agent is left out of a dict, or its entry is NaN.
    """

    def __init__(
        self,
        memory_size: int,
        field_names: Sequence[str],
        agent_ids: Sequence[Any],
        device: str | torch.device | None = None,
        *,
        seed: int | None = None,
    ) -> None:
        self._joint = ReplayBuffer(memory_size, device or "cpu", seed=seed)
        self.memory_size, self.device = self._joint.max_size, self._joint.device
        self.field_names, self.agent_ids = list(field_names), checked_ids(agent_ids)
        self._roles = [
            _SPELLINGS.get(str(n).lower(), f"field {i}") for i, n in enumerate(field_names)
        ]
        if "obs" not in self._roles or len(set(self._roles)) < len(self._roles):
            raise UsageError(
                f"Expected distinct field_names such as {list(_ROLES)}, not {field_names!r}."
            )
        self._widths: list[int] = []
        self._blanks: dict[tuple[str, Any], Any] = {}  # one row of zeros, by role and agent
        self._waiting: collections.deque[Any] = collections.deque(maxlen=self.memory_size)
        self._standing = np.zeros(0)

    def __len__(self) -> int:
        return len(self._joint)

    @property
    def counter(self) -> int:
        """Steps stored so far, overwritten ones included."""
        return self._joint.counter

    def save_to_memory(self, *fields: ByAgent, is_vectorised: bool = False) -> None:
        """Store one step, or one of each of several environments: a dict for each field."""
        if len(fields) != len(self._roles) or not all(isinstance(f, Mapping) for f in fields):
            raise UsageError(f"Expected a dict by agent for each of {self.field_names}.")
        step = {}
        for role, field in zip(self._roles, fields, strict=True):
            if strangers := [agent for agent in field if agent not in self.agent_ids]:
                raise UsageError(f"{strangers[0]!r} is not among the agent_ids {self.agent_ids}.")
            own = {agent: value for agent, value in field.items() if value is not None}
            own = mapped(array, reached(own) if role == "next_obs" else own)
            step[role] = mapped(lambda x: np.array(x if is_vectorised else x[None], ndmin=1), own)
            for agent, value in step[role].items():
                self._blanks.setdefault(
                    (_kind(role), agent), mapped(lambda x: np.zeros_like(x[:1]), value)
                )
        if len(sizes := {len(leaf) for leaf in leaves(step)}) != 1:
            raise UsageError(f"With is_vectorised, all entries need one length: {sorted(sizes)}.")
        after = fields[self._roles.index("next_obs")] if "next_obs" in step else {}
        cuts = {
            agent: getattr(next(leaves(own)), "truncated", None) for agent, own in after.items()
        }
        # An agent's shapes are not known until it has joined, so the steps before that must wait.
        self._waiting.append((step, cuts))
        while self._waiting and not self._unseen():
            self._add(*self._waiting.popleft())

    def sample(self, batch_size: int) -> tuple[dict[Any, Any], ...]:
        """Uniform draws: for each field, a dict of tensors. An absent agent's action is NaN."""
        if self._waiting and not len(self):
            role, agent = self._unseen()[0]
            raise UsageError(
                f"Nothing can be sampled until {agent!r} has been saved with its {role}."
            )
        joint = self._joint.sample(batch_size)
        sample = _Sample(self._present(joint))
        sample.joint, sample.buffer = joint, self
        return sample

    def state_dict(self) -> dict[str, Any]:
        return {
            "joint": self._joint.state_dict(),
            "widths": list(self._widths),
            "standing": self._standing.copy(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._joint.load_state_dict(state["joint"])
        self._widths, self._standing = list(state["widths"]), state["standing"].copy()

    def _serve(self, team: Team) -> ReplayBuffer:
        """The core's buffer, for a training loop that fills it with this team's steps."""
        widths = [own.width for own in team.actions]
        if set(self.agent_ids) != set(team.ids):
            raise UsageError(f"The buffer is for {self.agent_ids}, but the agents are {team.ids}.")
        if set(self._roles) != set(_ROLES):
            raise UsageError(f"The loop needs the fields {list(_ROLES)}, not {self.field_names}.")
        if len(self) and not self._fits(team):
            raise UsageError(
                "To train on what the buffer holds, its agent_ids need the agents' own order, and "
                "its actions must be the second result of `get_action`."
            )
        self.agent_ids, self._widths = list(team.ids), widths
        return self._joint

    def _fits(self, team: Team) -> bool:
        return (self.agent_ids, self._widths) == (team.ids, [own.width for own in team.actions])

    def _unseen(self) -> list[tuple[str, Any]]:
        shaped = [role for role in self._roles if role not in ("reward", "done", "next_obs")]
        wanted = ((role, agent) for role in shaped for agent in self.agent_ids)
        return [key for key in wanted if key not in self._blanks]

    def _add(self, step: Mapping[str, ByAgent], cuts: ByAgent) -> None:
        ids, rows = self.agent_ids, len(next(leaves(step)))
        obs, seen = self._filled("obs", step["obs"], rows)
        after, present = self._filled("obs", step.get("next_obs", step["obs"]), rows)
        actions, acted = self._filled("action", step.get("action", {}), rows)
        acted = seen & acted if "action" in step else seen
        flat = [_as_rows(own, rows) for own in actions.values()]
        reward, done = (columns(step.get(role, {}), ids, rows) for role in ("reward", "done"))
        reward, done = np.where(~acted & np.isnan(reward), 0, reward), done != 0
        truncated = (columns(cuts, ids, rows) > 0) & ~done
        outcome = Players(reward, done, truncated, present & ~done)
        # A row continues the one before only if it starts on the very observation that ended that.
        same = self._standing.shape == (2, *reward.shape)
        before = Players(*(self._standing if same else np.zeros((2, *done.shape))), 0 * done, acted)
        self._standing = np.array(outcome[:2], np.float32)
        limits = free_limits((rows,), sum(own.shape[1] for own in flat))
        batch = {
            "obs": joint_observation(obs, before, limits),
            "action": np.concatenate(flat, 1, dtype=np.float32),
            "reward": reward.mean(1),
            "next_obs": joint_observation(after, outcome, limits),
            "done": done.all(1),
        }
        for role in step.keys() - _ROLES.keys():
            values, _ = self._filled(role, step[role], rows)
            batch |= {f"{role} {place}": own for place, own in enumerate(values.values())}
        self._joint.add(batch)
        self._widths = [own.shape[1] for own in flat]

    def _filled(self, role: str, given: ByAgent, rows: int) -> tuple[dict[str, Any], Array]:
        """Each agent's value by name, with zeros where it has none, and [rows, agents] flags."""
        values, there = {}, np.zeros((rows, len(self.agent_ids)), bool)
        for place, agent in enumerate(self.agent_ids):
            if agent in given:
                there[:, place] = ~missing(given[agent])
                own = mapped(
                    lambda x, on=there[:, place]: np.where(by_row(on, x), x, 0), given[agent]
                )
            else:
                blank = self._blanks.get((role, agent), np.zeros(1))
                own = mapped(lambda x: x.repeat(rows, 0), blank)
            values[str(agent)] = own
        return values, there

    def _present(self, joint: Any) -> tuple[dict[Any, Any], ...]:
        now, after = (Players.of(joint[field][PLAYERS]) for field in ("obs", "next_obs"))

        def entry(role: str, place: int, agent: Any) -> Any:
            if role.endswith("obs"):
                return mapped(torch.clone, joint[role][AGENTS][str(agent)])
            if role == "action":
                own = joint[role][:, slices(self._widths)[place]]
                return torch.where(now.acting[:, [place]] > 0, own, torch.nan)
            if role in ("reward", "done"):
                return (after.reward if role == "reward" else after.terminated)[:, [place]]
            return joint[f"{role} {place}"].clone()

        ids = list(enumerate(self.agent_ids))
        return tuple({a: entry(role, place, a) for place, a in ids} for role in self._roles)


def joint_batch(team: Team, experiences: Any) -> Any:
    """What the core's `learn` takes, from a buffer's sample or any tuple of dicts like it."""
    if isinstance(experiences, _Sample):
        roles = experiences.buffer._roles
        if _ROLES.keys() <= set(roles):
            if experiences.buffer._fits(team) and experiences.is_untouched():
                return experiences.joint
            experiences = [experiences[roles.index(role)] for role in _ROLES]
    shaped = isinstance(experiences, list | tuple) and len(experiences) == len(_ROLES)
    if not shaped or not all(isinstance(field, Mapping) for field in experiences):
        raise UsageError(f"`learn` takes ({', '.join(_ROLES)}), each a dict by agent.")
    obs, actions, rewards, next_obs, dones = experiences
    now = team.observe_batch(obs)
    rows, acted = len(now[PLAYERS]), Players.of(now[PLAYERS]).present
    flat = np.full((rows, team.width), np.nan, np.float32)
    for place, (agent, own) in enumerate(zip(team.ids, team.actions, strict=True)):
        if (given := actions.get(agent)) is not None:
            is_flat = (
                not isinstance(given, Mapping | tuple) and array(given).size == rows * own.width
            )
            flat[:, team.entries[place]] = _as_rows(given, rows) if is_flat else own.flatten(given)
        acted[:, place] *= ~missing(flat[:, team.entries[place]])
    reward, done = (columns(field, team.ids, rows) for field in (rewards, dones))
    reward, done = np.where((acted == 0) & np.isnan(reward), 0, reward), done != 0
    outcome = Players(reward, done, np.zeros_like(done), ~done)
    return {
        "obs": now,
        "action": np.nan_to_num(flat),
        "reward": reward.mean(1),
        "next_obs": team.observe_batch(reached(next_obs), None, outcome),
        "done": done.all(1),
    }


def _kind(role: str) -> str:
    return role.removeprefix("next_")


def _as_rows(value: Any, rows: int) -> Array:
    if isinstance(value, Mapping | tuple):
        raise UsageError("Save nested actions flat, as the second result of `get_action` has them.")
    return array(value).reshape(rows, -1)
