"""The ranges in which hyperparameters are searched."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from typing import Any

import numpy as np

from agilerl.errors import UsageError, number, unknown
from agilerl.protocols import Range

_DTYPES = {"float": float, "int": int, "array": np.ndarray}


@dataclass
class RLParameter:
    """A numeric range. A mutation multiplies the value by one of the factors, within the bounds.

    `dtype` is float, int or np.ndarray. `scale` says how first values are spread: "log" (the
    default above zero), "linear", or "horizon", which treats 1 - value as "log" does and suits a
    discount.
    """

    min: float
    max: float
    shrink_factor: float = 0.8
    grow_factor: float = 1.2
    dtype: type = float
    _: KW_ONLY
    scale: str | None = None

    def __post_init__(self) -> None:
        self.min, self.max = number("A range's min", self.min), number("A range's max", self.max)
        self.shrink_factor = number("shrink_factor", self.shrink_factor)
        self.grow_factor = number("grow_factor", self.grow_factor)
        self.scale = self.scale or ("log" if self.min > 0 else "linear")
        if self.dtype not in _DTYPES.values():
            raise UsageError(f"dtype must be float, int or np.ndarray, not {self.dtype!r}.")
        if self.scale not in ("log", "linear", "horizon"):
            raise unknown("scale", self.scale, ("log", "linear", "horizon"))
        if self.min > self.max:
            raise UsageError(f"A range's min ({self.min:g}) is above its max ({self.max:g}).")
        if not 0 < self.shrink_factor <= 1 <= self.grow_factor:
            raise UsageError("shrink_factor must be in (0, 1] and grow_factor at least 1.")
        if self.shrink_factor == self.grow_factor:
            raise UsageError("With both factors at 1, the value could never move.")
        if self.scale != "linear" and min(self._warp(self.min), self._warp(self.max)) <= 0:
            side = "above 0" if self.scale == "log" else "below 1"
            raise UsageError(f"A {self.scale} scale needs a range that lies {side}.")
        if self.dtype is int:
            if math.ceil(self.min) > self.max:
                raise UsageError(f"There is no whole number from {self.min:g} to {self.max:g}.")
            self.min, self.max = math.ceil(self.min), math.floor(self.max)

    def __contains__(self, value: float | list[float] | None) -> bool:
        elements = value if isinstance(value, list) else [value]
        return all(element is not None and self.min <= element <= self.max for element in elements)

    def at(self, quantile: float) -> float:
        """The value that lies this far, from 0 to 1, through the range."""
        reach = 0.499 if self.dtype is int else 0  # so that rounding favours no inner value
        low, high = self._warp(self.min - reach), self._warp(self.max + reach)
        if self.scale == "linear":
            return self._clipped(low + quantile * (high - low))
        return self._clipped(self._warp(low * (high / low) ** quantile))

    def perturb(self, value: Any, rng: np.random.Generator) -> Any:
        """Another value in the range, if it has one."""
        if np.ndim(value):
            return [self.perturb(element, rng) for element in value]
        factors = rng.permutation([self.shrink_factor, self.grow_factor]).tolist()
        stride = 1 if self.dtype is int else (self.max - self.min) / 10
        scaled = [self._warp(self._warp(value) * factor) for factor in factors]
        shifted = [value + np.sign(factor - 1) * stride for factor in factors]
        if self.dtype is int:  # a factor that rounding undoes still moves by one
            scaled = [a if round(a) != value else b for a, b in zip(scaled, shifted, strict=True)]
        # A factor can neither leave zero nor cross it.
        moves = shifted + scaled if self.min < 0 < self.max else scaled + shifted
        return next((new for new in map(self._clipped, moves) if new != value), value)

    def toward(self, value: float, upward: bool, fraction: float) -> float:
        """`value`, moved by this fraction of the way to one end, on the range's scale."""
        start, end = self._warp(self._clipped(value)), self._warp(self.max if upward else self.min)
        if self.scale == "linear":
            moved = start + float(f"{fraction * (end - start):.3g}")
        else:
            moved = float(f"{start * (end / start) ** fraction:.3g}")
        return self._clipped(round(self._warp(moved), 15))

    def _warp(self, value: float) -> float:
        return 1 - value if self.scale == "horizon" else value

    def _clipped(self, value: float) -> float:
        value = min(max(value, self.min), self.max)
        return round(value) if self.dtype is int else float(value)


@dataclass(frozen=True)
class Wide:
    """How far from its first value a hyperparameter may have to go, if that is wrong for a task.

    Those with one `effect`, such as "horizon", move together. `less` and `more` are the factors
    that weaken and strengthen the effect the most. On a "horizon" `scale` they apply to 1 - value.
    The range does not grow beyond `most`.
    """

    effect: str
    less: float
    more: float
    _: KW_ONLY
    scale: str | None = None
    most: float = math.inf

    @property
    def rises(self) -> bool:
        """Whether a larger value, if it is positive, means more of the effect."""
        return (self.more > self.less) != (self.scale == "horizon")

    def around(self, value: float) -> tuple[float, float]:
        is_horizon = self.scale == "horizon"
        ends = [1 - (1 - value) * f if is_horizon else value * f for f in (self.less, self.more)]
        low, high = sorted(float(f"{end:.6g}") + 0 for end in ends)
        return min(low, value), max(min(high, self.most), value)


@dataclass
class Choice:
    """A categorical range."""

    values: Sequence[Any]

    def __post_init__(self) -> None:
        if not isinstance(self.values, list | tuple) or not self.values:
            raise UsageError(f"choices must be a list of values, not {self.values!r}.")
        self.values = list(self.values)

    def __contains__(self, value: object) -> bool:
        return value in self.values

    def at(self, quantile: float) -> Any:
        """The value that lies this far, from 0 to 1, through the range."""
        return self.values[min(int(quantile * len(self.values)), len(self.values) - 1)]

    def perturb(self, value: object, rng: np.random.Generator) -> object:
        """Another value in the range, if it has one."""
        rest = [other for other in self.values if other != value] or [value]
        return rest[rng.integers(len(rest))]


class HyperparameterConfig(Mapping[str, Range]):
    """The hyperparameters that may evolve, by name. The others stay as they are."""

    def __init__(self, **ranges: RLParameter | Choice) -> None:
        for name, value in ranges.items():
            if not isinstance(value, RLParameter | Choice):
                raise UsageError(f"{name} must be an RLParameter or a Choice, not {value!r}.")
        self._ranges = ranges

    def __getitem__(self, name: str) -> RLParameter | Choice:
        return self._ranges[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._ranges)

    def __len__(self) -> int:
        return len(self._ranges)

    def __repr__(self) -> str:
        return f"HyperparameterConfig({', '.join(f'{k}={v}' for k, v in self.items())})"


def range_state(value: Range) -> dict[str, object]:
    if isinstance(value, Choice):
        return {"choices": list(value.values)}
    assert isinstance(value, RLParameter)
    return asdict(value) | {"dtype": next(k for k, v in _DTYPES.items() if v is value.dtype)}


def restore_range(state: Mapping[str, Any]) -> RLParameter | Choice:
    if "choices" in state:
        return Choice(state["choices"])
    dtype = state.get("dtype", "float")
    if dtype not in _DTYPES:
        raise unknown("dtype", dtype, _DTYPES)
    return RLParameter(**{**state, "dtype": _DTYPES[dtype]})
