"""A turn-based game of two players: what a user says about it, and playing it move by move."""

import copy
import dataclasses
import logging
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv

from agilerl.plugin_api import Array, UsageError, flat_mask, integer, number, resolve
from agilerl_marl.envs.adapters import RunningStatsCheck, mask_getter, max_cycles
from agilerl_marl.envs.spaces import FlatActions, mask_in
from agilerl_marl.envs.tasks import EnvFactory
from agilerl_marl.envs.team import no_limits

if TYPE_CHECKING:
    from agilerl.plugin_api import RLAlgorithm

_log = logging.getLogger("agilerl")
_PREFIX = "selfplay:"
_MAX_MOVES = 10_000
_TEAMS = "For teams, and for agents that differ, use IPPO, MAPPO, MADDPG or MATD3."

Script = Callable[[Any, Array, np.random.Generator], object]
Player = Callable[[object, Array], object]
"""From an observation and a flat mask to a move, or to None for a random one. It lasts one game."""


def random_player(observation: object, mask: Array, rng: np.random.Generator) -> None:
    """Any legal move, each as likely as the next. It returns None, which asks for just that."""


@dataclasses.dataclass(frozen=True)
class SelfPlay:
    """A task for `agilerl.train` and `agilerl.evaluate`.

    A scripted player is a function of `(observation, mask, rng)`. It returns its move, or None for
    a random legal one.
    """

    game: str | ModuleType | Callable[..., AECEnv]
    """The name of an AEC environment with two players, or a function that makes one."""
    _: dataclasses.KW_ONLY
    opponent: "Script | RLAlgorithm" = random_player
    """The baseline, scripted or an agent. Its rating is 0, and `evaluate` plays against it."""
    curriculum: Sequence[Script] = ()
    """Scripted players to train against, from the easiest on."""
    promote_at: float | Sequence[float] = 0.8
    """The share of games that the best member must win to pass one of those, or one for each."""
    opening: int = 2
    """Random moves at the start of a rated game, so that greedy players meet many positions."""

    measure: ClassVar[str] = "an Elo rating"

    def __post_init__(self) -> None:
        if not isinstance(self.curriculum, list | tuple) or not all(map(callable, self.curriculum)):
            raise UsageError(f"curriculum must be a list of functions, not {self.curriculum!r}.")
        if not callable(self.opponent) and not hasattr(self.opponent, "act"):
            raise UsageError(f"opponent must be a function or an agent, not {self.opponent!r}.")
        shares = self.promote_at
        if not isinstance(shares, list | tuple):
            shares = [number("promote_at", shares, 0, 1)] * len(self.curriculum)
        if len(shares) != len(self.curriculum):
            raise UsageError(
                f"promote_at has {len(shares)} shares for {len(self.curriculum)} scripted players."
            )
        vars(self)["promote_at"] = [number("promote_at", share, 0, 1) for share in shares]
        vars(self)["opening"] = integer("opening", self.opening, low=0)

    def make_game(self) -> AECEnv:
        """Once `load_task` has resolved `game`."""
        assert callable(self.game)
        return self.game()

    def wins_to_pass(self, stage: int) -> float:
        assert isinstance(self.promote_at, Sequence)
        return self.promote_at[stage]


def load_task(task: Any, environment: Mapping[str, object]) -> SelfPlay:
    """`selfplay:module:name` names a `SelfPlay`, or a function that makes the game."""
    if isinstance(task, str) and task.startswith(_PREFIX):
        name = task.removeprefix(_PREFIX)
        found = resolve(name) if ":" in name else name
        task = found if isinstance(found, SelfPlay) else name
    task = task if isinstance(task, SelfPlay) else SelfPlay(task)
    return dataclasses.replace(task, game=EnvFactory.of(task.game, environment, turn_based=True))


class Game:
    """One AEC environment. A seat is a player's index among its `possible_agents`."""

    def __init__(self, env: AECEnv, strict: bool = False) -> None:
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
        self._actions = FlatActions(self.action_space)
        self._full_mask = flat_mask(self.action_space, None)
        self._masks = mask_getter(env, turn_based=True)
        self._statistics = RunningStatsCheck(env, strict)
        self.max_moves = max(_MAX_MOVES, len(self._agents) * (max_cycles(env) or 0))
        """The default number of moves after which a game is cut."""

    def start(self, seed: int) -> None:
        self.env.reset(seed=seed)
        self.totals, self.moves = [0.0, 0.0], 0
        self.truncated: dict[int, tuple[object, Array]] = {}
        """By seat, the last view of a player who was truncated."""
        self._skip_ended_players()

    def view(self) -> tuple[object, Array]:
        """The observation and mask of the player to move."""
        agent = self.env.agent_selection
        observation = self.env.observe(agent)
        mask = mask_in(observation) if isinstance(observation, Mapping) else None
        mask = mask_in(self.env.infos[agent]) if mask is None else mask
        if mask is None and self._masks:
            mask = self._masks([agent]).get(agent)
        if isinstance(mask, np.ndarray) and mask.shape == self._full_mask.shape:
            return observation, mask != 0
        return observation, flat_mask(self.action_space, mask)

    def move(self, action: object) -> None:
        self.env.step(action)
        rewards, self.moves = self.env.rewards, self.moves + 1
        for seat, agent in enumerate(self._agents):
            self.totals[seat] += float(rewards.get(agent, 0))
        if self._statistics.steps_left > 0:
            self._statistics.check()
        self._skip_ended_players()

    def choose(self, player: Player | None, rng: np.random.Generator) -> object:
        """A player's move, checked. Without a player it is random."""
        observation, mask = self.view()
        action = player(observation, mask) if player else None
        if action is None:
            return self._random(mask, rng)
        if not self.allows(action, mask):
            raise UsageError(f"A player chose {action!r}, but the mask is {mask.astype(int)}.")
        return action

    def allows(self, action: object, mask: Array) -> bool:
        """Moves of other kinds than Discrete are the game's to judge."""
        if not isinstance(space := self.action_space, spaces.Discrete):
            return True
        if not isinstance(action, int | np.integer):
            return False
        return bool(0 <= action - space.start < space.n and mask[action - space.start])

    def check_fits(self, agent: "RLAlgorithm", role: str) -> None:
        observations, actions = agent.observation_space, agent.action_space
        if (observations, actions) != (self.observation_space, self.action_space):
            raise UsageError(
                f"The {role} was built for observations {observations} and actions {actions}, but "
                f"the game has {self.observation_space} and {self.action_space}."
            )

    def play(
        self, players: Sequence[Player], seed: int, opening: int = 0, limit: int | None = None
    ) -> list[float]:
        """Each seat's return. The same seed gives the same opening."""
        rng = np.random.default_rng(seed)
        self.start(seed)
        while self.seat is not None and self.moves < (limit or self.max_moves):
            self.move(self.choose(players[self.seat] if self.moves >= opening else None, rng))
        if self.seat is not None and not limit:
            _log.warning(
                "A game was cut after %d moves. Set eval_steps to choose another limit.", self.moves
            )
        return self.totals

    def _random(self, mask: Array, rng: np.random.Generator) -> object:
        if isinstance(self.action_space, spaces.Discrete):
            return int((rng.random(len(mask)) + mask).argmax() + self.action_space.start)
        actions, limits = self._actions, no_limits((), self._actions.width)
        limits[0, actions.discrete] = mask
        return actions.unflatten(actions.from_uniform(rng.random(actions.width)), limits)

    def _skip_ended_players(self) -> None:
        """Sets `seat` to whose move it is, or to None when the game is over."""
        env = self.env
        while env.agents:
            agent = env.agent_selection
            self.seat: int | None = self._agents.index(agent)
            terminated = env.terminations[agent]
            if not terminated and not env.truncations[agent]:
                return
            if not terminated:  # a copy, since the game may reuse its arrays
                self.truncated[self.seat] = copy.deepcopy(self.view())
            env.step(None)
            if agent in env.agents:
                raise UsageError(
                    f"{agent} has ended, but is still among the game's agents after step(None). "
                    "For such a player, `step` must call `self._was_dead_step(action)`."
                )
        self.seat = None
