"""A game as the Gymnasium environment of one player, in which the other is part of the world."""

from typing import Any

import gymnasium
import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_marl.self_play.game import Game
from agilerl_marl.self_play.league import League

_TRIES = 1000


class Versus(gymnasium.Env[Any, Any]):
    """The seat and the opponent are drawn for each game.

    The league changes between generations, and so may the opponent of a game that is open then.
    Its moves are kept, since a resumed run has to replay them.
    """

    def __init__(self, game: Game, league: League) -> None:
        self._game, self._league = game, league
        self.observation_space, self.action_space = game.observation_space, game.action_space
        self.key, self.replies = -1, list[Any]()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.key, self.replies = -1 if seed is None else seed, []
        self._recorded = self._league.recorded.pop(self.key, [])
        self._season: list[int] = []
        self._seed, self._seat = self.np_random.integers([2**31, 2]).tolist()
        for attempt in range(_TRIES):  # the opponent's first move may end the game
            self._game.start(self._seed + attempt)
            self._reply()
            if self._game.seat is not None:
                self._paid, (self._observation, mask) = 0.0, self._game.view()
                return self._observation, {"action_mask": mask}
        raise UsageError(f"In {_TRIES:,} games, one of the players never had a move.")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        game = self._game
        if self._cannot_replay(action):
            return self._observation, 0.0, True, False, {}
        game.move(action)
        self._reply()
        reward, self._paid = game.totals[self._seat] - self._paid, game.totals[self._seat]
        cut = self._seat in game.cut
        if game.seat is None and not cut:  # nothing reads what follows a termination
            return self._observation, reward, True, False, {}
        self._observation, mask = game.cut[self._seat] if cut else game.view()
        return self._observation, reward, False, cut, {"action_mask": mask if mask.any() else None}

    def _reply(self) -> None:
        start = self._game.moves
        while self._game.seat not in (None, self._seat):
            if self._game.moves - start > self._game.longest:
                raise UsageError(f"One player has had {self._game.longest:,} moves in a row.")
            logged = self._recorded[len(self.replies) : len(self.replies) + 1]
            if logged and not self._cannot_replay(logged[0]):
                action = logged[0]
            else:
                self._recorded = []
                if self._season is not self._league.season:
                    self._season = self._league.season
                    self._rng = np.random.default_rng([self._seed, *self._season])
                    self._opponent = self._league.sparring_partner(self._rng)
                action = self._game.choice(self._opponent, self._rng)
            self.replies.append(action)
            self._game.move(action)

    def _cannot_replay(self, action: Any) -> bool:
        """In a game that does not repeat itself from its seed, an old move may be illegal now."""
        return self._league.resuming and not self._game.allows(action, self._game.view()[1])

    @property
    def unwrapped(self) -> Any:
        """By this, the core tells whether a task makes a new environment each time."""
        return self._game.env.unwrapped

    def close(self) -> None:
        self._game.env.close()
