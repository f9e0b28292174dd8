"""Finding the user's reward function, and holding it to its contract."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from agilerl.plugin_api import UsageError
from agilerl_llm.data.arguments import FORM, called_by_name
from agilerl_llm.data.code import brief, import_code, raised
from agilerl_llm.data.rows import Row

Reward = Callable[[str, Any, Any], Any]
_LARGEST = 1e30
NO_NUMBER = "NaN, infinite or not a number"


def load_reward(reward: Any) -> Reward:
    """A function, or its name. Naming one runs its file."""
    if reward is None:
        raise UsageError(f"A reward is needed: {FORM}, as reward=... or --reward FILE.py:NAME.")
    function = import_code(reward, "reward") if isinstance(reward, str) else reward
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"The reward must be {FORM} that returns a number, not {function!r}.")
    return called_by_name(function)


def reward_of(function: Reward, completion: str, row: Row) -> float:
    question = row.values["question"]

    def failure(what: str) -> UsageError:
        return UsageError(
            f"The reward function {what} on {row.where}, for the question {brief(question)} "
            f"and the completion {brief(completion)}."
        )

    try:
        value = function(completion, row.values.get("answer"), question)
    except Exception as error:
        absent = "" if "answer" in row.values else ", with no `answer` column"
        raise failure(raised(error, absent)) from error
    if (reward := as_reward(value)) is None:
        raise failure(f"returned {brief(value)} ({NO_NUMBER})")
    return reward


def as_reward(value: Any) -> float | None:
    try:
        reward = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return reward if abs(reward) < _LARGEST else None
