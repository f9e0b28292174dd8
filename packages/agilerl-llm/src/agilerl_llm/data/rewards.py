"""The user's reward function: loading it, binding its parameters, and checking what it returns."""

import collections
import inspect
import math
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter
from typing import Any

from agilerl.plugin_api import UsageError
from agilerl_llm.data.rows import Row
from agilerl_llm.data.user_code import brief, describe_error, import_code

RewardFn = Callable[..., object]
"""Of a completion, the row's answer and its question."""
_LARGEST = 1e30
NOT_A_NUMBER = "NaN, infinite or not a number"
_FORM = "a function of (completion, answer, question)"
_NAMES = ("completion", "answer", "question")
_SYNONYMS = {
    **dict.fromkeys(("response", "output", "prediction"), "completion"),
    **dict.fromkeys(("ground_truth", "expected", "reference", "gold", "label"), "answer"),
    **dict.fromkeys(("prompt", "query", "problem", "q"), "question"),
}
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def load_reward_fn(reward: object) -> RewardFn:
    """A function, or its name. Naming one runs its file."""
    if reward is None:
        raise UsageError(f"A reward is needed: {_FORM}, as reward=... or --reward FILE.py:NAME.")
    function = import_code(reward, "reward") if isinstance(reward, str) else reward
    if not callable(function) or inspect.iscoroutinefunction(function):
        raise UsageError(f"The reward must be {_FORM} that returns a number, not {function!r}.")
    return _called_by_name(function)


def compute_reward(function: RewardFn, completion: str, row: Row) -> float:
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
        raise failure(describe_error(error, absent)) from error
    if (reward := as_reward(value)) is None:
        raise failure(f"returned {brief(value)} ({NOT_A_NUMBER})")
    return reward


def as_reward(value: Any) -> float | None:
    """None unless it is a finite number."""
    try:
        reward = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
    return reward if abs(reward) < _LARGEST else None


class _Name(str):
    """Stands in a call for the value of that name."""


def _called_by_name(function: Callable[..., object]) -> Callable[..., object]:
    """As a function of the three, in their order."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        if all(parameter.kind in _VARIADIC for parameter in signature.parameters.values()):
            signature = inspect.signature(function)  # of what a decorator passes them on to
    except ValueError:  # compiled functions have no signature
        return function
    call = _call(signature, fixed=getattr(function, "keywords", {}))
    if call.args == _NAMES and not call.kwargs:
        return function

    def by_name(*values: object) -> object:
        def filled(argument: object) -> object:
            return values[_NAMES.index(argument)] if isinstance(argument, _Name) else argument

        return function(*map(filled, call.args), **{k: filled(v) for k, v in call.kwargs.items()})

    return by_name


def _call(signature: inspect.Signature, fixed: Collection[str]) -> inspect.BoundArguments:
    """`fixed` are the keywords that a partial has been given."""
    free = [p for p in signature.parameters.values() if p.name not in fixed]
    more = {p.kind: p.name for p in free if p.kind in _VARIADIC}
    single = [p for p in free if p.kind not in _VARIADIC]
    positional = [p for p in single if p.kind is not p.KEYWORD_ONLY]
    given = _by_name(single)
    given |= _by_position(single, given, Parameter.VAR_POSITIONAL in more)
    left = [_Name(name) for name in _NAMES if name not in given.values()]
    arguments = collections.OrderedDict[str, object](
        {p.name: p.default for p in positional if p.kind is p.POSITIONAL_ONLY}
    )
    arguments.update((parameter, _Name(name)) for parameter, name in given.items())
    if Parameter.VAR_POSITIONAL in more and all(p.name in given for p in positional):
        arguments[more[Parameter.VAR_POSITIONAL]] = tuple(left)
    elif Parameter.VAR_KEYWORD in more:
        arguments[more[Parameter.VAR_KEYWORD]] = {str(n): n for n in left if n not in fixed}
    elif "completion" in left:
        raise _unfit("it has no parameter for the completion")
    return inspect.BoundArguments(signature, arguments)


def _by_name(parameters: Sequence[Parameter]) -> dict[str, str]:
    given = {p.name: p.name for p in parameters if p.name in _NAMES}
    for p in parameters:
        if p.name in ("completions", "prompts") and p.default is p.empty:
            raise _unfit(f"`{p.name}` suggests a list, and it is given one completion at a time")
        meant = _SYNONYMS.get(p.name)
        if meant and meant not in given.values() and (p.default is p.empty or _is_blank(p)):
            given[p.name] = meant
    return given


def _by_position(
    parameters: Sequence[Parameter], named: dict[str, str], takes_more: bool
) -> dict[str, str]:
    """For parameters of other names, where that is beyond doubt."""
    positional = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    usual = {p.name: name for p, name in zip(positional, _NAMES, strict=False)}
    others = [p.name for p in parameters if p.name not in named and p.default is p.empty]
    in_order = all(usual.get(parameter, name) == name for parameter, name in named.items())
    if not named or (in_order and "question" in map(named.get, usual)):
        others += [
            p.name for p in positional[: len(_NAMES)] if p.name not in named and _is_blank(p)
        ]
    if in_order and (takes_more or len(usual) == len(_NAMES)):
        found = {p: usual[p] for p in others if p in usual and usual[p] not in named.values()}
    else:
        found = {}
    if len(others) == 1 and "completion" not in (named | found).values():
        # In (answer, truth, question), `answer` may well be the model's.
        swapped = usual.get(others[0]) == "answer" and positional[0].name == "answer"
        if not swapped and others[0] not in _SYNONYMS:
            found = {others[0]: "completion"}
    if unclear := [parameter for parameter in others if parameter not in found]:
        raise _unfit(f"it is not clear what `{unclear[-1]}` should get")
    return found


def _is_blank(parameter: Parameter) -> bool:
    """Whether its default only stands in for a value."""
    return isinstance(parameter.default, str | None) and not parameter.default


def _unfit(why: str) -> UsageError:
    return UsageError(
        f"The reward must be {_FORM}, or of some of those names, but {why}. Rename its "
        "parameters, and give any others a default."
    )
