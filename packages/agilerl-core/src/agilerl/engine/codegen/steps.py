"""The steps of a program: loops that are generated, and calls of kernels that exist already."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from agilerl.engine.codegen.values import (
    UNIT,
    Array,
    Formula,
    Value,
    arrays_of,
    by_stride,
    fastest_axis,
    viewed,
)

SHARED_ELEMENTS = 4096
"""The least that one thread's part of a step should touch. Handing it over takes about 0.3 µs."""

Table = NDArray[np.int32]


@dataclass(eq=False)
class Call:
    kernel: str | Callable[[Sequence[int]], None]
    """A name in the runtime, or a function of the arrays' addresses."""
    reads: list[Array]
    writes: list[Array]
    numbers: list[int | Table] = field(default_factory=list)
    """A table is passed as its address."""
    units: int = 1
    parts: int = 1
    """The most threads that it pays to share it among."""
    work: int = 0
    """About the number of multiply-adds."""
    may_round: bool = False
    """Whether it is a product that is faster in bfloat16."""


class Statement(NamedTuple):
    target: Array
    value: Value
    combine: str | None = None
    """For a reduction, a template of two operands. `target` then has stride 0 on its axes."""
    start: str = ""


@dataclass(eq=False)
class Loop:
    """Statements for each element of one shape, whose axes are in the order of the loops."""

    shape: tuple[int, ...]
    statements: list[Statement]
    split: int | None
    """The axis along which threads may share it."""

    @classmethod
    def of(cls, target: Array, value: Value, combine: str | None = None, start: str = "") -> "Loop":
        both = Formula("", [value] if combine else [target, value], value.like)
        inner, sizes = fastest_axis(both), value.like.shape
        main = max(arrays_of(both) or [target], key=Array.span).like
        order = [axis for axis in by_stride(main) if axis != inner] + [inner] * bool(sizes)
        shape = tuple(sizes[axis] for axis in order if sizes[axis] != 1)

        def arrange(like: Tensor) -> Tensor:
            return like.permute(order).squeeze()

        target = target.view(arrange)
        statement = Statement(target, viewed(value, arrange), combine, start)
        return cls(shape, [statement], _split_axis(target.like))

    @property
    def reads(self) -> list[Array]:
        return [array for statement in self.statements for array in arrays_of(statement.value)]

    @property
    def writes(self) -> list[Array]:
        return [statement.target for statement in self.statements]


Step = Call | Loop


def _split_axis(target: Tensor) -> int | None:
    """Never one that is reduced. The innermost is best, since products share that out too."""
    if target.numel() < 2 * SHARED_ELEMENTS:
        return None
    free = [axis for axis in range(target.ndim) if target.stride(axis)]
    if target.ndim <= 2 and target.stride(-1) and target.shape[-1] >= 8 * UNIT:
        return target.ndim - 1
    return free[0] if free else None
