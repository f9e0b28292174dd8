"""Steps one environment of several agents, and reads who acts and who has ended."""

import copy
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np
from pettingzoo import ParallelEnv

from agilerl.plugin_api import Array, Players, UsageError
from agilerl_marl.envs.adapters import RunningStatsCheck, as_parallel, mask_getter, turn_based_env
from agilerl_marl.envs.spaces import AgentID, ByAgent, Info, is_finite, mask_in
from agilerl_marl.envs.team import TeamSpec

_ALL = "__all__"
"""RLlib's key for a flag that holds for every agent."""
_NOBODY: Set[AgentID] = frozenset()

Options = dict[str, object] | None
Flags = ByAgent[bool] | bool
"""Terminations or truncations: by agent, or one for all."""


class TeamStep(NamedTuple):
    """The result of a parallel environment's `reset` or `step`."""

    observations: ByAgent[object]
    """Only of the agents that have one."""
    infos: ByAgent[Info]
    table: Array
    """[fields of `Players`, agents]. One array pickles faster than four."""
    over: bool

    @property
    def players(self) -> Players:
        return Players(*self.table)


class TeamStepper:
    """Steps one environment, and tracks which agents are alive, which act, and when it is over.

    A live agent that gets no observation does not act in that step.
    """

    def __init__(
        self, env: ParallelEnv, ids: Sequence[AgentID] | None = None, strict: bool = False
    ) -> None:
        self.env = as_parallel(env)
        self._statistics = RunningStatsCheck(self.env, strict)
        self.team, self._turn_based = TeamSpec.of(self.env, ids), turn_based_env(self.env)
        self._masks = mask_getter(self.env, turn_based=self._turn_based is not None)
        self._known = set(self.team.ids)
        self._alive: set[AgentID] = set()
        self._ended: set[AgentID] = set()
        """Agents that have ended, but that the environment still lists."""
        self._to_act: list[AgentID] | None = None
        self._all_present = np.zeros((len(Players._fields), len(self.team.ids)))
        Players(*self._all_present).present[:] = 1

    def reset(self, seed: int | None = None, options: Options = None) -> TeamStep:
        self._alive, self._ended = set(), set()
        result = self.env.reset(seed=seed, options=options)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError("The environment's `reset` must return observations and infos.")
        return self._result(result[0], {}, {}, {}, result[1])

    def step(self, actions: ByAgent[object]) -> TeamStep:
        if self._to_act is None:
            raise UsageError("Call `reset` before the first `step`.")
        try:
            wanted = {agent: actions[agent] for agent in self._to_act}
        except KeyError as error:
            raise UsageError(f"There is no action for {error}, whose turn it is.") from None
        result = self.env.step(wanted)
        if len(result) != 5:
            raise UsageError(
                "The environment's `step` must return observations, rewards, terminations, "
                f"truncations and infos, not {len(result)} values."
            )
        if self._statistics.steps_left > 0:
            self._statistics.check()
        return self._result(*result)

    def _result(
        self,
        observations: ByAgent[object],
        rewards: ByAgent[float],
        terminations: Flags,
        truncations: Flags,
        infos: ByAgent[Info],
    ) -> TeamStep:
        # Checking for dict is far quicker than checking for Mapping.
        if not (isinstance(observations, dict) and isinstance(rewards, dict)):
            _refuse_unless_by_agent(observations=observations, rewards=rewards)
        playing = set(self.env.agents)
        if not (self._known >= playing and self._known.issuperset(rewards)):
            rewards = self._checked_rewards(playing, rewards)
        seen = {a: observations[a] for a in self.team.ids if observations.get(a) is not None}
        terminated = truncated = _NOBODY
        flagged = _may_flag(terminations) or _may_flag(truncations)
        if flagged or self._ended or playing != self._alive:
            ends = self._read_ends(terminations, truncations, infos)
            terminated, truncated = self._remove_ended(playing, seen, *ends)
        self._to_act = [agent for agent in self.env.agents if agent in playing and agent in seen]
        if self._turn_based is not None:
            present = {agent for agent in self._to_act if agent == self._turn_based.agent_selection}
        elif not infos:
            present = set(self._to_act)
        else:
            present = {a for a in self._to_act if (infos.get(a) or {}).get("active_agent", a) == a}
        if self._masks:
            infos = self._with_masks([a for a in self._to_act if a in present], infos)
        if not flagged and len(present) == len(self.team.ids):  # as in most steps
            table = self._all_present.copy()
            table[0] = [_number(rewards.get(agent, 0)) for agent in self.team.ids]
            return TeamStep(seen, infos, table, False)
        if truncated:
            present |= truncated & seen.keys()
        rows = [
            (_number(rewards.get(a, 0)), a in terminated, a in truncated, a in present)
            for a in self.team.ids
        ]
        return TeamStep(seen, infos, np.array(rows, np.float64).T, not playing)

    def _checked_rewards(self, listed: set[AgentID], rewards: ByAgent[float]) -> ByAgent[float]:
        if unknown := (listed | (rewards.keys() - {_ALL})) - self._known:
            raise UsageError(f"{unknown.pop()!r} is not among the environment's possible_agents.")
        return dict.fromkeys(self._alive, rewards[_ALL]) if len(rewards) == 1 else rewards

    def _remove_ended(
        self,
        playing: set[AgentID],
        seen: dict[AgentID, object],
        terminated: set[AgentID],
        truncated: set[AgentID],
    ) -> tuple[Set[AgentID], Set[AgentID]]:
        """Takes those who have ended out of `playing`, and returns who ended in this step."""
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

    def _read_ends(
        self, terminations: Flags, truncations: Flags, infos: ByAgent[Info]
    ) -> tuple[set[AgentID], set[AgentID]]:
        """Who is terminated, and who is truncated. An agent's flag overrides one for all."""
        terminated, all_terminated = self._flagged(terminations)
        truncated, all_truncated = self._flagged(truncations)
        if all_truncated:  # at a time limit, `__all__` is often set in both
            truncated = set(self._known)
        elif all_terminated:
            terminated |= self._known - truncated
        timed_out = {a for a in terminated if (infos.get(a) or {}).get("TimeLimit.truncated")}
        return terminated - timed_out, truncated - terminated | timed_out

    def _flagged(self, flags: Flags) -> tuple[set[AgentID], bool]:
        if not isinstance(flags, Mapping):
            if np.ndim(flags):
                raise UsageError(f"Expected an episode's ends in a dict by agent, not {flags!r}.")
            return set(), bool(flags)
        raised = {key for key, flag in flags.items() if flag}
        if unknown := raised - self._known - {_ALL}:
            raise UsageError(
                f"The environment flags an end for {unknown.pop()!r}, which is neither among its "
                f"possible_agents nor {_ALL!r}."
            )
        return raised - {_ALL}, _ALL in raised

    def _with_masks(self, acting: Sequence[AgentID], infos: ByAgent[Info]) -> ByAgent[Info]:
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


def _number(reward: float | Array) -> float:
    return reward.item() if isinstance(reward, np.ndarray) else reward
