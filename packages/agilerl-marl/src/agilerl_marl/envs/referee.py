"""Who is in a parallel environment's episode, who sees it, and when it is over."""

import copy
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np

from agilerl.plugin_api import Players, UsageError
from agilerl_marl.envs.actions import mask_in
from agilerl_marl.envs.asked_masks import asked_masks
from agilerl_marl.envs.forms import as_parallel, in_turns
from agilerl_marl.envs.statistics import StatisticsWatch
from agilerl_marl.envs.team import Team
from agilerl_marl.envs.trees import Array, ByAgent, is_finite

_ALL = "__all__"
"""RLlib's key for a flag that holds for every agent."""
_NOBODY: Set[Any] = frozenset()


class Turn(NamedTuple):
    observations: ByAgent
    """Only of those who have one."""
    infos: ByAgent
    table: Array
    """The fields of `players` as its rows. One array travels faster than four."""
    over: bool

    @property
    def players(self) -> Players:
        return Players(*self.table)


class Referee:
    """An agent that is in the episode, but gets no observation, skips its turn."""

    def __init__(self, env: Any, ids: Sequence[Any] | None = None, strict: bool = False) -> None:
        self.env = as_parallel(env)
        self._statistics = StatisticsWatch(self.env, strict)
        self.team, self._turns = Team.of(self.env, ids), in_turns(self.env)
        self._masks = asked_masks(self.env, one_mover=self._turns is not None)
        self._known = set(self.team.ids)
        self._alive: set[Any] = set()
        self._ended: set[Any] = set()
        """Those who have ended, and whom the environment still lists."""
        self._asked: list[Any] | None = None

    def reset(self, seed: int | None = None, options: Any = None) -> Turn:
        self._alive, self._ended = set(), set()
        result = self.env.reset(seed=seed, options=options)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError("The environment's `reset` must return observations and infos.")
        return self._turn(result[0], {}, {}, {}, result[1])

    def step(self, actions: ByAgent) -> Turn:
        if self._asked is None:
            raise UsageError("Call `reset` before the first `step`.")
        if lacking := [agent for agent in self._asked if agent not in actions]:
            raise UsageError(f"There is no action for {lacking[0]!r}, whose turn it is.")
        result = self.env.step({agent: actions[agent] for agent in self._asked})
        if len(result) != 5:
            raise UsageError(
                "The environment's `step` must return observations, rewards, terminations, "
                f"truncations and infos, not {len(result)} values."
            )
        if self._statistics.steps_left > 0:
            self._statistics.look()
        return self._turn(*result)

    def _turn(
        self, observations: ByAgent, rewards: ByAgent, terminals: Any, cuts: Any, infos: Any
    ) -> Turn:
        if not (
            isinstance(observations, dict) and isinstance(rewards, dict)
        ):  # far quicker to tell
            _refuse_unless_by_agent(observations=observations, rewards=rewards)
        playing = set(self.env.agents)
        if not (self._known >= playing and self._known.issuperset(rewards)):
            rewards = self._own_rewards(playing, rewards)
        seen = {a: observations[a] for a in self.team.ids if observations.get(a) is not None}
        terminated = truncated = _NOBODY
        if self._ended or playing != self._alive or _may_flag(terminals) or _may_flag(cuts):
            terminated, truncated = self._leave(playing, seen, *self._ends(terminals, cuts, infos))
        self._asked = [agent for agent in self.env.agents if agent in playing and agent in seen]
        if self._turns is not None:
            present = {agent for agent in self._asked if agent == self._turns.agent_selection}
        else:
            present = {a for a in self._asked if (infos.get(a) or {}).get("active_agent", a) == a}
        if self._masks:
            infos = self._with_masks([a for a in self._asked if a in present], infos)
        if truncated:
            present |= truncated & seen.keys()
        rows = [
            (_number(rewards.get(a, 0)), a in terminated, a in truncated, a in present)
            for a in self.team.ids
        ]
        return Turn(seen, infos, np.array(rows, np.float64).T, not playing)

    def _own_rewards(self, listed: set[Any], rewards: ByAgent) -> ByAgent:
        if strangers := (listed | (rewards.keys() - {_ALL})) - self._known:
            raise UsageError(f"{strangers.pop()!r} is not among the environment's possible_agents.")
        return dict.fromkeys(self._alive, rewards[_ALL]) if len(rewards) == 1 else rewards

    def _leave(
        self, playing: set[Any], seen: dict[Any, Any], terminated: set[Any], truncated: set[Any]
    ) -> tuple[Set[Any], Set[Any]]:
        """Takes those who have ended out of `playing`, and returns who has ended just now."""
        self._ended = (self._ended - seen.keys() | terminated | truncated) & playing
        playing -= self._ended
        for agent in seen.keys() - playing:
            if not is_finite(seen[agent]):  # nobody acts on it, and it must not spoil the step
                del seen[agent]
        # Some environments repeat the flags of those who have left. Others give none.
        terminated, truncated = terminated & self._alive, truncated & self._alive
        if not playing:
            (truncated if truncated else terminated).update(self._alive - terminated - truncated)
        self._alive = (self._alive | playing) - terminated - truncated
        return terminated, truncated

    def _ends(self, terminals: Any, cuts: Any, infos: ByAgent) -> tuple[set[Any], set[Any]]:
        """Who is terminated, and who is truncated. An agent's own flag goes before one for all."""
        (terminated, all_terminated), (truncated, all_truncated) = map(
            self._flagged, (terminals, cuts)
        )
        if all_truncated:  # at a time limit, `__all__` is often set in both
            truncated = set(self._known)
        elif all_terminated:
            terminated |= self._known - truncated
        late = {a for a in terminated if (infos.get(a) or {}).get("TimeLimit.truncated")}
        return terminated - late, truncated - terminated | late

    def _flagged(self, flags: Any) -> tuple[set[Any], bool]:
        if not isinstance(flags, Mapping):
            if np.ndim(flags):
                raise UsageError(f"Expected an episode's ends in a dict by agent, not {flags!r}.")
            return set(), bool(flags)
        raised = {key for key, flag in flags.items() if flag}
        if strangers := raised - self._known - {_ALL}:
            raise UsageError(
                f"The environment flags an end for {strangers.pop()!r}, which is neither among its "
                f"possible_agents nor {_ALL!r}."
            )
        return raised - {_ALL}, _ALL in raised

    def _with_masks(self, acting: Sequence[Any], infos: ByAgent) -> ByAgent:
        assert self._masks
        lacking = [a for a in acting if mask_in(infos.get(a) or {}) is None]
        masks = self._masks(lacking)
        return {**infos} | {
            agent: {**(infos.get(agent) or {}), "action_mask": copy.deepcopy(masks[agent])}
            for agent in lacking
            if masks.get(agent) is not None
        }


def _refuse_unless_by_agent(**given: object) -> None:
    for kind, values in given.items():
        if not isinstance(values, Mapping):
            raise UsageError(f"Expected {kind} in a dict by agent, not {values!r}.")


def _may_flag(flags: object) -> bool:
    return not isinstance(flags, dict) or any(flags.values())


def _number(reward: Any) -> float:
    return reward.item() if isinstance(reward, np.ndarray) else reward
