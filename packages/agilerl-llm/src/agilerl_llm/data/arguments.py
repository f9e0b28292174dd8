"""Which parameter of a reward function gets the completion, the answer and the question."""

import collections
import inspect
from collections.abc import Callable, Collection, Sequence
from inspect import Parameter

from agilerl.plugin_api import UsageError

FORM = "a function of (completion, answer, question)"
_NAMES = ("completion", "answer", "question")
_SYNONYMS = {
    **dict.fromkeys(("response", "output", "prediction"), "completion"),
    **dict.fromkeys(("ground_truth", "expected", "reference", "gold", "label"), "answer"),
    **dict.fromkeys(("prompt", "query", "problem", "q"), "question"),
}
_ANY_MORE = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Name(str):
    """Stands in a call for the value of that name."""


def called_by_name(function: Callable[..., object]) -> Callable[..., object]:
    """As a function of the three, in their order."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        if all(parameter.kind in _ANY_MORE for parameter in signature.parameters.values()):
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
    more = {p.kind: p.name for p in free if p.kind in _ANY_MORE}
    single = [p for p in free if p.kind not in _ANY_MORE]
    placed = [p for p in single if p.kind is not p.KEYWORD_ONLY]
    given = _by_name(single)
    given |= _by_place(single, given, Parameter.VAR_POSITIONAL in more)
    left = [_Name(name) for name in _NAMES if name not in given.values()]
    arguments = collections.OrderedDict[str, object](
        {p.name: p.default for p in placed if p.kind is p.POSITIONAL_ONLY}
    )
    arguments.update((parameter, _Name(name)) for parameter, name in given.items())
    if Parameter.VAR_POSITIONAL in more and all(p.name in given for p in placed):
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


def _by_place(
    parameters: Sequence[Parameter], named: dict[str, str], takes_more: bool
) -> dict[str, str]:
    """For parameters of other names, where that is beyond doubt."""
    placed = [p for p in parameters if p.kind is not p.KEYWORD_ONLY]
    usual = {p.name: name for p, name in zip(placed, _NAMES, strict=False)}
    others = [p.name for p in parameters if p.name not in named and p.default is p.empty]
    in_order = all(usual.get(parameter, name) == name for parameter, name in named.items())
    if not named or (in_order and "question" in map(named.get, usual)):
        others += [p.name for p in placed[: len(_NAMES)] if p.name not in named and _is_blank(p)]
    if in_order and (takes_more or len(usual) == len(_NAMES)):
        found = {p: usual[p] for p in others if p in usual and usual[p] not in named.values()}
    else:
        found = {}
    if len(others) == 1 and "completion" not in (named | found).values():
        # In (answer, truth, question), `answer` may well be the model's.
        swapped = usual.get(others[0]) == "answer" and placed[0].name == "answer"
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
        f"The reward must be {FORM}, or of some of those names, but {why}. Rename its "
        "parameters, and give any others a default."
    )
