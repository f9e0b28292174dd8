"""Text environments as a gym. A row is the seed of an episode."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from agilerl.plugin_api import UsageError, integer
from agilerl_llm.data.code import brief, import_code
from agilerl_llm.data.conversation import Bridge, Conversation
from agilerl_llm.data.dealing import Game, Gym
from agilerl_llm.data.environment import Environment
from agilerl_llm.data.rows import Row

_log = logging.getLogger("agilerl")
_MOST_TURNS = 100
"""In a game that names no limit, and might never end."""
_PASS = 1024
_FRESH, _TRAINING = 2**19, 2**20
"""Held-out seeds lie below the first, those of `evaluate` between the two, and the rest above."""


class MultiTurnGym(Gym):
    """Episodes of environments with `reset() -> (text, info)` and `step(text) -> (text, reward,
    terminated, truncated, info)`, which `env_factory(**env_config)` makes.

    An episode also ends after `max_turns`, by default the environment's own, or when it fills
    `max_context_length` tokens. A pass is 1,024 new seeds. Without `chat`, the model's chat
    template is used if it has one.
    """

    _chat: Conversation

    def __init__(
        self,
        env_factory: Callable[..., Any] | str,
        tokenizer: Any,
        max_turns: int | None = None,
        data_batch_size_per_gpu: int = 8,
        max_context_length: int | None = None,
        *,
        env_config: Mapping[str, Any] | None = None,
        accelerator: Any = None,
        seed: int = 42,
        chat: bool | None = None,
        conversation_template: Sequence[Mapping[str, str]] | str | None = None,
        held_out: int = _PASS,
    ) -> None:
        form = Conversation.of(tokenizer, conversation_template, chat)
        super().__init__(form, data_batch_size_per_gpu, accelerator, max_context_length, seed)
        self.max_turns = max_turns
        if max_turns is not None:
            self.max_turns = integer("max_turns", max_turns, high=100_000)
        named = isinstance(env_factory, str)
        factory: Any = import_code(str(env_factory), "environment") if named else env_factory
        if not callable(factory):
            raise UsageError(
                "Episodes run side by side, so give a function or class that makes an "
                f"environment, not {brief(factory)}."
            )
        self.name = getattr(factory, "__name__", "the environment")
        keywords = dict(env_config or {})
        if self.max_turns and form.version > 1 and _takes_max_turns(factory):
            keywords.setdefault("max_turns", self.max_turns)
        self._factory = functools.partial(factory, **keywords)
        self._made: list[Environment] = []
        self._idle: list[Environment] = []
        self._train = _rows(range(_PASS))
        self._test = _rows(range(integer("held_out", held_out, high=_FRESH)))
        with self._game(self._test[0]) as game, self._game(self._test[0]) as twin:
            self._trial = replace(self._test[0], prompt=game.prompt)
            if game.opening != twin.opening:
                _log.warning(
                    "Two environments began differently from one seed. Groups and members will "
                    "meet unlike episodes, and the run cannot be repeated. Use reset's seed."
                )

    @property
    def _referee(self) -> Gym:
        return self

    def _rows_at(self, position: int, count: int) -> list[Row]:
        if self.evaluation_mode:
            return super()._rows_at(position, count)
        epoch, start = divmod(position, _PASS)
        seeds = np.random.default_rng([self._seed, epoch]).integers(_TRAINING, 2**31, _PASS)
        return _rows(seeds[start : start + count].tolist())

    def _fresh_rows(self, count: int, seed: int) -> list[Row]:
        count = integer("episodes", count, high=_TRAINING - _FRESH)
        drawn = np.random.default_rng(seed).choice(_TRAINING - _FRESH, count, replace=False)
        return _rows((_FRESH + drawn).tolist())

    def _known_rows(self) -> list[Row]:
        return [self._trial]

    def _fingerprint(self) -> str:
        return f"{self._seed} {self.max_turns} turns"

    @contextlib.contextmanager
    def _game(self, row: Row) -> Iterator[Game]:
        if not self._idle:
            new = Environment(self._factory)
            if any(new.env is other.env for other in self._made):
                raise UsageError("The factory gave the same environment twice. Make a new one.")
            self._made.append(new)
            self._idle.append(new)
        environment = self._idle.pop()
        try:
            yield _Episode(self, environment, row)
        finally:
            self._idle.append(environment)

    def close(self) -> None:
        made, self._made, self._idle = self._made, [], []
        for environment in made:
            environment.close()


class _Episode:
    def __init__(self, gym: MultiTurnGym, environment: Environment, row: Row) -> None:
        self._gym, self._environment, self._turns = gym, environment, 0
        self._asked = first = gym._chat.begin(environment.reset(row.values["seed"]))
        if not len(first.tokens):
            raise UsageError(f"The first observation of {row.where} is empty.")
        self.prompt, self.opening, self.transcript = first.tokens, first.text, ""
        hints = map(environment.limit, ("max_steps", "max_episode_steps", "_max_episode_steps"))
        self._limit = gym.max_turns or environment.limit("max_turns") or max(_MOST_TURNS, *hints)

    def step(self, completion: np.ndarray) -> tuple[float, Bridge | None]:
        chat = self._gym._chat
        said = chat.decode(completion)
        reward, observation = self._environment.step(said)
        self._turns += 1
        self.transcript += said
        if observation is None:
            return reward, None
        if self._turns == self._limit:
            if not self._gym.max_turns:
                chat.tell(
                    f"An episode was cut after {self._limit} turns, though the game had not ended. "
                    "Give max_turns (--max-turns) to set the limit."
                )
            return reward, None
        self.transcript += f"\n> {observation}\n"
        self._asked = bridge = chat.bridge(self._asked, completion, observation)
        return reward, bridge


def _takes_max_turns(factory: Callable[..., object]) -> bool:
    with contextlib.suppress(ValueError):  # compiled functions have no signature
        named = inspect.signature(factory).parameters.keys() - getattr(factory, "keywords", {})
        return "max_turns" in named
    return False


def _rows(seeds: Iterable[int]) -> list[Row]:
    nothing = np.empty(0, np.int32)
    return [Row(f"the episode with seed {s}", {"seed": s}, str(s), nothing, ()) for s in seeds]
