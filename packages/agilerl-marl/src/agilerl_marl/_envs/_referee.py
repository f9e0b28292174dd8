"""Who is in a parallel environment's episode, who sees it, and when it is over."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from pettingzoo import AECEnv
from pettingzoo.utils.conversions import aec_to_parallel, turn_based_aec_to_parallel

from agilerl.plugin_api import Players, UsageError
from agilerl_marl._envs._team import ByAgent, Team
from agilerl_marl._envs._trees import Array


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

    def __init__(self, env: Any, ids: Sequence[Any] | None = None) -> None:
        if isinstance(env, AECEnv):
            in_cycles = env.metadata.get("is_parallelizable")
            env = aec_to_parallel(env) if in_cycles else turn_based_aec_to_parallel(env)
        self.env, self.team = env, Team.of(env, ids)
        self._known = set(self.team.ids)
        self._alive: set[Any] = set()
        self._asked: list[Any] | None = None

    def reset(self, seed: int | None = None, options: Any = None) -> Turn:
        self._alive = set()
        observations, infos = self.env.reset(seed=seed, options=options)
        return self._turn(observations, {}, {}, {}, infos)

    def step(self, actions: ByAgent) -> Turn:
        if self._asked is None:
            raise UsageError("Call `reset` before the first `step`.")
        if lacking := [agent for agent in self._asked if agent not in actions]:
            raise UsageError(f"There is no action for {lacking[0]!r}, whose turn it is.")
        return self._turn(*self.env.step({agent: actions[agent] for agent in self._asked}))

    def _turn(
        self, observations: ByAgent, rewards: ByAgent, terminals: ByAgent, cuts: ByAgent, infos: Any
    ) -> Turn:
        if not isinstance(observations, Mapping):
            raise UsageError(f"Expected observations in a dict by agent, not {observations!r}.")
        listed = set(self.env.agents)
        if strangers := listed - self._known:
            raise UsageError(f"{strangers.pop()!r} is not among the environment's possible_agents.")
        seen = {a: observations[a] for a in self.team.ids if observations.get(a) is not None}
        terminated = {agent for agent in self._known if terminals.get(agent)}
        truncated = {agent for agent in self._known if cuts.get(agent)} - terminated
        playing = listed - terminated - truncated
        # Some environments repeat the flags of those who have left. Others give none.
        terminated, truncated = terminated & self._alive, truncated & self._alive
        if not playing:
            (truncated if truncated else terminated).update(self._alive - terminated - truncated)
        self._alive = (self._alive | playing) - terminated - truncated
        self._asked = [agent for agent in self.env.agents if agent in playing and agent in seen]
        present = {a for a in self._asked if (infos.get(a) or {}).get("active_agent", a) == a}
        present |= truncated & seen.keys()
        rows = [
            (_number(rewards.get(a, 0)), a in terminated, a in truncated, a in present)
            for a in self.team.ids
        ]
        return Turn(seen, infos, np.array(rows, np.float64).T, not playing)


def _number(reward: Any) -> float:
    return reward.item() if isinstance(reward, np.ndarray) else reward
