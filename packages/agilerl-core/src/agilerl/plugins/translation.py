"""What becomes of a name, a member or a keyword that AgileRL has and our own code has not.

Each is supported, or refused with advice. The tables that say which are in `compat`, and are read
when they are first needed.
"""

import functools
import inspect
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple, ParamSpec, TypeVar

from agilerl.errors import UsageError

Options = dict[str, object]
Rule = Callable[[str, Options, object], None]
"""`rule(keyword, options, instance)` rewrites a call's options, or raises `UnsupportedError`."""

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class UnsupportedError(UsageError):
    """AgileRL has it, and the message says what to use here."""


class UnsupportedNameError(UnsupportedError, ImportError):
    """Python would replace an `AttributeError`'s message in `from module import name`."""


class UnsupportedMemberError(UnsupportedError, AttributeError):
    """So that `hasattr` is false."""


class Provided(NamedTuple):
    """Members that a module has under the same names, as functions or properties of an instance."""

    module: str


@functools.cache
def _table(name: str) -> dict[tuple[str, str], object]:
    """By owner and name. A key of the table itself may list several, with spaces between."""
    rows: Mapping[str, Mapping[str, object]] = pkgutil.resolve_name(f"agilerl.compat.{name}")
    return {
        (owner, word): value
        for owners, entries in rows.items()
        for words, value in entries.items()
        for owner in owners.split()
        for word in words.split()
    }


def _owners(kind: type) -> Iterator[str]:
    """A user's class has no entries of its own, whatever it is called."""
    ours = ("agilerl", "agilerl_llm", "agilerl_marl", "agilerl_bandits")
    return (base.__name__ for base in kind.__mro__ if base.__module__.partition(".")[0] in ours)


# Names in modules


def has_refused_names(module: str) -> bool:
    return any(f"agilerl.{owner}" == module for owner, _ in _table("refusals:NAMES"))


def refuse_name(module: str, name: str) -> None:
    names, owner = _table("refusals:NAMES"), module.removeprefix("agilerl.")
    any_name = None if name.startswith("_") else names.get((owner, "*"))
    if advice := names.get((owner, name), any_name):
        raise UnsupportedNameError(f"{module}.{name} is not supported. {advice}")


# Members of objects


def find_member(instance: object, name: str) -> object:
    """For the end of a class's `__getattr__`."""
    kind = type(instance)
    for owner in () if name.startswith("_") else _owners(kind):
        match _table("refusals:MEMBERS").get((owner, name)):
            case Provided(module):
                return pkgutil.resolve_name(f"{module}:{name}").__get__(instance)
            case str(advice):
                raise UnsupportedMemberError(f"{kind.__name__}.{name} is not supported. {advice}")
    raise AttributeError(f"{kind.__name__!r} object has no attribute {name!r}")


class HasAgileRLMembers:
    if not TYPE_CHECKING:  # so that a type checker still reports a misspelt attribute

        def __getattr__(self, name: str) -> object:
            if inherited := getattr(super(), "__getattr__", None):
                try:
                    return inherited(name)
                except AttributeError:
                    pass
            if isinstance(own := getattr(type(self), name, None), property):
                return own.fget(self)  # it has raised an AttributeError, which names the cause
            return find_member(self, name)


# Keywords of calls


@functools.lru_cache(512)
def rules_for(kind: type | None, function: str) -> dict[str, Rule]:
    """Of a function, or a class's method. A subclass's rule, or its hyperparameter, comes first."""
    method = "" if function in ("__init__", "__new__") else f".{function}"
    owners = [function] if kind is None else [owner + method for owner in _owners(kind)]
    rules: dict[str, Rule] = {}
    for wanted in reversed(owners):
        for (owner, keyword), rule in _table("keywords:KEYWORDS").items():
            if owner == wanted and callable(rule):
                rules[keyword] = rule
    # A rule that is a plain function converts a value, also one of our own keyword.
    own = [k for k in rules if not method and inspect.isdatadescriptor(getattr(kind, k, None))]
    return {k: rule for k, rule in rules.items() if k not in own or inspect.isfunction(rule)}


def translate(
    kind: type | None, function: str, given: Mapping[str, object], instance: object = None
) -> Options:
    """`given`, as our own keywords."""
    options, rules = dict(given), dict(rules_for(kind, function))
    while keyword := next((keyword for keyword in options if keyword in rules), None):
        rules.pop(keyword)(keyword, options, instance)
    return options


def translated(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Let a function or a method take AgileRL's keywords, as `compat/keywords.py` lists them."""
    first = next(iter(inspect.signature(function).parameters), "")

    @functools.wraps(function)
    def call(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        if options:
            instance = arguments[0] if first == "self" else None
            kind = {"self": type(instance), "cls": arguments and arguments[0]}.get(first)
            options = translate(kind, call.__name__, options, instance)  # type: ignore[arg-type, assignment]
        return function(*arguments, **options)

    return call
