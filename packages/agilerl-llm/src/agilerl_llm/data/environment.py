"""The user's text environment, held to its contract and kept from the global generators."""

import functools
import inspect
import math
import numbers
import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from agilerl.plugin_api import RunError, UsageError
from agilerl_llm.data.code import brief, raised
from agilerl_llm.data.isolation import own_randomness
from agilerl_llm.data.rewards import NO_NUMBER, as_reward

_MOST_WRAPPERS = 16
_STRIDE = 2_654_435_761
"""Between the seeds of two turns. It is odd and large, so that they meet no other episode's."""


class Environment:
    """Before each call the global generators are seeded from the episode's seed and its turn."""

    def __init__(self, factory: Callable[[], Any]) -> None:
        self._seed, self._turn, self._where = 0, 0, ""
        self.env = self._call("factory", factory)
        if not all(callable(getattr(self.env, name, None)) for name in ("reset", "step")):
            raise UsageError(
                f"The factory must give an environment with reset() and step(text), not "
                f"{brief(self.env)}."
            )
        parameters = inspect.signature(self.env.reset).parameters
        self.takes_seed = "seed" in parameters or any(
            parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()
        )

    def reset(self, seed: int) -> str:
        self._seed, self._turn, self._where = seed, 0, f" with seed {seed}"
        reset = functools.partial(self.env.reset, seed=seed) if self.takes_seed else self._reseeded
        result = self._call("reset", reset)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise self._failure("reset", f"must return (text, info), but gave {brief(result)}")
        return self._text("reset", *result)

    def step(self, action: str) -> tuple[float, str | None]:
        """The reward, and the next observation unless the episode is over."""
        self._turn += 1
        self._where = f" in turn {self._turn} with seed {self._seed}, for {brief(action)}"
        result = self._call("step", lambda: self.env.step(action))
        if not isinstance(result, tuple | list) or len(result) != 5:
            form = "(text, reward, terminated, truncated, info)"
            raise self._failure("step", f"must return {form}, but gave {brief(result)}")
        text, given, terminated, truncated, info = result
        if (reward := as_reward(given)) is None:
            raise self._failure("step", f"gave the reward {brief(given)} ({NO_NUMBER})")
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
            self._call("close", close)

    def _reseeded(self) -> Any:
        for i, held in enumerate(getattr(self.env, "__dict__", {}).values()):
            own = int(np.random.default_rng([self._seed, i]).integers(2**32))
            if isinstance(held, random.Random | np.random.RandomState):
                held.seed(own)
            elif isinstance(held, np.random.Generator):
                held.bit_generator.state = type(held.bit_generator)(own).state
        return self.env.reset()

    def _text(self, method: str, text: Any, info: Any) -> str:
        """GEM's environments keep their instructions in `info`."""
        if not isinstance(text, str):
            raise self._failure(method, f"must give text as its observation, not {brief(text)}")
        info = info if isinstance(info, Mapping) else {}
        parts = (info.get("prefix"), text, info.get("suffix"))
        return "\n".join(part for part in parts if part and isinstance(part, str))

    def _call(self, method: str, work: Callable[[], Any]) -> Any:
        try:
            with own_randomness(self._seed + self._turn * _STRIDE):
                return work()
        except Exception as error:
            failure = self._failure(method, raised(error))
            raise (failure if method == "factory" else RunError(str(failure))) from error

    def _failure(self, method: str, what: str) -> UsageError:
        return UsageError(f"The environment's {method} {what}{self._where}.")
