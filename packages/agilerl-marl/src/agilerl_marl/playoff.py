"""The games at a run's end, which choose its champion's sides and its way to act."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from agilerl.plugin_api import Array
from agilerl_marl.algorithms.base import MultiAgentRLAlgorithm
from agilerl_marl.champions import separable, take_sides
from agilerl_marl.opponents import Sides

_log = logging.getLogger("agilerl")
_SHARE, _LEAST_EPISODES, _MOST_EPISODES = 0.04, 16, 100
"""A contest may take this share of the run's steps, in so many episodes for each team."""

Play = Callable[[MultiAgentRLAlgorithm, int, int], Array]
"""From a team, a count of episodes and the contest's number to returns as [episodes, agents]."""


class Playoff:
    """The champion stays as it is unless another is clearly better, or if the run is too short."""

    def __init__(self, play: Play, steps: int, episode_steps: float) -> None:
        self._play, self._affordable = play, _SHARE * steps / max(episode_steps, 1)

    def with_best_sides(
        self, champion: MultiAgentRLAlgorithm, others: Sequence[MultiAgentRLAlgorithm], sides: Sides
    ) -> MultiAgentRLAlgorithm:
        teams = [champion, *(team for team in others if team.is_finite())]
        if (returns := self._contest(teams, 0)) is None:
            return champion
        for part in separable(champion, sides):
            agents = [index for number in part for index in sides[number]]
            if best := _clear_winner(returns[..., agents].sum(2)):
                champion = champion.clone()
                take_sides(champion, teams[best], [agents])
        return champion

    def drawing_if_better(
        self, champion: MultiAgentRLAlgorithm, others: Sequence[MultiAgentRLAlgorithm]
    ) -> MultiAgentRLAlgorithm:
        """Agents that always take their best action can block each other, or go round for ever."""
        if type(champion).drawing is MultiAgentRLAlgorithm.drawing:
            return champion
        teams = [champion, *(team.clone() for team in (champion, *others))]
        for team in teams[1:]:
            team.draws_actions = True
        returns = self._contest(teams, 1)
        if returns is None or not (best := _clear_winner(returns.sum(2))):
            return champion
        _log.info("The champion scores clearly higher when it draws its actions, so it does.")
        return teams[best]

    def _contest(self, teams: Sequence[MultiAgentRLAlgorithm], number: int) -> Array | None:
        """Returns as [teams, episodes, agents], on the same episodes."""
        if (episodes := min(int(self._affordable / len(teams)), _MOST_EPISODES)) < _LEAST_EPISODES:
            return None
        return np.array([self._play(team, episodes, number) for team in teams])


def _clear_winner(returns: Array) -> int:
    """Of [teams, episodes], the best of those that lead the first by two standard errors, or 0."""
    leads = np.nan_to_num(returns - returns[0], nan=0, posinf=0, neginf=0)
    mean, error = leads.mean(1), leads.std(1, ddof=1) / leads.shape[1] ** 0.5
    return int(np.argmax(np.where(mean > 2 * error, mean, 0)))
