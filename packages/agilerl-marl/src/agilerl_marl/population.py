"""The core's populations, for teams. They know whether the agents' interests are opposed."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from agilerl.plugin_api import (
    EpisodicPopulation,
    OffPolicyPopulation,
    OnPolicyPopulation,
    UsageError,
)
from agilerl.protocols import Purpose, Setup, State
from agilerl_marl.envs.joint import Scoring
from agilerl_marl.envs.tasks import TeamTask, load_team_task
from agilerl_marl.sides.evidence import against_the_usual
from agilerl_marl.sides.matches import announce, returns_of
from agilerl_marl.sides.named import Sides, read_sides, spelt, together

_log = logging.getLogger("agilerl")


class _Teams(EpisodicPopulation):
    """Random play shows the sides before training. If it earns nothing, rankings may later."""

    drifting_scores = False

    @classmethod
    def create(cls, setup: Setup) -> Self:
        if isinstance(setup.task, TeamTask) and setup.manifest["format"] > 1:
            task = replace(setup.task, scoring=setup.task.scoring._replace(ranks=True))
            setup = replace(setup, task=task)
        population: Self = super().create(setup)  # type: ignore[misc]
        try:
            population._settle(setup)
        except BaseException:
            population.close()
            raise
        return population

    def _settle(self, setup: Setup) -> None:
        first = self.members[0]
        self._scoring: Scoring = setup.task.scoring
        self._team = team = first._team
        self._usual = np.full(len(team.ids), np.nan)
        training = setup.manifest["training"]
        self._alone = not (training.get("workers", training.get("ray")) or first.accelerator)
        if self._scoring.sides is not None:
            sides = read_sides(self._scoring.sides, team.names)
        elif setup.manifest["format"] == 1:
            sides = together(len(team.ids))
        else:
            sides, self._usual, steps = first._find_sides(self._evaluation_envs, self._eval_steps)
            self.evaluation_steps += steps
        self._first_sides = sides
        self._take(sides)

    def _take(self, sides: Sides) -> None:
        self._sides = sides
        # A champion from before the sides showed has a score of another kind.
        self.drifting_scores = len(sides) > len(self._first_sides)
        self._tell(self.members)

    def _tell(self, agents: Sequence[Any]) -> None:
        for agent in agents:
            agent._sides, agent._aggregate = self._sides, self._scoring.aggregate
            agent._needs_masks |= self.members[0]._needs_masks

    @property
    def measure(self) -> str:
        usual = f"the {self._scoring.aggregate} of the agents' returns"
        if len(self._sides) == 1:
            return usual
        sides = spelt(self._sides, self._team.names)
        return f"{usual}, each side's against opponents that act at random ({sides})"

    @staticmethod
    def assess(agent: Any, task: Any, episodes: int, seed: int, limit: int | None) -> list[float]:
        if not hasattr(task, "scoring"):  # Gymnasium's are handed on as they are
            task = load_team_task(task, {}, agent._flat_actions)
        kept = agent._sides, agent._needs_masks
        given, agent._aggregate = task.scoring.sides, task.scoring.aggregate
        own = agent._sides or together(agent.n_agents)
        agent._sides = own if given is None else read_sides(given, agent.players)
        try:
            return EpisodicPopulation.assess(agent, task, episodes, seed, limit)
        finally:
            agent._sides, agent._needs_masks = kept

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        self._tell(agents)
        scores = super().evaluate(agents, episodes, purpose, key)
        # Only at a ranking's start, so that all of one ranking's scores are of one kind.
        if (purpose, len(key), len(self._sides)) == ("select", 1, 1) and self._splits(scores):
            return self.evaluate(agents, episodes, purpose, key)
        return scores

    def _splits(self, scores: Sequence[Sequence[float]]) -> bool:
        if np.isnan(self._usual).all():
            return False
        returns = np.concatenate(returns_of(scores))
        if len(sides := against_the_usual(returns, self._usual)) == 1:
            return False
        if not self._alone:
            _log.warning(
                "The rewards have come to show opposed interests: %s. A run on several processes "
                "cannot change its score, so start again, and name these `sides`.",
                spelt(sides, self._team.names),
            )
            return False
        announce(sides, self._team)
        self._take(sides)
        return True

    def state_dict(self) -> State:
        return super().state_dict() | {"sides": list(map(list, self._sides))}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        sides = tuple(map(tuple, state.get("sides", together(len(self._team.ids)))))
        if self._scoring.sides is not None and sides != self._sides:
            raise UsageError("A resumed run keeps its sides, since its scores depend on them.")
        # The task may have changed, so that random play now shows sides.
        self._take(max(sides, self._first_sides, key=len))


class OnPolicyTeams(_Teams, OnPolicyPopulation):
    """For IPPO and MAPPO."""


class OffPolicyTeams(_Teams, OffPolicyPopulation):
    """For MADDPG and MATD3."""
