"""Agents as opponents: greedy play, a move at a time, at the engine's speed."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from agilerl.algorithms.agent import RLAlgorithm
from agilerl.engine.engine import Engine
from agilerl.envs import records


class Opponents:
    """`engine` is a path that a run has resolved: plain, stacked or compiled."""

    def __init__(self, engine: str = "plain") -> None:
        self._engine = Engine(engine)

    def use(self, agents: Sequence[RLAlgorithm]) -> None:
        """They are of one kind, and must not learn while in use. Earlier players become void."""
        self._first = agents[0]
        self._forward = self._engine.forward_for([agent.learner for agent in agents])
        self._obs = records.empty(self._first.observation_space, 1)
        self._write = records.writer(self._first.observation_space, False)

    def player(self, place: int) -> Callable[[Any, Any], Any]:
        """One agent's `play(observation, mask)` for one episode. The mask is flat and bool."""
        policy, space = self._first.greedy_policy(self._forward), self._first.action_space
        owner, starts = np.array([place]), np.zeros(1, bool)

        def play(observation: Any, mask: Any) -> Any:
            self._write(self._obs, 0, observation)
            return records.one(space, policy(owner, self._obs, mask[None], starts)[0])

        return play
