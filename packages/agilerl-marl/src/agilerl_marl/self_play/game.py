"""One AEC environment of two players, move by move."""

import copy
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

from agilerl.plugin_api import UsageError, flat_mask
from agilerl_marl.envs.actions import Actions, mask_in
from agilerl_marl.envs.asked_masks import asked_masks
from agilerl_marl.envs.forms import cycles_allowed
from agilerl_marl.envs.statistics import StatisticsWatch
from agilerl_marl.envs.team import free_limits
from agilerl_marl.envs.trees import Array

_log = logging.getLogger("agilerl")
Player = Callable[[Any, Array], Any]
"""From an observation and a flat mask to a move, or to None for a random one. It lasts one game."""
_LONGEST = 10_000
_TEAMS = "For teams, and for agents that differ, use IPPO, MAPPO, MADDPG or MATD3."


class Game:
    def __init__(self, env: Any, strict: bool = False) -> None:
        """If `strict`, a wrapper that would mislead ratings is refused."""
        self.env = env
        if not isinstance(env, AECEnv):
            raise UsageError(f"Self-play needs a turn-based (AEC) environment. {_TEAMS}")
        self._agents = list(env.possible_agents)
        kinds = [(env.observation_space(agent), env.action_space(agent)) for agent in self._agents]
        if len(kinds) != 2 or kinds[0] != kinds[1]:
            raise UsageError(
                f"Self-play needs two players with equal spaces, not {self._agents}. {_TEAMS}"
            )
        self.observation_space, self.action_space = kinds[0]
        self._actions = Actions(self.action_space)
        self._everything = flat_mask(self.action_space, None)
        self._masks = asked_masks(env, one_mover=True)
        self._statistics = StatisticsWatch(env, strict)
        self.longest = max(_LONGEST, len(self._agents) * (cycles_allowed(env) or 0))
        """The moves after which it is cut, unless the user says."""

    def start(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self.totals, self.moves = [0.0, 0.0], 0
        self.cut: dict[int, tuple[Any, Array]] = {}
        """By seat, the last view of a player who was truncated."""
        self._pass_the_dead()

    def view(self) -> tuple[Any, Array]:
        """The observation and mask of the player to move."""
        agent = self._agents[self.seat]  # type: ignore[index]
        observation = self.env.observe(agent)
        mask = mask_in(observation) if isinstance(observation, Mapping) else None
        mask = mask_in(self.env.infos[agent]) if mask is None else mask
        if mask is None and self._masks:
            mask = self._masks([agent]).get(agent)
        if isinstance(mask, np.ndarray) and mask.shape == self._everything.shape:
            return observation, mask != 0
        return observation, flat_mask(self.action_space, mask)

    def move(self, action: Any) -> None:
        self.env.step(action)
        rewards, self.moves = self.env.rewards, self.moves + 1
        for seat, agent in enumerate(self._agents):
            self.totals[seat] += float(rewards.get(agent, 0))
        if self._statistics.steps_left > 0:
            self._statistics.look()
        self._pass_the_dead()

    def choice(self, player: Player | None, rng: np.random.Generator) -> Any:
        """A player's move, checked. Without a player it is random."""
        observation, mask = self.view()
        action = player(observation, mask) if player else None
        if action is None:
            return self._random(mask, rng)
        if not self.allows(action, mask):
            raise UsageError(f"A player chose {action!r}, but the mask is {mask.astype(int)}.")
        return action

    def allows(self, action: Any, mask: Array) -> bool:
        """Moves of other kinds than Discrete are the game's to judge."""
        if not isinstance(space := self.action_space, spaces.Discrete):
            return True
        whole = isinstance(action, int | np.integer) and 0 <= action - space.start < space.n
        return bool(whole and mask[action - space.start])

    def check_fits(self, agent: Any, role: str) -> None:
        theirs = agent.observation_space, agent.action_space
        if theirs != (self.observation_space, self.action_space):
            raise UsageError(
                f"The {role} was built for observations {theirs[0]} and actions {theirs[1]}, but "
                f"the game has {self.observation_space} and {self.action_space}."
            )

    def play(
        self, players: Sequence[Player], seed: int, opening: int = 0, limit: int | None = None
    ) -> list[float]:
        """Each seat's return. The same seed gives the same opening."""
        rng = np.random.default_rng(seed)
        self.start(seed)
        while self.seat is not None and self.moves < (limit or self.longest):
            self.move(self.choice(players[self.seat] if self.moves >= opening else None, rng))
        if self.seat is not None and not limit:
            _log.warning(
                "A game was cut after %d moves. Set eval_steps to choose another limit.", self.moves
            )
        return self.totals

    def _random(self, mask: Array, rng: np.random.Generator) -> Any:
        if isinstance(self.action_space, spaces.Discrete):
            return int((rng.random(len(mask)) + mask).argmax() + self.action_space.start)
        actions, limits = self._actions, free_limits((), self._actions.width)
        limits[0, actions.discrete] = mask
        return actions.unflatten(actions.spread(rng.random(actions.width)), limits)

    def _pass_the_dead(self) -> None:
        """Sets `seat` to whose move it is, or to None when the game is over."""
        env = self.env
        while env.agents:
            agent = env.agent_selection
            self.seat: int | None = self._agents.index(agent)
            terminated = env.terminations[agent]
            if not terminated and not env.truncations[agent]:
                return
            if not terminated:
                self.cut[self.seat] = copy.deepcopy(self.view())  # the game may reuse its arrays
            env.step(None)
            if agent in env.agents:
                raise UsageError(
                    f"{agent} has ended, but is still among the game's agents after step(None). "
                    "For such a player, `step` must call `self._was_dead_step(action)`."
                )
        self.seat = None
