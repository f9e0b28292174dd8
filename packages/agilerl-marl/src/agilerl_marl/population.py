"""The core's populations, for teams. They know whether the agents' interests are opposed."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from agilerl.plugin_api import (
    EpisodicPopulation,
    OffPolicyPopulation,
    OnPolicyPopulation,
    UsageError,
)
from agilerl.protocols import Purpose, Score, Setup, State
from agilerl_marl.algorithms.base import MultiAgentRLAlgorithm
from agilerl_marl.envs.joint import Form, Scoring, joint_env
from agilerl_marl.envs.tasks import MadeTask, TeamTask, load_team_task
from agilerl_marl.sides import (
    Sides,
    describe_sides,
    one_side,
    read_sides,
    sides_from_returns,
    warn_of_sides,
)

_log = logging.getLogger("agilerl")


class TeamPopulation(EpisodicPopulation):
    """Finds the sides by random play before training or, if that earns nothing, in a ranking."""

    drifting_scores = False

    @classmethod
    def create(cls, setup: Setup) -> Self:
        tasks = [task and _formed(task, setup) for task in (setup.task, setup.eval_task)]
        setup = replace(setup, task=tasks[0], eval_task=tasks[1])
        population: Self = super().create(setup)  # type: ignore[misc]
        try:
            population._find_sides(setup)
        except BaseException:
            population.close()
            raise
        return population

    def _find_sides(self, setup: Setup) -> None:
        first = self.members[0]
        self._scoring: Scoring = setup.task.scoring
        self._team = team = first.team
        self._constant_returns = np.full(len(team.ids), np.nan)
        training = setup.manifest["training"]
        self._only_process = not (training.get("workers", training.get("ray")) or first.accelerator)
        if self._scoring.sides is not None:
            sides = read_sides(self._scoring.sides, team.names)
        elif setup.manifest["format"] == 1:
            sides = one_side(len(team.ids))
        else:
            steps = self.evaluator.steps
            sides, self._constant_returns = first.detect_sides(self.evaluator)
            self.evaluation_steps += self.evaluator.steps - steps
        first.check_sides(sides)
        self._first_sides = sides
        self._set_sides(sides)

    def _set_sides(self, sides: Sides) -> None:
        self._sides = sides
        # A champion from before the sides were found has a score that does not compare.
        self.drifting_scores = len(sides) > len(self._first_sides)
        self._update_agents(self.members)

    def _update_agents(self, agents: Sequence[MultiAgentRLAlgorithm]) -> None:
        for agent in agents:
            agent.side_indices, agent.aggregate = self._sides, self._scoring.aggregate
            agent.needs_infos |= self.members[0].needs_infos

    @property
    def measure(self) -> str:
        cooperative = f"the {self._scoring.aggregate} of the agents' returns"
        if len(self._sides) == 1:
            return cooperative
        sides = describe_sides(self._sides, self._team.names)
        return f"{cooperative}, each side's against opponents that act at random ({sides})"

    @staticmethod
    def assess(
        agent: MultiAgentRLAlgorithm, task: object, episodes: int, seed: int, limit: int | None
    ) -> list[float]:
        if not isinstance(task, TeamTask | MadeTask):  # the core passes a Gymnasium one on unloaded
            task = load_team_task(task, {})
        if isinstance(task, TeamTask):
            env: object = replace(task, form=replace(agent.form, ids=None))
        else:
            env = joint_env(task.env, replace(agent.form, ids=None), task.scoring)
        before = agent.side_indices, agent.needs_infos
        given, agent.aggregate = task.scoring.sides, task.scoring.aggregate
        known = agent.side_indices or one_side(agent.n_agents)
        agent.side_indices = known if given is None else read_sides(given, agent.players)
        try:
            return EpisodicPopulation.assess(agent, env, episodes, seed, limit)
        finally:
            agent.side_indices, agent.needs_infos = before

    def evaluate(
        self,
        agents: Sequence[MultiAgentRLAlgorithm],
        episodes: int,
        purpose: Purpose,
        key: Sequence[int],
    ) -> list[list[float]]:
        self._update_agents(agents)
        scores = super().evaluate(agents, episodes, purpose, key)
        # Only at the start of a ranking, so that all its scores compare.
        starts_ranking = purpose == "select" and len(key) == 1
        if starts_ranking and len(self._sides) == 1 and self._split_if_opposed(scores):
            return self.evaluate(agents, episodes, purpose, key)
        return scores

    def _split_if_opposed(self, scores: Sequence[Sequence[float]]) -> bool:
        if np.isnan(self._constant_returns).all():
            return False
        episodes = [score for row in scores for score in row if isinstance(score, Score)]
        returns = np.array([list(score.parts.values()) for score in episodes])
        if len(sides := sides_from_returns(returns, self._constant_returns)) == 1:
            return False
        if not self._only_process:
            _log.warning(
                "The rewards have come to show opposed interests: %s. A run on several processes "
                "cannot change its score, so start again, and name these `sides`.",
                describe_sides(sides, self._team.names),
            )
            return False
        warn_of_sides(sides, self._team)
        self._set_sides(sides)
        return True

    def state_dict(self) -> State:
        return super().state_dict() | {"sides": list(map(list, self._sides))}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        sides = tuple(map(tuple, state.get("sides", one_side(len(self._team.ids)))))
        if self._scoring.sides is not None and sides != self._sides:
            raise UsageError("A resumed run keeps its sides, since its scores depend on them.")
        # The task may have changed, so that random play now shows sides.
        self._set_sides(max(sides, self._first_sides, key=len))


def _formed(task: TeamTask | MadeTask, setup: Setup) -> TeamTask:
    if isinstance(task, MadeTask):
        raise UsageError(
            "A run needs several environments, so pass a function that makes one, as in "
            "`lambda: make_my_env()`."
        )
    options, is_new = setup.agent_options, setup.manifest["format"] > 1
    state = options.get("global_state", False)
    if state is None and (not is_new or options.get("critic_network") is not None):
        state = False
    form = Form(setup.algorithm.flat_actions, state)
    return replace(task, form=form, scoring=replace(task.scoring, strict=is_new))


class OnPolicyTeams(TeamPopulation, OnPolicyPopulation):
    """For IPPO and MAPPO."""


class OffPolicyTeams(TeamPopulation, OffPolicyPopulation):
    """For MADDPG, MATD3, VDN and QMIX."""
