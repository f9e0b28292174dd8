"""The user's text environments, and a loader of their episodes."""

import contextlib
import functools
import inspect
import logging
import math
import numbers
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from agilerl.plugin_api import RunError, UsageError, integer
from agilerl_llm.data.calls import Caller, Pending
from agilerl_llm.data.episodes import Episode, Outcome
from agilerl_llm.data.formats import ChatFormat, DialogueFormat, Prompt
from agilerl_llm.data.loaders import DataLoader
from agilerl_llm.data.rewards import NOT_A_NUMBER, as_reward
from agilerl_llm.data.rows import Row
from agilerl_llm.data.suites import as_text_env, factory_named
from agilerl_llm.data.transcript import NO_TOKENS
from agilerl_llm.data.user_code import brief, describe_error, import_code

_log = logging.getLogger("agilerl")
_MOST_WRAPPERS = 16
_STRIDE = 2_654_435_761
"""Between the seeds of two turns. It is odd and large, so that they meet no other episode's."""
_MOST_TURNS = 100
"""In an environment that names no limit, and might never end."""
SEEDS_PER_EPOCH = 1024
_FRESH, _TRAINING = 2**19, 2**20
"""Held-out seeds lie below the first, those of `evaluate` between the two, and the rest above."""


class TextEnv:
    """Holds the user's environment to its interface, and isolates its randomness.

    Before each call the global generators are seeded from the episode's seed and its turn.
    `callers` has one for `reset` and one for `step`, which all of a kind share.
    """

    def __init__(self, factory: Callable[[], Any], callers: Mapping[str, Caller]) -> None:
        self._seed, self._turn, self._where, self._callers = 0, 0, "", callers
        self.made = self._call("factory", factory).result()
        self.env = self._call("factory", lambda: as_text_env(self.made)).result()
        if not all(callable(getattr(self.env, name, None)) for name in ("reset", "step")):
            raise UsageError(
                f"The factory must give an environment with reset() and step(text), not "
                f"{brief(self.env)}."
            )
        parameters = inspect.signature(self.env.reset).parameters
        self.takes_seed = "seed" in parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )

    def reset(self, seed: int) -> Pending[str]:
        self._seed, self._turn, self._where = seed, 0, f" with seed {seed}"
        reset = functools.partial(self.env.reset, seed=seed) if self.takes_seed else self._reseeded
        return self._call("reset", reset).then(self._first_text)

    def step(self, action: str) -> Pending[tuple[float, str | None]]:
        """The reward, and the next observation unless the episode is over."""
        self._turn += 1
        self._where = f" in turn {self._turn} with seed {self._seed}, for {brief(action)}"
        return self._call("step", lambda: self.env.step(action)).then(self._outcome)

    def _first_text(self, result: object) -> str:
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self._failure("reset", f"must return (text, info), but gave {brief(result)}")
        return self._text("reset", *result)

    def _outcome(self, result: object) -> tuple[float, str | None]:
        if not isinstance(result, tuple | list) or len(result) != 5:
            form = "(text, reward, terminated, truncated, info)"
            raise self._failure("step", f"must return {form}, but gave {brief(result)}")
        text, given, terminated, truncated, info = result
        if (reward := as_reward(given)) is None:
            raise self._failure("step", f"gave the reward {brief(given)} ({NOT_A_NUMBER})")
        return reward, None if terminated or truncated else self._text("step", text, info)

    def limit(self, name: str) -> int:
        """The count of turns that it keeps under this name, within any wrappers, or else 0."""
        env = self.env
        for _ in range(_MOST_WRAPPERS):
            value = getattr(env, name, None)
            if isinstance(value, numbers.Real) and 1 <= float(value) < math.inf:
                return int(float(value))
            env = getattr(env, "env", None)
        return 0

    def close(self) -> None:
        if callable(close := getattr(self.env, "close", None)):
            self._call("close", close).result()

    def _reseeded(self) -> object:
        for i, held in enumerate(getattr(self.env, "__dict__", {}).values()):
            seed = int(np.random.default_rng([self._seed, i]).integers(2**32))
            if isinstance(held, random.Random | np.random.RandomState):
                held.seed(seed)
            elif isinstance(held, np.random.Generator):
                held.bit_generator.state = type(held.bit_generator)(seed).state
        return self.env.reset()

    def _text(self, method: str, text: object, info: object) -> str:
        """GEM's environments keep their instructions in `info`."""
        if not isinstance(text, str):
            raise self._failure(method, f"must give text as its observation, not {brief(text)}")
        info = info if isinstance(info, Mapping) else {}
        parts = (info.get("prefix"), text, info.get("suffix"))
        return "\n".join(part for part in parts if part and isinstance(part, str))

    def _call(self, method: str, work: Callable[[], object]) -> Pending[Any]:
        caller = self._callers.get(method) or Caller(method, overlap=False)
        call = caller(work, self._seed + self._turn * _STRIDE)

        def result() -> object:
            try:
                return call.result()
            except Exception as error:
                failure = self._failure(method, describe_error(error))
                raise (failure if method == "factory" else RunError(str(failure))) from error

        return Pending([call], result)

    def _failure(self, method: str, what: str) -> UsageError:
        return UsageError(f"The environment's {method} {what}{self._where}.")


class EnvLoader(DataLoader):
    """Episodes of environments with `reset() -> (text, info)` and `step(text) -> (text, reward,
    terminated, truncated, info)`, which `env_factory(**env_config)` makes. A row is a seed.

    An episode also ends after `max_turns`, by default the environment's own, or when it fills
    `max_context_length` tokens. An epoch is 1,024 new seeds.
    """

    public_name = "MultiTurnGym"
    format: DialogueFormat

    def __init__(
        self,
        env_factory: object,
        format: ChatFormat,
        max_turns: int | None,
        max_context_length: int | None,
        seed: int,
        env_config: Mapping[str, object] | None,
        held_out: int,
        overlap: bool = True,
        instances: int | None = None,
    ) -> None:
        super().__init__(format, max_context_length, seed)
        self.instances = instances
        self._callers = {
            method: Caller(f"The environment's {method}", overlap, one_at_a_time=False)
            for method in ("reset", "step")
        }
        self.max_turns = max_turns
        if max_turns is not None:
            self.max_turns = integer("max_turns", max_turns, high=100_000)
        factory = env_factory
        if isinstance(factory, str):
            factory = factory_named(factory) or import_code(factory, "environment")
        if not callable(factory):
            raise UsageError(
                "Episodes run side by side, so give a function or class that makes an "
                f"environment, not {brief(factory)}."
            )
        self.name = getattr(factory, "__name__", "the environment")
        keywords = dict(env_config or {})
        if self.max_turns and format.version > 1 and _takes_max_turns(factory):
            keywords.setdefault("max_turns", self.max_turns)
        self._factory = functools.partial(factory, **keywords)
        self._envs: list[TextEnv] = []
        self._idle: list[TextEnv] = []
        self.train_rows = _rows(range(SEEDS_PER_EPOCH))
        self.test_rows = _rows(range(integer("held_out", held_out, high=_FRESH)))
        with contextlib.ExitStack() as held:
            first = held.enter_context(self.episode(self.test_rows[0])).reset(0).result()
            if instances == 1:
                held.close()
            twin = held.enter_context(self.episode(self.test_rows[0])).reset(0).result()
        self._first_row = replace(self.test_rows[0], prompt=first.tokens)
        if first.text != twin.text:
            _log.warning(
                "Two environments began differently from one seed. Groups and members will "
                "meet unlike episodes, and the run cannot be repeated. Use reset's seed."
            )

    @property
    def scoring_env(self) -> DataLoader:
        return self

    def rows_at(self, position: int, count: int) -> list[Row]:
        epoch, start = divmod(position, SEEDS_PER_EPOCH)
        seeds = np.random.default_rng([self.seed, epoch]).integers(
            _TRAINING, 2**31, SEEDS_PER_EPOCH
        )
        return _rows(seeds[start : start + count].tolist())

    def fresh_rows(self, count: int, seed: int) -> list[Row]:
        """Seeds that no run trains or ranks on."""
        count = integer("episodes", count, high=_TRAINING - _FRESH)
        drawn = np.random.default_rng(seed).choice(_TRAINING - _FRESH, count, replace=False)
        return _rows((_FRESH + drawn).tolist())

    def known_rows(self) -> list[Row]:
        return [self._first_row]

    def fingerprint(self) -> str:
        return f"{self.seed} {self.max_turns} turns"

    @contextlib.contextmanager
    def episode(self, row: Row) -> Iterator[Episode]:
        if not self._idle:
            new = TextEnv(self._factory, self._callers)
            if any(new.made is other.made for other in self._envs):
                raise UsageError("The factory gave the same environment twice. Make a new one.")
            self._envs.append(new)
            self._idle.append(new)
        environment = self._idle.pop()
        yield _EnvEpisode(self, environment, row)
        self._idle.append(environment)  # not after an error, when a call may be under way

    def close(self) -> None:
        envs, self._envs, self._idle = self._envs, [], []
        for environment in envs:
            environment.close()


class _EnvEpisode:
    def __init__(self, data: EnvLoader, environment: TextEnv, row: Row) -> None:
        self._data, self._environment, self._row, self._turns = data, environment, row, 0
        self.transcript, self.counts = "", dict[str, int]()

    def reset(self, seed: int) -> Pending[Prompt]:
        return self._environment.reset(self._row.seed).then(self._begin)

    def _begin(self, observation: str) -> Prompt:
        data, environment = self._data, self._environment
        self._prompt = data.format.begin(observation)
        if not len(self._prompt.tokens):
            raise UsageError(f"The first observation of {self._row.where} is empty.")
        hints = map(environment.limit, ("max_steps", "max_episode_steps", "_max_episode_steps"))
        self._limit = data.max_turns or environment.limit("max_turns") or max(_MOST_TURNS, *hints)
        return self._prompt

    def step(self, completion: np.ndarray, seed: int) -> Pending[Outcome]:
        reply = self._data.format.decode(completion)
        return self._environment.step(reply).then(
            lambda seen: self._go_on(completion, reply, *seen)
        )

    def _go_on(
        self, completion: np.ndarray, reply: str, reward: float, observation: str | None
    ) -> Outcome:
        format = self._data.format
        self._turns += 1
        self.transcript += reply
        if observation is None:
            return reward, None
        if self._turns == self._limit:
            if not self._data.max_turns:
                format.warn_once(
                    f"An episode was cut after {self._limit} turns, though the game had not ended. "
                    "Give max_turns (--max-turns) to set the limit."
                )
            return reward, None
        self.transcript += f"\n> {observation}\n"
        self._prompt = prompt = format.next_prompt(self._prompt, completion, observation)
        return reward, prompt


def _takes_max_turns(factory: Callable[..., object]) -> bool:
    with contextlib.suppress(ValueError):  # compiled functions have no signature
        named = inspect.signature(factory).parameters.keys() - getattr(factory, "keywords", {})
        return "max_turns" in named
    return False


def _rows(seeds: Iterable[int]) -> list[Row]:
    return [Row(f"the episode with seed {s}", {}, str(s), NO_TOKENS, (), seed=s) for s in seeds]
