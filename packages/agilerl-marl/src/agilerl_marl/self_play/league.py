"""Whom the members train against: each other, past champions, and a curriculum."""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np

from agilerl.plugin_api import Opponents, UsageError
from agilerl.protocols import State
from agilerl_marl.self_play.game import Game, Player
from agilerl_marl.self_play.task import SelfPlay

_KEPT, _ON_PANEL = 12, 4
"""Past champions, in all and in a rating."""
_LESSON, _REVISION = 2 / 3, 0.7
"""Shares of training games: against the current lesson, and of the rest against those passed."""
_SLIP = 0.05
"""The chance of a random move by an agent that spars, which varies the games."""


@dataclasses.dataclass(eq=False)
class Rival:
    """An agent or a scripted player. Once it has a rating, that is fixed."""

    who: Any
    rating: float = 0.0
    generation: int = 0
    name: str = "past champions"


class League:
    def __init__(self, task: SelfPlay) -> None:
        self.yardstick = Rival(task.opponent, name=_name(task.opponent))
        self.curriculum = [Rival(script, name=_name(script)) for script in task.curriculum]
        self.passed = self.rated = 0
        """How many of the curriculum's players have been beaten, and how many have a rating."""
        self.champions: list[Rival] = []
        self._peers: list[Rival] = []
        self.lineup = Opponents()
        self.season: list[int] = []
        """A new list for each generation, of what seeds its draws."""
        self.resuming = False
        self.recorded: dict[int, list[Any]] = {}
        """While a run resumes: the opponent's moves in each open game, by its seed."""

    @property
    def lesson(self) -> Rival | None:
        return self.curriculum[self.passed] if self.passed < len(self.curriculum) else None

    def panel(self) -> list[Rival]:
        """Those against whom ratings are measured."""
        lessons = (r for r in self.curriculum[: self.rated] if r.who is not self.yardstick.who)
        picks = np.linspace(len(self.champions) - 1, 0, _ON_PANEL, endpoint=False).round()
        past = sorted({int(pick) for pick in picks}) if self.champions else []
        return [self.yardstick, *lessons, *(self.champions[i] for i in past)]

    def crown(self, agent: Any, rating: float, generation: int) -> None:
        """When there are too many, one goes from where they lie closest in time."""
        self.champions.append(Rival(agent.clone(), rating, generation))
        if len(self.champions) > _KEPT:
            times = np.array([rival.generation for rival in self.champions])
            del self.champions[1 + int((times[2:] - times[:-2]).argmin())]

    def field(self, rivals: Sequence[Rival]) -> None:
        """Get these ready to play. Agents among them must not learn meanwhile."""
        agents = [r for r in rivals if not callable(r.who) and r is not self.yardstick]
        self._places = {rival: place for place, rival in enumerate(agents)}
        # With the same company each time, the lineup keeps one shape and is compiled once.
        self.lineup.use([rival.who for rival in (*agents, *self._peers)])

    def player(self, rival: Rival, rng: np.random.Generator) -> Player:
        who = rival.who
        if rival in self._places:
            return self.lineup.player(self._places[rival])
        if callable(who):
            return lambda observation, mask: who(observation, mask, rng)
        getattr(who, "reset_memory", lambda: None)()  # it may be of another kind than the lineup
        return lambda observation, mask: who.act(observation, mask if mask.size else None)

    def try_out(self, game: Game) -> None:
        """So that a player who does not fit the game is found before any training."""
        rng = np.random.default_rng(0)
        game.start(0)
        for rival in (self.yardstick, *self.curriculum):
            if not callable(rival.who):
                game.check_fits(rival.who, "opponent")
                continue
            try:
                inspect.signature(rival.who).bind(*game.view(), rng)
            except TypeError:
                raise UsageError(f"{rival.name} must take (observation, mask, rng).") from None

    def begin(self, members: Sequence[Any], key: int) -> None:
        """For a generation, members meet each other as they were at its start."""
        self._peers, self.season = [Rival(member.clone()) for member in members], [key]
        self.field([*self._peers, *self.champions])

    def sparring_partner(self, rng: np.random.Generator) -> Player:
        if self.lesson and rng.random() < _LESSON:
            return self.player(self.lesson, rng)
        if self.passed and rng.random() < _REVISION:
            return self.player(self.curriculum[rng.integers(self.passed)], rng)
        rivals = self.champions if self.champions and rng.random() < 0.5 else self._peers
        play = self.player(rivals[rng.integers(len(rivals))], rng)

        def slipping(observation: Any, mask: Any) -> Any:
            action = play(observation, mask)  # a memory must see every position
            return None if rng.random() < _SLIP else action

        return slipping

    def state_dict(self) -> State:
        return {
            "passed": self.passed,
            "lessons": [rival.rating for rival in self.curriculum[: self.rated]],
            "champions": [[r.who.state_dict(), r.rating, r.generation] for r in self.champions],
        }

    def load_state_dict(self, state: State, like: Any) -> None:
        self.passed, self.rated, self.champions = state["passed"], len(state["lessons"]), []
        for rival, rating in zip(self.curriculum, state["lessons"], strict=False):
            rival.rating = rating
        for saved, rating, generation in state["champions"]:
            self.champions.append(Rival(like.clone(), rating, generation))
            self.champions[-1].who.load_state_dict(saved)


def _name(who: Any) -> str:
    return getattr(who, "__name__", type(who).__name__)
