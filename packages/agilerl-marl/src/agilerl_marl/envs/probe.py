"""The contract suite's task, for a team."""

from collections.abc import Callable
from typing import Any

from pettingzoo import ParallelEnv

from agilerl_marl.envs.trees import ByAgent


class SideBySide(ParallelEnv):
    """Each agent plays a Gymnasium environment of its own. Two of the three may share a policy."""

    metadata = {"name": "side_by_side"}  # noqa: RUF012

    def __init__(self, make: Callable[[], Any]) -> None:
        self.possible_agents = ["twin_0", "loner_0", "twin_1"]
        self._envs = {agent: make() for agent in self.possible_agents}
        self.observation_spaces = {a: env.observation_space for a, env in self._envs.items()}
        self.action_spaces = {a: env.action_space for a, env in self._envs.items()}

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents = list(self.possible_agents)
        seeds = (None if seed is None else 3 * seed + i for i in range(3))
        return self._by_agent([env.reset(seed=next(seeds)) for env in self._envs.values()])

    def step(self, actions: ByAgent) -> Any:
        results = self._by_agent([self._envs[agent].step(actions[agent]) for agent in self.agents])
        self.agents = [a for a in self.agents if not (results[2][a] or results[3][a])]
        return results

    def _by_agent(self, rows: list[Any]) -> tuple[dict[str, Any], ...]:
        return tuple(dict(zip(self.agents, c, strict=True)) for c in zip(*rows, strict=True))
