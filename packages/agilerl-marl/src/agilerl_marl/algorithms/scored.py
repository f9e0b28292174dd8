"""How a team is scored: as one, or side by side where its agents' interests are opposed."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from agilerl.plugin_api import RLAlgorithm, Step, VecEnv, play
from agilerl.protocols import State
from agilerl_marl.envs.joint import AGGREGATES, Scoring, joined
from agilerl_marl.envs.team import Team, limits_in
from agilerl_marl.envs.trees import Array
from agilerl_marl.sides.matches import Finding, Policy, find_sides, side_by_side
from agilerl_marl.sides.named import Sides, read_sides, together


class ScoredTeam(RLAlgorithm):
    _team: Team
    _flat_actions: ClassVar[bool] = False
    """Whether its joint action is a flat vector, rather than a dict of the agents' own."""
    _sides: Sides | None = None
    _aggregate = "mean"
    """That of the environment on which it is about to be scored."""
    _needs_masks = False
    """Whether it has met masks that its observations do not hold."""

    @property
    def sides(self) -> list[list[Any]] | None:
        """The agents whose interests go together, or None until it has been scored.

        Each of several sides is scored against opponents that act at random.
        """
        ids = self._team.ids
        return self._sides and [[ids[place] for place in side] for side in self._sides]  # type: ignore[return-value]

    @sides.setter
    def sides(self, given: object) -> None:
        self._sides = None if given is None else read_sides(given, self.players)

    def test(
        self,
        env: Any,
        swap_channels: bool = False,
        max_steps: int | None = None,
        loop: int = 1,
        sum_scores: bool = True,
    ) -> Any:
        """The sum of the agents' mean returns, which joins `fitness`.

        Without `sum_scores` it returns an array of them, and their mean joins `fitness`.
        """
        score = super().test(self._joined(env, sum_scores), swap_channels, max_steps, loop)
        return score if sum_scores else self._by_agent(score)

    def _joined(self, env: Any, sum_scores: bool) -> Any:
        self._aggregate = "sum" if sum_scores else "mean"
        return joined(env, self._flat_actions, Scoring(self._aggregate), self._team.ids)

    def _find_sides(self, lanes: VecEnv, limit: int | None) -> Finding:
        lanes.check_fits(self.observation_space, self.action_space)
        blank = np.zeros((lanes.count, *lanes._no_actions.shape[1:]), lanes._no_actions.dtype)
        return find_sides(self._team, functools.partial(self._play_on, lanes), blank, limit)

    def play_episodes(
        self,
        lanes: VecEnv,
        policy: Policy,
        agents: int,
        seeds: Sequence[int],
        limit: int | None,
        watch: Callable[[Step], None] | None = None,
    ) -> tuple[list[list[float]], int]:
        """Episodes against random opponents are not watched: nobody is to learn from them."""
        self._sides = self._sides or self._find_sides(lanes, limit).sides
        play_on = functools.partial(self._play_on, lanes)
        if len(self._sides) == 1:
            return play_on(policy, agents, seeds, limit, watch)
        aggregate = AGGREGATES[self._aggregate]
        return side_by_side(
            self._team, self._sides, aggregate, play_on, policy, agents, seeds, limit
        )

    def _play_on(self, lanes: VecEnv, policy: Policy, *rest: Any) -> tuple[list[list[float]], int]:
        def noting(owners: Array, obs: Array, mask: Array, starts: Array) -> Array:
            if not self._needs_masks:
                self._needs_masks = self._team.masked_from_outside(limits_in(obs))
            return policy(owners, obs, mask, starts)

        return functools.partial(play, players=self.players)(lanes, noting, *rest)

    def _by_agent(self, score: float) -> Array:
        return np.array([getattr(score, "parts", {}).get(name, score) for name in self.players])

    def state_dict(self) -> State:
        sides = self._sides and list(map(list, self._sides))
        return super().state_dict() | {"sides": sides, "needs_masks": self._needs_masks}

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        self._needs_masks = bool(state.get("needs_masks"))
        sides = state.get("sides", together(len(self.players)))  # format 1 scored all as one
        self._sides = sides and tuple(map(tuple, sides))
