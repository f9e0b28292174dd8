"""Which parameter of a reward function gets the completion, the answer and the question."""

import collections
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from inspect import Parameter
from typing import Self

from agilerl.plugin_api import UsageError

FORM = "a function of (completion, answer, question)"
BATCHED = ("prompts", "completions", "completion_ids")
_NAMES = ("completion", "answer", "question")
_SYNONYMS = {
    **dict.fromkeys(("response", "output", "prediction"), "completion"),
    **dict.fromkeys(("ground_truth", "expected", "reference", "gold", "label"), "answer"),
    **dict.fromkeys(("prompt", "query", "problem", "q"), "question"),
}
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class _Name(str):
    """Stands in a call for the value of that name."""


def signature_of(function: Callable[..., object]) -> inspect.Signature | None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
        if all(parameter.kind in _VARIADIC for parameter in signature.parameters.values()):
            signature = inspect.signature(function)  # of what a decorator passes them on to
    except ValueError:  # compiled functions have no signature
        return None
    return signature


def required(signature: inspect.Signature) -> list[str]:
    parameters = signature.parameters.values()
    return [p.name for p in parameters if p.kind not in _VARIADIC and p.default is p.empty]


def is_batched(signature: inspect.Signature | None) -> bool:
    """Whether it takes lists, as TRL's do."""
    if signature is None or "completion" in signature.parameters:
        return False
    needs, (*_, last) = required(signature), signature.parameters or [""]
    if len(signature.parameters) == len(_NAMES) and _SYNONYMS.get(last, last) == "question":
        return False  # without **kwargs, TRL could not call it
    return bool({*BATCHED, "environments"} & set(needs or signature.parameters))


@dataclass(frozen=True)
class Binding:
    """Calls a function of one completion."""

    function: Callable[..., object]
    arguments: inspect.BoundArguments | None
    columns: Sequence[str] = ()
    """Parameters that can stand for none of the three, and so for a column."""
    guessed: Sequence[str] = ()
    """Those that get the answer or question by position, unless a column has their name."""

    @classmethod
    def of(cls, function: Callable[..., object]) -> Self:
        if (signature := signature_of(function)) is None:
            return cls(function, None)
        fixed, named = getattr(function, "keywords", {}), _by_name([*signature.parameters.values()])
        try:
            call = _call(signature, fixed)
        except UsageError:
            if "completion" not in named.values():
                raise
            call = signature.bind_partial()
            call.arguments.update((parameter, _Name(name)) for parameter, name in named.items())
            return cls(function, call, [name for name in required(signature) if name not in named])
        filled = (
            k for k, v in call.arguments.items() if isinstance(v, _Name) and v != "completion"
        )
        return cls(function, call, guessed=[name for name in filled if name not in named])

    def __call__(self, values: Sequence[object], columns: Mapping[str, object]) -> object:
        """`values` are the three, in their order."""
        if self.arguments is None:
            return self.function(*values)

        def filled(argument: object) -> object:
            return values[_NAMES.index(argument)] if isinstance(argument, _Name) else argument

        own = {name: columns[name] for name in (*self.columns, *self.guessed) if name in columns}
        arguments = collections.OrderedDict(self.arguments.arguments | own)
        call = inspect.BoundArguments(self.arguments.signature, arguments)
        return self.function(
            *map(filled, call.args), **{k: filled(v) for k, v in call.kwargs.items()}
        )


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
        f"The reward must be {FORM}, or of some of those names, or of TRL's `completions`, but "
        f"{why}. Rename its parameters, and give any others a default."
    )
