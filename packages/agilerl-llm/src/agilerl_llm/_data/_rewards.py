"""Finding the user's reward function, and holding it to its contract."""

import collections
import inspect
import math
from collections.abc import Callable, Collection
from typing import Any

from agilerl.plugin_api import UsageError
from agilerl_llm._data._code import brief, import_code, raised
from agilerl_llm._data._rows import Row

Reward = Callable[[str, Any, Any], Any]
_NAMES = ("completion", "answer", "question")
_FORM = "a function of (completion, answer, question)"
_LARGEST = 1e30
NO_NUMBER = "NaN, infinite or not a number"
_SYNONYMS = {
    **dict.fromkeys(("prompt", "query", "problem", "q"), "question"),
    **dict.fromkeys(("response", "output", "prediction"), "completion"),
    **dict.fromkeys(("ground_truth", "expected", "reference", "gold", "label"), "answer"),
}
_VARIABLE = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class _Name(str):
    """Stands in a call for the value of that name."""


def load_reward(reward: Any) -> Reward:
    """A function, or its name. Naming one runs its file."""
    if reward is None:
        raise UsageError(f"A reward is needed: {_FORM}, as reward=... or --reward FILE.py:NAME.")
    function = import_code(reward, "reward") if isinstance(reward, str) else reward
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"The reward must be {_FORM} that returns a number, not {function!r}.")
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        if all(parameter.kind in _VARIABLE for parameter in signature.parameters.values()):
            signature = inspect.signature(function)  # of what a decorator passes them on to
    except ValueError:  # compiled functions have no signature
        return function
    call = _call(signature, getattr(function, "keywords", {}))
    if call.args == _NAMES and not call.kwargs:
        return function

    def by_name(*values: object) -> object:
        named = dict(zip(_NAMES, values, strict=True))

        def filled(argument: object) -> object:
            return named[argument] if isinstance(argument, _Name) else argument

        return function(*map(filled, call.args), **{k: filled(v) for k, v in call.kwargs.items()})

    return by_name


def _call(signature: inspect.Signature, fixed: Collection[str]) -> inspect.BoundArguments:
    """Parameters go by their names. Others go by their places, where that is beyond doubt."""
    free = [p for p in signature.parameters.values() if p.name not in fixed]
    single = [p for p in free if p.kind not in _VARIABLE]
    given = {p.name: _Name(p.name) for p in single if p.name in _NAMES}
    for p in single:
        if (meant := _SYNONYMS.get(p.name)) and meant not in given.values():
            given[p.name] = _Name(meant)
    if batched := {p.name for p in single} & {"completions", "prompts"}:
        raise _unfit(f"`{min(batched)}` suggests a list, and it is given one completion at a time")
    placed = [p for p in single if p.kind is not p.KEYWORD_ONLY]
    left = [name for name in _NAMES if name not in given.values()]
    others = [p for p in single if p.name not in given and p.default is p.empty] + [
        p for p in placed[: 3 * (not given)] if p.default is None
    ]
    in_order = all(given.get(p.name, name) == name for p, name in zip(placed, _NAMES, strict=False))
    open_ended = {p.kind: p.name for p in free if p.kind in _VARIABLE}
    for p in others:
        place = placed.index(p) if p in placed else len(_NAMES)
        if len(others) == len(left) == 1:
            given[p.name] = _Name(left[0])
        elif (
            in_order
            and place < len(_NAMES)
            and _NAMES[place] in left
            and (place == 0 or len(placed) >= len(_NAMES) or _VARIABLE[0] in open_ended)
        ):
            given[p.name] = _Name(_NAMES[place])
        else:
            raise _unfit(f"it is not clear what `{p.name}` should get")
    left = [_Name(name) for name in _NAMES if name not in given.values()]
    arguments: dict[str, object] = dict(given)
    if left and _VARIABLE[0] in open_ended and all(p.name in given for p in placed):
        arguments[open_ended[_VARIABLE[0]]] = tuple(left)
    elif _VARIABLE[1] in open_ended:
        arguments[open_ended[_VARIABLE[1]]] = {name: name for name in left if name not in fixed}
    elif "completion" in left:
        raise _unfit("it has no parameter for the completion")
    arguments |= {
        p.name: p.default for p in placed if p.name not in given and p.kind is p.POSITIONAL_ONLY
    }
    return inspect.BoundArguments(signature, collections.OrderedDict(arguments))


def _unfit(why: str) -> UsageError:
    return UsageError(
        f"The reward must be {_FORM}, or of some of those names, but {why}. Rename its "
        "parameters, and give any others a default."
    )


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
