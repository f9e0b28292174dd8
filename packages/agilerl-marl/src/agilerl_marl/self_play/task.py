"""What a user says about self-play."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from agilerl.plugin_api import UsageError, integer, number, resolve
from agilerl_marl.envs.tasks import Maker
from agilerl_marl.envs.trees import Array

Script = Callable[[Any, Array, np.random.Generator], Any]
_PREFIX = "selfplay:"


def random_player(observation: Any, mask: Array, rng: np.random.Generator) -> Any:
    """Any legal move, each as likely as the next. It returns None, which asks for just that."""
    return None


@dataclasses.dataclass(frozen=True)
class SelfPlay:
    """A task for `agilerl.train` and `agilerl.evaluate`.

    A scripted player is a function of `(observation, mask, rng)`. It returns its move, or None for
    a random legal one.
    """

    game: Any
    """The name of an AEC environment with two players, or a function that makes one."""
    _: dataclasses.KW_ONLY
    opponent: Any = random_player
    """The yardstick, scripted or an agent. Its rating is 0, and `evaluate` plays against it."""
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
        marks = self.promote_at
        if not isinstance(marks, list | tuple):
            marks = [number("promote_at", marks, 0, 1)] * len(self.curriculum)
        if len(marks) != len(self.curriculum):
            raise UsageError(
                f"promote_at has {len(marks)} shares for {len(self.curriculum)} lessons."
            )
        vars(self)["promote_at"] = [number("promote_at", mark, 0, 1) for mark in marks]
        vars(self)["opening"] = integer("opening", self.opening, low=0)


def load_task(task: Any, environment: Mapping[str, Any]) -> SelfPlay:
    """`selfplay:module:name` names a `SelfPlay`, or a function that makes the game."""
    if isinstance(task, str) and task.startswith(_PREFIX):
        name = task.removeprefix(_PREFIX)
        found = resolve(name) if ":" in name else name
        task = found if isinstance(found, SelfPlay) else name
    task = task if isinstance(task, SelfPlay) else SelfPlay(task)
    return dataclasses.replace(task, game=Maker.of(task.game, environment, in_turns=True))
