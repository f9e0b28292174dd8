"""A single-agent population whose world is a league, and whose fitness is a rating."""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from agilerl.plugin_api import Opponents, UsageError, integer
from agilerl.protocols import Divisible, Purpose, Score, Setup, State
from agilerl_marl.self_play.game import Game
from agilerl_marl.self_play.league import League, Rival
from agilerl_marl.self_play.ratings import Result, rate
from agilerl_marl.self_play.task import SelfPlay
from agilerl_marl.self_play.versus import Versus

_log = logging.getLogger("agilerl")
_NEIGHBOURS = 2
"""In a ranking, each member meets this many of those after it, and as many before."""
_CROWNING_ROUNDS, _LESSON_ROUNDS = 4, 20
_BOARD = 2048
"""Numbers in an observation, up to which it is read as a board rather than as a picture."""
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


def _of_the_inner(name: str) -> Any:
    return property(
        lambda self: getattr(self._inner, name),
        lambda self, value: setattr(self._inner, name, value),
    )


class SelfPlayPopulation:
    """The algorithm's usual population does the training. A step is one of a member's own moves.

    An episode of evaluation is a round: two games against each rival, one from each seat.
    """

    drifting_scores = True
    members, steps, updates = map(_of_the_inner, ("members", "steps", "updates"))

    def __init__(self, setup: Setup, game: Game) -> None:
        self._task, self._game, self._seed = setup.task, game, setup.seed
        self._league, self._tables = League(setup.task), list[Versus]()
        self._strict = setup.manifest["format"] > 1
        self._limit = setup.manifest["training"].get("eval_steps")
        self.evaluation_steps = 0
        """Both players' moves."""
        self._league.try_out(game)
        self._contested = self._decided = self._ranked = False
        own = setup.agent_options.keys() & {"net_config", "actor_network"}
        is_board = spaces.flatdim(game.observation_space) <= _BOARD
        self._network = _BOARD_NETWORK if is_board and not own else {}
        environment = {**setup.manifest["environment"], "vectorization": "sync"}
        self._inner = setup.usual_population.create(
            dataclasses.replace(
                setup,
                task=self._table,
                agent_options={"net_config": self._network or None, **setup.agent_options},
                manifest={**setup.manifest, "environment": environment},
            )
        )
        self._league.lineup = Opponents(self._inner.resolved()["training"]["engine"])

    @classmethod
    def create(cls, setup: Setup) -> Self:
        if setup.dataset is not None:
            raise UsageError("Self-play gathers its own games, so it takes no dataset.")
        if setup.manifest["environment"]["vectorization"] not in ("auto", "sync"):
            raise UsageError("Self-play's opponents live in this process. Leave vectorization out.")
        with contextlib.ExitStack() as undo:
            env = undo.enter_context(contextlib.closing(setup.task.game()))
            population = cls(setup, Game(env))
            undo.pop_all()
        return population

    @staticmethod
    def assess(
        agent: Any, task: SelfPlay, episodes: int, seed: int, limit: int | None
    ) -> list[float]:
        """The returns of games against the task's opponent, from each seat in turn."""
        with contextlib.closing(task.game()) as env:
            game, league, rng = Game(env), League(task), np.random.default_rng([seed, *b"assess"])
            game.check_fits(agent, "agent")
            league.try_out(game)
            limit = None if limit is None else integer("max_steps", limit)
            opening = 0 if callable(task.opponent) else task.opening
            seeds = rng.integers(2**31, size=episodes).repeat(2).tolist()  # one for both seats
            pair, scores = [Rival(agent), league.yardstick], list[float]()
            league.field(pair)
            for seat, own_seed in zip([0, 1] * episodes, seeds[:episodes], strict=False):
                players = [league.player(rival, rng) for rival in (pair[seat], pair[1 - seat])]
                totals = game.play(players, own_seed, opening, limit)
                lead = totals[seat] - totals[1 - seat]
                parts = {"wins": lead > 0, "draws": lead == 0, "losses": lead < 0}
                scores.append(Score(totals[seat], {k: float(v) for k, v in parts.items()}))
        return scores

    def _table(self) -> Versus:
        self._tables.append(Versus(Game(self._task.game(), self._strict), self._league))
        return self._tables[-1]

    def resolved(self) -> dict[str, dict[str, Any]]:
        return self._inner.resolved() | {"network": self._network}

    def train(self, steps: int) -> list[dict[str, Any]]:
        self._league.begin(self.members, self.steps)
        progress = {"lessons_passed": self._league.passed} if self._task.curriculum else {}
        return [metrics | progress for metrics in self._inner.train(steps)]

    def evaluate(
        self, agents: Sequence[Any], episodes: int, purpose: Purpose, key: Sequence[int]
    ) -> list[list[float]]:
        """After a ranking, its winner joins the past champions, and may pass a lesson."""
        league, rng = self._league, np.random.default_rng([self._seed, *purpose.encode(), *key])
        if purpose == "select" and league.rated == league.passed and league.lesson:
            if league.lesson.who is not league.yardstick.who:
                league.lesson.rating = self._rating(league.lesson, _LESSON_ROUNDS, rng)
            league.rated += 1
        scores = self._rounds(list(map(Rival, agents)), league.panel(), episodes, rng)
        if purpose == "select":
            # On fresh games, since those that it won the ranking with flatter it.
            best = Rival(agents[int(np.argmax(list(map(sum, scores))))])
            league.crown(best.who, self._rating(best, _CROWNING_ROUNDS, rng), key[0])
            if league.lesson:
                (games,) = self._rounds([best], [league.lesson], _LESSON_ROUNDS, rng)
                wins = np.mean([list(game.parts.values()) for game in games])
                league.passed += bool(wins >= self._task.promote_at[league.passed])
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

    def _rating(self, rival: Rival, rounds: int, rng: np.random.Generator) -> float:
        return float(np.mean(self._rounds([rival], self._league.panel(), rounds, rng)))

    def _rounds(
        self,
        entrants: Sequence[Rival],
        panel: Sequence[Rival],
        rounds: int,
        rng: np.random.Generator,
    ) -> list[list[Any]]:
        """Each entrant's rating by round, with its share of wins against each kind of rival."""
        rivals, count = [*entrants, *panel], len(entrants)
        ring = itertools.product(range(count), range(1, min(_NEIGHBOURS + 1, count)))
        pairs = sorted({tuple(sorted((i, (i + gap) % count))) for i, gap in ring})
        pairs += itertools.product(range(count), range(count, len(rivals)))
        self._league.field(rivals)
        results, wins = [], [[dict[str, list[bool]]() for _ in range(rounds)] for _ in entrants]
        for number in range(rounds):
            seeds = rng.integers(2**31, size=len(rivals)).tolist()  # all meet a rival's same games
            for one, other in pairs:
                for seats in ((one, other), (other, one)):
                    lead = self._lead([rivals[i] for i in seats], seeds[other])
                    lead *= 1 if seats[0] == one else -1
                    results.append(Result(number, one, other, (1 + np.sign(lead)) / 2))
                    if other >= count:
                        name = f"wins against {rivals[other].name}"
                        wins[one][number].setdefault(name, []).append(lead > 0)
        ratings = rate(results, count, [rival.rating for rival in panel]).tolist()
        return [
            [
                Score(rating, {k: sum(v) / len(v) for k, v in won.items()})
                for rating, won in zip(*own, strict=True)
            ]
            for own in zip(ratings, wins, strict=True)
        ]

    def _lead(self, seated: Sequence[Rival], seed: int) -> float:
        rng = np.random.default_rng([seed, 1])
        players = [self._league.player(rival, rng) for rival in seated]
        first, second = self._game.play(players, seed, self._task.opening, self._limit)
        self.evaluation_steps += self._game.moves
        self._contested |= self._game.moves > self._task.opening
        self._decided |= first != second
        if not np.isfinite(first - second):
            raise UsageError(f"The game gave the returns {first} and {second}.")
        return first - second

    @property
    def shared(self) -> Sequence[str]:
        return ["league", *(f"inner.{path}" for path in getattr(self._inner, "shared", ()))]

    def branch(self, key: Sequence[int]) -> None:
        if isinstance(self._inner, Divisible):
            self._inner.branch(key)

    def news(self) -> State:
        """The league changes only where the members are ranked."""
        news = {"league": self._league.state_dict()} if self._ranked else {}
        return news | {"inner": self._inner.news() if isinstance(self._inner, Divisible) else {}}

    def merge(self, news: Sequence[State]) -> None:
        if isinstance(self._inner, Divisible):
            self._inner.merge([own["inner"] for own in news])
        for own in () if self._ranked else news:
            if "league" in own:
                self._league.load_state_dict(own["league"], self.members[0])
        self._ranked = False

    def state_dict(self) -> State:
        return {
            "inner": self._inner.state_dict(),
            "league": self._league.state_dict(),
            "moves": self.evaluation_steps,
            "open": [[table.key, list(table.replies)] for table in self._tables if table.key >= 0],
        }

    def load_state_dict(self, state: State) -> None:
        league = self._league
        if len(state["league"]["lessons"]) > len(league.curriculum):
            raise UsageError("This run had a longer curriculum. Pass the same task again.")
        league.load_state_dict(state["league"], self.members[0])
        league.recorded, self.evaluation_steps = dict(state["open"]), state["moves"]
        league.begin(self.members, 0)  # for games that do not replay, and so start again
        league.resuming = True
        self._inner.load_state_dict(state["inner"])
        league.recorded, league.resuming = {}, False

    def close(self) -> None:
        with contextlib.closing(self._game.env):
            self._inner.close()
