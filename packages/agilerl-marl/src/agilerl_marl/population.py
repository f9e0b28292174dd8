"""The core's populations, for teams. They know whether the agents' interests are opposed."""

import contextlib
import logging
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from agilerl.plugin_api import (
    ActionFunction,
    Array,
    EpisodicPopulation,
    OffPolicyPopulation,
    OnPolicyPopulation,
    UsageError,
)
from agilerl.protocols import Purpose, Score, Setup, State, parts_of
from agilerl_marl.algorithms.base import MultiAgentRLAlgorithm
from agilerl_marl.champions import PastChampions
from agilerl_marl.envs.joint import AGGREGATES, Form, Scoring, joint_env
from agilerl_marl.envs.tasks import MadeTask, TeamTask, load_team_task
from agilerl_marl.opponents import play_sides, with_rivals
from agilerl_marl.playoff import Playoff
from agilerl_marl.sides import (
    Sides,
    describe_sides,
    one_side,
    read_sides,
    side_name,
    sides_from_returns,
    warn_of_sides,
)

_log = logging.getLogger("agilerl")


class TeamPopulation(EpisodicPopulation):
    """Finds the sides by random play before training or, if that earns nothing, in a ranking.

    Opposed sides are ranked against random opponents and past champions. The final score is against
    random ones alone, so that it compares between runs, and so is every score if it begins with a
    target.
    """

    drifting_scores = False

    @classmethod
    def create(cls, setup: Setup) -> Self:
        task = _formed(setup.task, setup)
        judged = None if setup.eval_task is None else _formed(setup.eval_task, setup)
        if judged and task.form.state is not False:  # it only needs blanks of the task's state
            with contextlib.closing(task()) as env:
                judged = replace(judged, form=env.form)
        setup = replace(setup, task=task, eval_task=judged)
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
        self._champions = None if "target_score" in training else PastChampions()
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
        self._meets_champions = len(sides) > 1 and self._champions is not None
        self.drifting_scores = self._meets_champions or len(sides) > len(self._first_sides)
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
        text = f"{cooperative}, each side's against opponents that act at random ({sides})"
        return text + "; rankings are also against past champions" * self._meets_champions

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
        if len({agent.draws_actions for agent in agents}) > 1:  # they play by different policies
            return [self.evaluate([agent], episodes, purpose, key)[0] for agent in agents]
        if self._meets_champions and purpose != "score":
            return self._rank_sides(agents, episodes, purpose, key)
        scores = super().evaluate(agents, episodes, purpose, key)
        # Only at the start of a ranking, so that all its scores compare.
        starts_ranking = purpose == "select" and len(key) == 1
        if starts_ranking and len(self._sides) == 1 and self._split_if_opposed(scores):
            return self.evaluate(agents, episodes, purpose, key)
        return scores

    def _rank_sides(
        self,
        agents: Sequence[MultiAgentRLAlgorithm],
        episodes: int,
        purpose: Purpose,
        key: Sequence[int],
    ) -> list[list[float]]:
        """An episode's score is the mean over the kinds of opponent, and its parts are by side."""
        champions, aggregate = self._champions, AGGREGATES[self._scoring.aggregate]
        assert champions
        if purpose == "select" and len(key) == 1:
            champions.begin_ranking()
        played = self._against_all(agents, episodes, purpose, key)
        by_side = np.stack([aggregate(played[..., side], -1) for side in self._sides], -1)
        if purpose == "select":
            champions.note(key[0], agents, by_side.mean(2), self._sides)
        names = [side_name(side, self._team.names) for side in self._sides]
        kinds = ("random play", "past champions")[: played.shape[2]]
        labels = [f"{name} against {kind}" for kind in kinds for name in names]
        totals, parts = aggregate(played.mean(2), 2), by_side.reshape(len(agents), episodes, -1)
        return [
            [
                Score(total, dict(zip(labels, own, strict=True)))
                for total, own in zip(*rows, strict=True)
            ]
            for rows in zip(totals.tolist(), parts.tolist(), strict=True)
        ]

    def _against_all(
        self,
        agents: Sequence[MultiAgentRLAlgorithm],
        episodes: int,
        purpose: Purpose,
        key: Sequence[int],
    ) -> Array:
        """Returns as [members, episodes, kinds of opponent, agents]."""
        scores = super().evaluate(agents, episodes, purpose, key)
        kinds = [[[list(parts_of(score).values()) for score in row] for row in scores]]
        if self._meets_champions and self._champions and (rivals := self._champions.teams):
            team, evaluator, before = self._team, self.evaluator, self.evaluator.steps
            forward = self.engine.forward_for([agent.learner for agent in (*agents, *rivals)])
            seeds = self.episode_seeds(episodes, purpose, key)
            places = range(len(agents), len(agents) + len(rivals))

            def opposed(others: Collection[int]) -> ActionFunction:
                own, theirs = (agent.greedy_policy(forward) for agent in (agents[0], rivals[0]))
                return with_rivals(team, own, others, seeds, theirs, places)

            played = play_sides(team, self._sides, "mean", evaluator, opposed, len(agents), seeds)
            kinds.append([[list(episode.by_player.values()) for episode in row] for row in played])
            self.evaluation_steps += evaluator.steps - before
        return np.array(kinds).transpose(1, 2, 0, 3)

    def assemble(
        self, champion: MultiAgentRLAlgorithm, episode_steps: float
    ) -> MultiAgentRLAlgorithm:
        def play(team: MultiAgentRLAlgorithm, episodes: int, number: int) -> Array:
            self._update_agents([team])
            return self._against_all([team], episodes, "confirm", [0, number])[0].mean(1)

        playoff = Playoff(play, self.steps, episode_steps)
        if self._meets_champions and self._champions:
            others = [*self.members, *self._champions.teams]
            champion = playoff.with_best_sides(champion, others, self._sides)
        leader = max(self.members, key=lambda member: member.fitness[-1:])
        return playoff.drawing_if_better(champion, [leader] if len(self._sides) == 1 else [])

    def _split_if_opposed(self, scores: Sequence[Sequence[float]]) -> bool:
        if np.isnan(self._constant_returns).all() or self.members[0].has_one_reward:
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
        state = super().state_dict() | {"sides": list(map(list, self._sides))}
        return state | ({"champions": self._champions.state_dict()} if self._champions else {})

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        sides = tuple(map(tuple, state.get("sides", one_side(len(self._team.ids)))))
        if self._scoring.sides is not None and sides != self._sides:
            raise UsageError("A resumed run keeps its sides, since its scores depend on them.")
        # Its scores compare only if it keeps its opponents, whatever target it is given now.
        self._champions = PastChampions() if "champions" in state else None
        if self._champions:
            self._champions.load_state_dict(state["champions"], self.members[0])
        # The task may have changed, so that random play now shows sides.
        self._set_sides(max(sides, self._first_sides, key=len))


def _formed(task: object, setup: Setup) -> TeamTask:
    if not isinstance(task, TeamTask):
        raise UsageError(
            "A run needs several environments, so pass a function that makes one, as in "
            "`lambda: make_my_env()`."
        )
    options, is_new = setup.agent_options, setup.manifest["format"] > 1
    state = options.get("global_state", False)
    has_own = options.get("critic_network") is not None
    cannot_look = setup.eval_task is not None and setup.manifest["environment"].get("instances")
    if state is None and (not is_new or has_own or cannot_look):
        state = False
    form = Form(setup.algorithm.flat_actions, state)
    return replace(task, form=form, scoring=replace(task.scoring, strict=is_new))


class OnPolicyTeams(TeamPopulation, OnPolicyPopulation):
    """For IPPO and MAPPO."""


class OffPolicyTeams(TeamPopulation, OffPolicyPopulation):
    """For MADDPG, MATD3, VDN and QMIX."""
