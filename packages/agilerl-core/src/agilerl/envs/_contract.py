"""Checks of an environment's first answers against Gymnasium's interface."""

import json
import math
import numbers
import reprlib
from typing import Any

import numpy as np
from gymnasium import spaces

from agilerl._errors import UsageError
from agilerl.envs._nested import flatten


def first_reset(env: Any, *, seed: int) -> tuple[Any, ...]:
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "keyword argument 'seed'" not in str(error):
            raise
        raise UsageError("The environment's reset must take `seed=None, options=None`.") from error
    return _checked(env, "reset", result, "observation", "info")


def first_step(env: Any, action: Any) -> tuple[Any, ...]:
    fields = ("observation", "reward", "terminated", "truncated", "info")
    result = _checked(env, "step", env.step(action), *fields)
    reward = result[1]
    if not isinstance(reward, numbers.Real) and (reward is None or np.size(reward) != 1):
        raise UsageError(
            f"The environment's reward must be one number, not {reprlib.repr(reward)}."
        )
    return result


def _checked(env: Any, method: str, result: Any, *fields: str) -> tuple[Any, ...]:
    fits = isinstance(result, tuple | list) and len(result) == len(fields)
    if not fits or not hasattr(result[-1], "get"):
        raise UsageError(
            f"The environment's {method} must return ({', '.join(fields)}), where info is a dict, "
            f"but gave {reprlib.repr(result)}."
        )
    for name, space in flatten(env.observation_space).items():
        leaf = result[0]
        try:
            for key in json.loads(name or "[]"):
                leaf = leaf[key]
        except (LookupError, TypeError):
            continue  # writing it down names the part that is missing
        if not _fits(tuple(np.shape(leaf)), space):
            raise UsageError(
                f"The environment's {method} gave an observation{name} of shape "
                f"{tuple(np.shape(leaf))}, but its space has the shape {space.shape}."
            )
    return tuple(result)


def _fits(shape: tuple[int, ...], space: spaces.Space[Any]) -> bool:
    """Leading axes of length 1 do no harm. NumPy would also repeat one number to fill the space."""
    wanted = space.shape or ()
    shared = zip(reversed(shape), reversed(wanted), strict=False)
    return math.prod(shape) == math.prod(wanted) and all(a == b for a, b in shared)
