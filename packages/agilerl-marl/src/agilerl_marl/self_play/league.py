"""Whom the members train against, and the environment in which they meet those opponents.

The league holds the other members, past champions, and a curriculum of scripted players.
"""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import gymnasium
import numpy as np
from pettingzoo import AECEnv

from agilerl.plugin_api import Array, Lineup, RLAlgorithm, UsageError
from agilerl.protocols import State
from agilerl_marl.self_play.game import Game, Player, Script, SelfPlay

_MAX_CHAMPIONS, _REFERENCE_CHAMPIONS = 12, 4
"""Past champions that are kept, and that a rating is measured against."""
_CURRENT_STAGE, _EARLIER_STAGES = 2 / 3, 0.7
"""Shares of training games: against the curriculum's current player, and of the rest against those
already beaten.
"""
_OPPONENT_EPSILON = 0.05
"""The chance that an agent opponent moves at random in training, which varies the games."""
_RESET_ATTEMPTS = 1000


@dataclass(eq=False)
class Competitor:
    """Once it has a rating, that is fixed."""

    rating: float = 0.0
    name: str = "past champions"
    generation: int = 0
    agent: RLAlgorithm | None = None
    script: Script | None = None
    """In place of an agent."""

    @classmethod
    def named(cls, player: Script | RLAlgorithm) -> Self:
        name = getattr(player, "__name__", type(player).__name__)
        return cls(name=name, script=player) if callable(player) else cls(name=name, agent=player)


class League:
    def __init__(self, task: SelfPlay) -> None:
        self.baseline = Competitor.named(task.opponent)
        """Its rating is 0."""
        self.curriculum = list(map(Competitor.named, task.curriculum))
        self.passed = self.rated = 0
        """How many of the curriculum's players have been beaten, and how many have a rating."""
        self.champions: list[Competitor] = []
        self._peers: list[Competitor] = []
        self.lineup = Lineup()
        self.generation_key: list[int] = []
        """Seeds the choice of opponents. Each generation has a new list."""
        self.resuming = False
        self.recorded: dict[int, list[object]] = {}
        """While a run resumes: the opponent's moves in each open game, by its seed."""

    @property
    def stage(self) -> Competitor | None:
        """The curriculum's player that is to be beaten next."""
        return self.curriculum[self.passed] if self.passed < len(self.curriculum) else None

    def references(self) -> list[Competitor]:
        """Those against whom ratings are measured."""
        stages = (c for c in self.curriculum[: self.rated] if c.script is not self.baseline.script)
        picks = np.linspace(len(self.champions) - 1, 0, _REFERENCE_CHAMPIONS, endpoint=False)
        past = sorted({int(pick) for pick in picks.round()}) if self.champions else []
        return [self.baseline, *stages, *(self.champions[i] for i in past)]

    def add_champion(self, agent: RLAlgorithm, rating: float, generation: int) -> None:
        """When there are too many, one is dropped from where they lie closest in time."""
        self.champions.append(Competitor(rating, generation=generation, agent=agent.clone()))
        if len(self.champions) > _MAX_CHAMPIONS:
            times = np.array([champion.generation for champion in self.champions])
            del self.champions[1 + int((times[2:] - times[:-2]).argmin())]

    def prepare(self, competitors: Sequence[Competitor]) -> None:
        """Get these ready to play. Agents among them must not learn meanwhile."""
        agents = [c for c in competitors if c.agent is not None and c is not self.baseline]
        self._indices = {competitor: index for index, competitor in enumerate(agents)}
        # With the peers always included, the lineup keeps one shape and is compiled once.
        self.lineup.use([c.agent for c in (*agents, *self._peers) if c.agent is not None])

    def player(self, competitor: Competitor, rng: np.random.Generator) -> Player:
        if competitor in self._indices:
            return self.lineup.player(self._indices[competitor])
        if (script := competitor.script) is not None:
            return lambda observation, mask: script(observation, mask, rng)
        # The baseline may be any object with `act`, so it cannot join the lineup.
        agent = competitor.agent
        assert agent is not None
        getattr(agent, "reset_memory", lambda: None)()
        return lambda observation, mask: agent.act(observation, mask if mask.size else None)

    def check_players(self, game: Game) -> None:
        """So that a player who does not fit the game is found before any training."""
        rng = np.random.default_rng(0)
        game.start(0)
        for competitor in (self.baseline, *self.curriculum):
            if competitor.agent is not None:
                game.check_fits(competitor.agent, "opponent")
            if competitor.script is None:
                continue
            try:
                inspect.signature(competitor.script).bind(*game.view(), rng)
            except TypeError:
                raise UsageError(f"{competitor.name} must take (observation, mask, rng).") from None

    def begin_generation(self, members: Sequence[RLAlgorithm], key: int) -> None:
        """Until the next call, members meet each other as they are now."""
        self._peers = [Competitor(agent=member.clone()) for member in members]
        self.generation_key = [key]
        self.prepare([*self._peers, *self.champions])

    def sample_opponent(self, rng: np.random.Generator) -> Player:
        if self.stage and rng.random() < _CURRENT_STAGE:
            return self.player(self.stage, rng)
        if self.passed and rng.random() < _EARLIER_STAGES:
            return self.player(self.curriculum[rng.integers(self.passed)], rng)
        pool = self.champions if self.champions and rng.random() < 0.5 else self._peers
        greedy = self.player(pool[rng.integers(len(pool))], rng)

        def epsilon_greedy(observation: object, mask: Array) -> object:
            action = greedy(observation, mask)  # a recurrent agent must see every position
            return None if rng.random() < _OPPONENT_EPSILON else action

        return epsilon_greedy

    def state_dict(self) -> State:
        champions = [
            [c.agent.state_dict(), c.rating, c.generation] for c in self.champions if c.agent
        ]
        ratings = [stage.rating for stage in self.curriculum[: self.rated]]
        return {"passed": self.passed, "lessons": ratings, "champions": champions}

    def load_state_dict(self, state: State, template: RLAlgorithm) -> None:
        self.passed, self.rated, self.champions = state["passed"], len(state["lessons"]), []
        for stage, rating in zip(self.curriculum, state["lessons"], strict=False):
            stage.rating = rating
        for saved, rating, generation in state["champions"]:
            agent = template.clone()
            agent.load_state_dict(saved)
            self.champions.append(Competitor(rating, generation=generation, agent=agent))


class SelfPlayEnv(gymnasium.Env[object, object]):
    """A game as one player's environment. Its seat and its opponent are drawn for each game.

    The league changes between generations, and so may the opponent of a game that is open then.
    The opponent's moves are kept, since a resumed run has to replay them.
    """

    def __init__(self, game: Game, league: League) -> None:
        self._game, self._league = game, league
        self.observation_space, self.action_space = game.observation_space, game.action_space
        self.episode_seed, self.opponent_moves = -1, list[object]()

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[object, dict[str, object]]:
        super().reset(seed=seed)
        self.episode_seed, self.opponent_moves = -1 if seed is None else seed, []
        self._recorded = self._league.recorded.pop(self.episode_seed, [])
        self._generation_key: list[int] = []
        self._seed, self._seat = self.np_random.integers([2**31, 2]).tolist()
        for attempt in range(_RESET_ATTEMPTS):  # the opponent's first move may end the game
            self._game.start(self._seed + attempt)
            self._play_opponent()
            if self._game.seat is not None:
                self._paid, (self._observation, mask) = 0.0, self._game.view()
                return self._observation, {"action_mask": mask}
        raise UsageError(f"In {_RESET_ATTEMPTS:,} games, one of the players never had a move.")

    def step(self, action: object) -> tuple[object, float, bool, bool, dict[str, object]]:
        game = self._game
        if self._cannot_replay(action):
            return self._observation, 0.0, True, False, {}
        game.move(action)
        self._play_opponent()
        reward, self._paid = game.totals[self._seat] - self._paid, game.totals[self._seat]
        truncated = self._seat in game.truncated
        if game.seat is None and not truncated:  # nothing reads what follows a termination
            return self._observation, reward, True, False, {}
        self._observation, mask = game.truncated[self._seat] if truncated else game.view()
        info: dict[str, object] = {"action_mask": mask if mask.any() else None}
        return self._observation, reward, False, truncated, info

    def _play_opponent(self) -> None:
        game, start = self._game, self._game.moves
        while game.seat not in (None, self._seat):
            if game.moves - start > game.max_moves:
                raise UsageError(f"One player has had {game.max_moves:,} moves in a row.")
            action = self._opponent_move()
            self.opponent_moves.append(action)
            game.move(action)

    def _opponent_move(self) -> object:
        count = len(self.opponent_moves)
        if count < len(self._recorded) and not self._cannot_replay(self._recorded[count]):
            return self._recorded[count]
        self._recorded = []
        if self._generation_key is not self._league.generation_key:
            self._generation_key = self._league.generation_key
            self._rng = np.random.default_rng([self._seed, *self._generation_key])
            self._opponent = self._league.sample_opponent(self._rng)
        return self._game.choose(self._opponent, self._rng)

    def _cannot_replay(self, action: object) -> bool:
        """In a game that does not repeat itself from its seed, an old move may be illegal now."""
        return self._league.resuming and not self._game.allows(action, self._game.view()[1])

    @property
    def unwrapped(self) -> AECEnv:
        """The core compares these, to check that a task makes a new environment each time."""
        return self._game.env.unwrapped

    def close(self) -> None:
        self._game.env.close()
