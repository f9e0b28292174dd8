"""A single-agent population that trains against a league, and whose fitness is an Elo rating."""

import contextlib
import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
from gymnasium import spaces

from agilerl.plugin_api import Array, Lineup, RLAlgorithm, UsageError, integer
from agilerl.protocols import Capabilities, Divisible, Purpose, Score, Setup, State
from agilerl_marl.self_play.game import Game, SelfPlay
from agilerl_marl.self_play.league import Competitor, League, SelfPlayEnv

_log = logging.getLogger("agilerl")
_NEIGHBOURS = 2
"""In a ranking, each member meets this many of those after it, and as many before."""
_CHAMPION_ROUNDS, _STAGE_ROUNDS = 4, 20
_BOARD_SIZE = 2048
"""The largest observation that is read as a board rather than as an image."""
_BOARD_NETWORK = {
    "latent_dim": 128,
    "min_latent_dim": 97,
    "max_latent_dim": 128,
    "encoder_config": {"hidden_size": []},
    "head_config": {
        "hidden_size": [128],
        "layer_norm": True,
        "min_mlp_nodes": 97,
        "max_mlp_nodes": 128,
        "max_hidden_layers": 1,
    },
}
_ELO_SCALE = 400 / math.log(10)
"""Rating points for each unit of log-odds."""
_Value = TypeVar("_Value")


class _Forwarded(Generic[_Value]):
    """An attribute that is the inner population's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, population: "SelfPlayPopulation", owner: type) -> _Value:
        return getattr(population._inner, self._name)

    def __set__(self, population: "SelfPlayPopulation", value: _Value) -> None:
        setattr(population._inner, self._name, value)


class SelfPlayPopulation:
    """The algorithm's usual population does the training. A step is one of a member's own moves.

    An episode of evaluation is a round: two games against each opponent, one from each seat.
    """

    drifting_scores = True
    members = _Forwarded[list[RLAlgorithm]]()
    steps, updates = _Forwarded[int](), _Forwarded[int]()
    engine = _Forwarded[object]()

    def __init__(self, setup: Setup, game: Game) -> None:
        self._task: SelfPlay = setup.task
        self._game, self._seed = game, setup.seed
        self._league, self._envs = League(setup.task), list[SelfPlayEnv]()
        self._strict = setup.manifest["format"] > 1
        self._limit = setup.manifest["training"].get("eval_steps")
        self.evaluation_steps = 0
        """Both players' moves."""
        self._league.check_players(game)
        self._contested = self._decided = self._ranked = False
        configured = setup.agent_options.keys() & {"net_config", "actor_network"}
        is_board = spaces.flatdim(game.observation_space) <= _BOARD_SIZE
        self._network = _BOARD_NETWORK if is_board and not configured else {}
        environment = {**setup.manifest["environment"], "vectorization": "sync"}
        environment["max_fault_rate"] = 0  # a game that raises has a fault in its rules
        self._inner = setup.usual_population.create(
            dataclasses.replace(
                setup,
                task=self._make_env,
                agent_options={"net_config": self._network or None, **setup.agent_options},
                manifest={**setup.manifest, "environment": environment},
            )
        )
        self._league.lineup = Lineup(self._inner.resolved()["training"]["engine"])

    @classmethod
    def create(cls, setup: Setup) -> Self:
        if setup.dataset is not None:
            raise UsageError("Self-play gathers its own games, so it takes no dataset.")
        if setup.manifest["environment"]["vectorization"] not in ("auto", "sync"):
            raise UsageError("Self-play's opponents live in this process. Leave vectorization out.")
        with contextlib.ExitStack() as undo:
            env = undo.enter_context(contextlib.closing(setup.task.make_game()))
            population = cls(setup, Game(env))
            undo.pop_all()
        return population

    @staticmethod
    def assess(
        agent: RLAlgorithm, task: SelfPlay, episodes: int, seed: int, limit: int | None
    ) -> list[float]:
        """The returns of games against the task's opponent, from each seat in turn."""
        with contextlib.closing(task.make_game()) as env:
            game, league, rng = Game(env), League(task), np.random.default_rng([seed, *b"assess"])
            game.check_fits(agent, "agent")
            league.check_players(game)
            limit = None if limit is None else integer("max_steps", limit)
            opening = 0 if callable(task.opponent) else task.opening
            seeds = rng.integers(2**31, size=episodes).repeat(2).tolist()  # one for both seats
            pair, scores = [Competitor(agent=agent), league.baseline], list[float]()
            league.prepare(pair)
            for seat, game_seed in zip([0, 1] * episodes, seeds[:episodes], strict=False):
                players = [
                    league.player(competitor, rng) for competitor in (pair[seat], pair[1 - seat])
                ]
                totals = game.play(players, game_seed, opening, limit)
                margin = totals[seat] - totals[1 - seat]
                parts = {"wins": margin > 0, "draws": margin == 0, "losses": margin < 0}
                scores.append(Score(totals[seat], {k: float(v) for k, v in parts.items()}))
        return scores

    def _make_env(self) -> SelfPlayEnv:
        self._envs.append(SelfPlayEnv(Game(self._task.make_game(), self._strict), self._league))
        return self._envs[-1]

    @property
    def pools_experience(self) -> bool:
        return Capabilities.of(self._inner).pools_experience

    def resolved(self) -> dict[str, dict[str, object]]:
        return self._inner.resolved() | {"network": self._network}

    def train(self, steps: int) -> list[dict[str, object]]:
        self._league.begin_generation(self.members, self.steps)
        progress = {"lessons_passed": self._league.passed} if self._task.curriculum else {}
        return [metrics | progress for metrics in self._inner.train(steps)]

    def evaluate(
        self, agents: Sequence[RLAlgorithm], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        """After a ranking, its winner joins the past champions, and may advance the curriculum."""
        league, rng = self._league, np.random.default_rng([self._seed, *purpose.encode(), *key])
        if purpose == "select" and league.rated == league.passed and league.stage:
            if league.stage.script is not league.baseline.script:
                league.stage.rating = self._rating(league.stage, _STAGE_ROUNDS, rng)
            league.rated += 1
        scores = self._play_rounds(
            [Competitor(agent=agent) for agent in agents], league.references(), episodes, rng
        )
        if purpose == "select":
            winner = agents[int(np.argmax(list(map(sum, scores))))]
            # It is rated on fresh games, since those with which it won the ranking flatter it.
            best = Competitor(agent=winner)
            league.add_champion(winner, self._rating(best, _CHAMPION_ROUNDS, rng), key[0])
            if league.stage:
                (games,) = self._play_rounds([best], [league.stage], _STAGE_ROUNDS, rng)
                wins = np.mean([list(g.parts.values()) for g in games if isinstance(g, Score)])
                league.passed += bool(wins >= self._task.wins_to_pass(league.passed))
            self._warn_if_meaningless()
            self._ranked = True
        return scores

    def _warn_if_meaningless(self) -> None:
        if not self._contested:
            _log.warning("No rated game has outlasted its random opening. Give SelfPlay opening=0.")
        elif not self._decided:
            _log.warning(
                "Both players have had equal returns in every rated game, so ratings mean nothing "
                "yet. If they cooperate, use IPPO, MAPPO, MADDPG or MATD3."
            )

    def _rating(self, competitor: Competitor, rounds: int, rng: np.random.Generator) -> float:
        return float(
            np.mean(self._play_rounds([competitor], self._league.references(), rounds, rng))
        )

    def _play_rounds(
        self,
        entrants: Sequence[Competitor],
        references: Sequence[Competitor],
        rounds: int,
        rng: np.random.Generator,
    ) -> list[list[float]]:
        """Each entrant's rating by round, with its share of wins against each kind of opponent."""
        competitors, count = [*entrants, *references], len(entrants)
        ring = itertools.product(range(count), range(1, min(_NEIGHBOURS + 1, count)))
        pairs = sorted({tuple(sorted((i, (i + gap) % count))) for i, gap in ring})
        pairs += itertools.product(range(count), range(count, len(competitors)))
        self._league.prepare(competitors)
        results, wins = [], [[dict[str, list[bool]]() for _ in range(rounds)] for _ in entrants]
        for number in range(rounds):
            # By opponent, so that all entrants play the same games against it.
            seeds = rng.integers(2**31, size=len(competitors)).tolist()
            for one, other in pairs:
                for seats in ((one, other), (other, one)):
                    margin = self._margin([competitors[i] for i in seats], seeds[other])
                    margin *= 1 if seats[0] == one else -1
                    results.append(Result(number, one, other, (1 + np.sign(margin)) / 2))
                    if other >= count:
                        name = f"wins against {competitors[other].name}"
                        wins[one][number].setdefault(name, []).append(margin > 0)
        ratings = rate(results, count, [reference.rating for reference in references]).tolist()
        return [
            [
                Score(rating, {k: sum(v) / len(v) for k, v in won.items()})
                for rating, won in zip(*by_round, strict=True)
            ]
            for by_round in zip(ratings, wins, strict=True)
        ]

    def _margin(self, seated: Sequence[Competitor], seed: int) -> float:
        rng = np.random.default_rng([seed, 1])
        players = [self._league.player(competitor, rng) for competitor in seated]
        first, second = self._game.play(players, seed, self._task.opening, self._limit)
        self.evaluation_steps += self._game.moves
        self._contested |= self._game.moves > self._task.opening
        self._decided |= first != second
        if not np.isfinite(first - second):
            raise UsageError(f"The game gave the returns {first} and {second}.")
        return first - second

    @property
    def shared(self) -> Sequence[str]:
        inner = self._inner.shared if isinstance(self._inner, Divisible) else ()
        return ["league", *(f"inner.{path}" for path in inner)]

    def branch(self, key: Sequence[int]) -> None:
        if isinstance(self._inner, Divisible):
            self._inner.branch(key)

    def news(self) -> State:
        """The league changes only where the members are ranked."""
        delta = {"league": self._league.state_dict()} if self._ranked else {}
        return delta | {"inner": self._inner.news() if isinstance(self._inner, Divisible) else {}}

    def merge(self, deltas: Sequence[State]) -> None:
        if isinstance(self._inner, Divisible):
            self._inner.merge([delta["inner"] for delta in deltas])
        for delta in () if self._ranked else deltas:
            if "league" in delta:
                self._league.load_state_dict(delta["league"], self.members[0])
        self._ranked = False

    def state_dict(self) -> State:
        started = (env for env in self._envs if env.episode_seed >= 0)
        open_games = [[env.episode_seed, list(env.opponent_moves)] for env in started]
        return {
            "inner": self._inner.state_dict(),
            "league": self._league.state_dict(),
            "moves": self.evaluation_steps,
            "open": open_games,
        }

    def load_state_dict(self, state: State) -> None:
        league = self._league
        if len(state["league"]["lessons"]) > len(league.curriculum):
            raise UsageError("This run had a longer curriculum. Pass the same task again.")
        league.load_state_dict(state["league"], self.members[0])
        league.recorded, self.evaluation_steps = dict(state["open"]), state["moves"]
        league.begin_generation(self.members, 0)  # for games that do not replay, and so start again
        league.resuming = True
        self._inner.load_state_dict(state["inner"])
        league.recorded, league.resuming = {}, False

    def close(self) -> None:
        with contextlib.closing(self._game.env):
            self._inner.close()


class Result(NamedTuple):
    round: int
    first: int
    second: int
    points: float
    """The first's: 1 for a win, a half for a draw."""


def rate(results: Sequence[Result], unknown: int, known: Sequence[float]) -> Array:
    """Elo ratings by maximum likelihood (Bradley and Terry, 1952), as [unknown, rounds].

    Players are numbered from the unknown on to the known.
    A row's mean is the rating, and its spread gives the rating's standard error. Each player also
    counts one draw against the best known one, so that winning every game has a finite rating.
    """
    rounds, first, second, points = map(np.array, zip(*results, strict=True))
    design = np.eye(unknown + len(known))[first] - np.eye(unknown + len(known))[second]
    head_start, design = design[:, unknown:] @ known / _ELO_SCALE, design[:, :unknown]
    best = max(known) / _ELO_SCALE
    ratings = np.full(unknown, best)
    for _ in range(200):
        chance, drawn = _logistic(design @ ratings + head_start), _logistic(ratings - best)
        curvature = (design.T * chance * (1 - chance)) @ design + np.diag(drawn * (1 - drawn))
        step = np.linalg.solve(curvature, design.T @ (points - chance) + 0.5 - drawn)
        ratings += step / max(1, np.abs(step).max())
        if np.abs(step).max() < 1e-9:
            break
    surprise = (design.T * (points - chance)) @ np.eye(rounds.max() + 1)[rounds]
    surprise -= surprise.mean(1, keepdims=True)
    return _ELO_SCALE * (
        ratings[:, None] + surprise.shape[1] * surprise / np.diag(curvature)[:, None]
    )


def _logistic(x: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(x / 2)
