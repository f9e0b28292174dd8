"""A hyperparameter, declared once. Keywords, validation, manifests and mutation all read this."""

import copy
import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, overload

import numpy as np
from torch import Tensor

from agilerl.errors import UsageError, integer, number, refuse_unknown, truth, unknown
from agilerl.hpo.ranges import Choice, RLParameter, Wide, range_state, restore_range
from agilerl.protocols import State

T = TypeVar("T")
_RANGE_KEYS = [field.name for field in dataclasses.fields(RLParameter)]
STEP_SIZE = Wide("step size", 0.1, 5)
DISCOUNT = Wide("horizon", 5, 0.05, scale="horizon")


class AsTensors:
    """Gives a loss's `hp` its type, which has each of an algorithm's hyperparameters as a tensor:

        class Hyperparameters(AsTensors, DQN): ...

    Such a class is only for annotations. An unset hyperparameter reads as NaN.
    """


class ByRow(SimpleNamespace):
    """Each hyperparameter as an array, with an entry for each row's member."""

    steps: np.ndarray
    """While exploring: the member's own transitions so far."""
    age: np.ndarray
    """The same, divided by the number of the run's environments."""

    if TYPE_CHECKING:

        def __getattribute__(self, name: str) -> np.ndarray: ...


class Hyperparameter(Generic[T]):
    """A class attribute of an algorithm. Its type is that of `default`: bool, int, float or str.

    `low` and `high` bound the valid values, `above` is a bound that is itself invalid, and `search`
    is the range in which it evolves unless the user gives another. A strategy that starts alone
    goes by `wide` instead, if there is one. One whose default is None has the type `kind`, and
    while it is unset reads as NaN in a loss. A `fixed` one is used in building an agent, so it
    cannot change afterwards. Text is one of `words`. A second attribute that holds the same
    declaration is another name for it. `unsaved` is its value in an agent that was saved without
    it, if that is not the default.
    """

    name = ""

    def __init__(
        self,
        default: T,
        help: str,
        *,
        low: float = -math.inf,
        high: float = math.inf,
        above: float | None = None,
        search: RLParameter | Choice | None = None,
        wide: Wide | None = None,
        kind: type = float,
        fixed: bool = False,
        words: Sequence[str] = (),
        unsaved: T | None = None,
    ) -> None:
        self.unsaved = unsaved
        self.kind, self.fixed = kind if default is None else type(default), fixed
        self.default, self.help, self.search, self.wide = default, help, search, wide
        self.low, self.high, self.above, self.words = low, high, above, words

    def with_default(self, default: T, **changes: object) -> Self:
        """The same for a subclass, with another default. A new `search` unsets `wide`."""
        twin = copy.copy(self)
        twin.wide = None if "search" in changes else self.wide
        vars(twin).update(changes, default=default, name="")
        return twin

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = self.name or name
        self.default = self.check(self.default)
        self.search = self.search and self.check_range(self.search)

    @overload
    def __get__(self, agent: None, owner: type) -> Self: ...
    @overload
    def __get__(self, agent: AsTensors, owner: type) -> Tensor: ...
    @overload
    def __get__(self, agent: object, owner: type) -> T: ...
    def __get__(self, agent: Any, owner: type) -> Any:
        return self if agent is None else agent._values[self.name]

    def __set__(self, agent: Any, value: T) -> None:
        value = self.check(value)
        if self.fixed and agent._values.get(self.name, value) != value:
            raise UsageError(
                f"{self.name} is used in building an agent. Give it to the constructor."
            )
        agent._values[self.name] = value

    def check(self, value: Any) -> Any:
        """`value` as this hyperparameter's type, if it is valid."""
        if self.default is None and str(value).lower() == "none":
            return None
        if isinstance(value, np.ndarray) and len(np.unique(value)) == 1:
            value = value.flat[0].item()
        if self.kind is bool:
            return truth(self.name, value)
        if self.words:
            word = re.sub(r"[\s.-]+", "_", str(value).strip().lower())
            if word not in self.words:
                raise unknown(self.name, value, self.words)
            return word
        if isinstance(self.default, list):
            elements = np.broadcast_to(value, len(self.default)) if np.size(value) == 1 else value
            return [number(self.name, element, self.low, self.high) for element in elements]
        convert = integer if self.kind is int else number
        result = convert(self.name, value, self.low, self.high)
        if self.above is not None and result <= self.above:
            raise UsageError(f"{self.name} must be above {self.above:g}, not {value!r}.")
        return result

    def check_range(self, given: object) -> RLParameter | Choice:
        """A range of valid values, from a range object, a [min, max] pair or a mapping."""
        if self.fixed:
            raise UsageError(f"{self.name} is used in building an agent, so it cannot be searched.")
        if isinstance(given, list | tuple) and self.words:
            given = Choice(given)
        if isinstance(given, list | tuple):
            if len(given) != 2:
                raise UsageError(
                    f"A range for {self.name} is [min, max] or {{choices: [...]}}, not {given!r}."
                )
            given = Choice(given) if self.kind is bool else {"min": given[0], "max": given[1]}
        if isinstance(given, Mapping):
            given = self._complete(given)
        if isinstance(given, Choice):
            return Choice([self.check(value) for value in given.values])
        if not isinstance(given, RLParameter):
            raise UsageError(
                f"Expected a range for {self.name}, such as [min, max], not {given!r}."
            )
        if self.kind is bool or self.words:
            valid = " or ".join(self.describe_valid().split(", "))
            raise UsageError(f"{self.name} is {valid}. Search it with choices, not a range.")
        whole = self.kind is int
        given = dataclasses.replace(given, dtype=int if whole else given.dtype)
        self.check(given.min)
        self.check(given.max)
        return given

    def _complete(self, given: Mapping[str, object]) -> RLParameter | Choice:
        """What a mapping leaves out is as in the declared range."""
        keys = ["choices"] if "choices" in given else _RANGE_KEYS
        refuse_unknown(f"key in the range of {self.name}", given, keys)
        if "choices" in given:
            return restore_range(given)
        if not {"min", "max"} <= set(given):
            raise UsageError(f"The range of {self.name} needs both min and max.")
        declared = range_state(self.search) if isinstance(self.search, RLParameter) else {}
        high = number(f"The max of {self.name}", given["max"])
        if declared.get("scale") != "horizon" or high >= 1:
            declared.pop("scale", None)
        try:
            return restore_range({**declared, **given})
        except UsageError as error:
            raise UsageError(f"{self.name}: {error}") from None

    def wide_range(self, value: float) -> RLParameter | Choice:
        """The valid part of `wide`, around `value`."""
        assert self.wide
        low, high = self.wide.around(value)
        scale = self.wide.scale if high < 1 else None
        return self.check_range(RLParameter(max(low, self.low), min(high, self.high), scale=scale))

    def is_range(self, given: object) -> bool:
        listed = isinstance(given, list | tuple) and not isinstance(self.default, list)
        return listed or isinstance(given, Mapping | RLParameter | Choice)

    def describe_valid(self) -> str:
        if self.kind is bool or self.words:
            return ", ".join(self.words or ("true", "false"))
        low = f"[{self.low:g}" if self.above is None else f"({self.above:g}"
        return f"{low}, {self.high:g}{')' if math.isinf(self.high) else ']'}"


class _Fraction(float):
    def __rfloordiv__(self, other: float) -> float:
        return int(super().__rfloordiv__(other))


class Ratio(Hyperparameter[float]):
    """A number by which a count can be divided to give a count: `range(steps // agent.ratio)`."""

    if not TYPE_CHECKING:

        def __get__(self, agent: object, owner: type) -> object:
            value = super().__get__(agent, owner)
            if agent is None:
                return value
            return int(value) if value.is_integer() else _Fraction(value)


def declared(algorithm: type) -> dict[str, Hyperparameter[Any]]:
    return {field.name: field for field in attributes(algorithm).values()}


def saved_values(algorithm: type, state: State) -> State:
    """A saved agent's hyperparameters, with any that have an `unsaved` value."""
    fields = declared(algorithm).items()
    unsaved = {name: field.unsaved for name, field in fields if field.unsaved is not None}
    return unsaved | state["hyperparameters"]


def spellings(algorithm: type) -> dict[str, str]:
    """From every name of a hyperparameter, in lower case, to its own."""
    return {name.lower(): field.name for name, field in attributes(algorithm).items()}


def by_own_names(algorithm: type, given: Mapping[str, T]) -> dict[str, T]:
    """`given`, with each hyperparameter under its own name. Any other key is refused."""
    fields, keys = attributes(algorithm), dict[str, str]()
    refuse_unknown(f"{getattr(algorithm, 'algo', '')} hyperparameter", given, fields)
    for key in given:
        if (first := keys.setdefault(fields[key].name, key)) != key:
            raise UsageError(f"{first} and {key} are one hyperparameter. Give one of them.")
    return {name: given[key] for name, key in keys.items()}


def attributes(algorithm: type) -> dict[str, Hyperparameter[Any]]:
    """The declarations, each under every name that it has."""
    every = {k: v for base in reversed(algorithm.__mro__) for k, v in vars(base).items()}
    return {name: value for name, value in every.items() if isinstance(value, Hyperparameter)}
