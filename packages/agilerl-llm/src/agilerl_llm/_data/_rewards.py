"""Finding the user's reward function, and holding it to its contract."""

import importlib.util
import inspect
import math
import pkgutil
import reprlib
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from agilerl.plugin_api import UsageError
from agilerl_llm._data._rows import Row

Reward = Callable[[str, Any, Any], Any]
_NAMES = ("completion", "answer", "question")
_FORM = "a function of (completion, answer, question)"
_LARGEST = 1e30
_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 120


def locate_reward(name: str) -> str:
    """With a file's path made absolute."""
    source, _, function = name.strip().rpartition(":")
    if not source or not function.replace(".", "_").isidentifier():
        raise UsageError(f"Name the reward as FILE.py:FUNCTION or MODULE:FUNCTION, not {name!r}.")
    is_file = source.lower().endswith(".py")
    return f"{Path(source).expanduser().absolute() if is_file else source}:{function}"


def load_reward(reward: Any) -> Reward:
    """A function, or its name. Naming one runs its file."""
    if reward is None:
        raise UsageError(f"A reward is needed: {_FORM}, as reward=... or --reward FILE.py:NAME.")
    function = _import(locate_reward(reward)) if isinstance(reward, str) else reward
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"The reward must be {_FORM} that returns a number, not {function!r}.")
    try:
        signature = inspect.signature(function)
        if set(signature.parameters) == set(_NAMES) and tuple(signature.parameters) != _NAMES:
            return lambda *values: function(**dict(zip(_NAMES, values, strict=True)))
        signature.bind("", "", "")
    except TypeError as error:
        raise UsageError(f"The reward must be {_FORM}, but calling it so fails: {error}.") from None
    except ValueError:  # compiled functions have no signature
        pass
    return function


def _import(name: str) -> Any:
    source, _, function = name.rpartition(":")
    file = Path(source) if source.lower().endswith(".py") else None
    if file and not file.is_file():
        raise UsageError(f"There is no reward file {file}.")
    # So that it can import its neighbours, as a script does.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.append(folder)
    try:
        if file:
            spec = importlib.util.spec_from_file_location(source := "_agilerl_reward", file)
            assert spec is not None and spec.loader is not None
            module = sys.modules[source] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        return pkgutil.resolve_name(f"{source}:{function}")
    except Exception as error:
        if isinstance(error, AttributeError) and error.name == function:
            raise UsageError(f"{file or source} has no function {function}.") from None
        raise UsageError(
            f"Cannot load the reward {name}: {type(error).__name__}: {error}"
        ) from error


def reward_of(function: Reward, completion: str, row: Row) -> float:
    question = row.values["question"]

    def failure(what: str) -> UsageError:
        return UsageError(
            f"The reward function {what} on {row.where}, for the question {_brief.repr(question)} "
            f"and the completion {_brief.repr(completion)}."
        )

    try:
        value = function(completion, row.values.get("answer"), question)
    except Exception as error:
        absent = "" if "answer" in row.values else ", with no `answer` column"
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        raise failure(f"raised {type(error).__name__}: {error} (at {place}{absent})") from error
    try:
        reward = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        reward = math.nan
    if not abs(reward) < _LARGEST:
        raise failure(f"returned {_brief.repr(value)} (NaN, infinite or not a number)")
    return reward
