"""The C++ of one fused loop.

Addresses and the outermost extent are arguments. So twin critics, targets and layers of other
widths share a kernel, and a change of width seldom needs the compiler.
"""

import math
from collections.abc import Container
from typing import NamedTuple

import torch

from agilerl.engine.codegen.steps import SHARED_ELEMENTS, Call, Loop, Statement
from agilerl.engine.codegen.values import C_TYPES, SUM, UNIT, Array, Buffer, Value


class Generated(NamedTuple):
    body: str
    call: Call
    """With all its arrays as `reads`, and no name for the kernel yet."""


def generate(loop: Loop, in_memory: Container[Buffer]) -> Generated:
    """Scratch buffers that are not `in_memory` become variables."""
    return _Writer(loop, in_memory).generated()


def _joined_axes(loop: Loop) -> list[list[int]]:
    """Runs of axes along which every array is one stretch of memory, each of which is one loop."""
    strides = {array.like.stride() for array in (*loop.reads, *loop.writes)}
    runs: list[list[int]] = []
    for axis in range(len(loop.shape)):
        joins = axis and all(s[axis - 1] == s[axis] * loop.shape[axis] for s in strides)
        if joins and not axis == loop.split == len(loop.shape) - 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs


class _Writer:
    def __init__(self, loop: Loop, in_memory: Container[Buffer]) -> None:
        self._loop, self._in_memory, self._runs = loop, in_memory, _joined_axes(loop)
        self._sizes = [math.prod(loop.shape[axis] for axis in run) for run in self._runs]
        self._depth = len(self._sizes)
        self._split = next((i for i, run in enumerate(self._runs) if loop.split in run), None)
        self._open = self._depth > 1 or math.prod(self._sizes) > 64 * UNIT
        """Whether the outermost extent is an argument."""
        self._pointers: dict[tuple[Buffer, int], tuple[str, Array]] = {}
        self._variables: dict[object, tuple[str, int]] = {}
        """Each with its level: the number of loops that it depends on."""
        self._lines: list[list[str]] = [[] for _ in range(self._depth + 1)]
        self._first: list[str] = []
        self._before, self._after, self._clauses = list[str](), list[str](), list[str]()
        self._lanes = self._split != self._depth - 1 and math.prod(self._sizes[-1:]) % UNIT == 0
        self._lanes &= any(self._along_inner(statement) for statement in loop.statements)
        """Whether sums along the innermost axis are kept as `UNIT` partial ones."""

    def generated(self) -> Generated:
        for statement in self._loop.statements:
            self._write(statement)
        body = self._lines[-1]
        for level in reversed(range(self._depth)):
            if level == self._depth - 1:
                body = [*self._before, *self._innermost(), "{", *body, "}", *self._after]
            else:
                body = [self._header(level), "{", *body, "}"]
            body = [*self._lines[level], *body]
        kinds = [(name, C_TYPES[array.like.dtype]) for name, array in self._pointers.values()]
        pointers = [f"{t}* const {name} = ({t}*)arrays[{i}];" for i, (name, t) in enumerate(kinds)]
        extent = ["const i64 extent = numbers[0];"] * self._open
        call = Call("", [array for _, array in self._pointers.values()], [], [*self._sizes[:1]])
        call.work = math.prod(self._sizes) * len(call.reads)
        if self._split is not None:
            call.units = -(-self._sizes[self._split] // self._unit(self._split))
            call.parts = math.prod(self._sizes) // SHARED_ELEMENTS
        return Generated("\n".join([*extent, *pointers, *self._first, *body]), call)

    def _unit(self, level: int) -> int:
        return UNIT if level == self._depth - 1 else 1

    def _header(self, level: int, index: str = "", step: int = 1) -> str:
        start, stop = "0", "extent" if self._open and not level else str(self._sizes[level])
        if level == self._split:
            unit = self._unit(level)
            start, stop = f"first * {unit}", f"least(last * {unit}, {stop})"
        index = index or f"i{level}"
        return f"for (i64 {index} = {start}; {index} < {stop}; {index} += {step})"

    def _innermost(self) -> list[str]:
        level = self._depth - 1
        if self._lanes:
            inner = f"for (i64 i{level} = block; i{level} < block + {UNIT}; i{level}++)"
            return [self._header(level, "block", UNIT), "#pragma omp simd", inner]
        if "" in self._clauses:  # no clause stands for a maximum that passes NaN on
            return [self._header(level)]
        return [" ".join(["#pragma omp simd", *self._clauses]), self._header(level)]

    def _strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.like.stride(run[-1]) for run in self._runs)

    def _along_inner(self, statement: Statement) -> bool:
        return bool(statement.combine) and self._strides(statement.target)[-1:] == (0,)

    def _element(self, array: Array) -> str:
        name, _ = self._pointers.setdefault(array.address(), (f"p{len(self._pointers)}", array))
        terms = [f"i{i} * {stride}" for i, stride in enumerate(self._strides(array)) if stride]
        return f"{name}[{' + '.join(terms) or 0}]"

    def _evaluate(self, value: Value) -> tuple[str, int]:
        """The variable that holds it, in the outermost loop that it can be in."""
        if isinstance(value, Array):
            strides = self._strides(value)
            if (key := (value.address(), strides)) in self._variables:
                return self._variables[key]
            level = max((i + 1 for i, stride in enumerate(strides) if stride), default=0)
            return self._define(key, self._element(value), value.like.dtype, level)
        operands = list(map(self._evaluate, value.operands))
        text = value.template.format(*(name for name, _ in operands))
        if (text, value.like.dtype) in self._variables:
            return self._variables[text, value.like.dtype]
        level = max((level for _, level in operands), default=0)
        return self._define((text, value.like.dtype), text, value.like.dtype, level)

    def _define(self, key: object, text: str, dtype: torch.dtype, level: int) -> tuple[str, int]:
        name = f"v{sum(map(len, self._lines))}"
        # As wide as a float, a truth value is the mask that a vector comparison gives.
        kind = "int" if dtype == torch.bool else C_TYPES[dtype]
        self._lines[level].append(f"const {kind} {name} = {text};")
        self._variables[key] = name, level
        return name, level

    def _write(self, statement: Statement) -> None:
        target, (result, level) = statement.target, self._evaluate(statement.value)
        if statement.combine:
            self._reduce(statement, statement.combine, result)
            return
        self._variables[target.address(), self._strides(target)] = result, level
        if (buffer := target.address()[0]) in self._in_memory or not buffer.is_scratch:
            self._lines[-1].append(f"{self._element(target)} = {result};")

    def _reduce(self, statement: Statement, combine: str, term: str) -> None:
        element, kind = self._element(statement.target), C_TYPES[statement.target.like.dtype]
        strides, total = self._strides(statement.target), f"total{len(self._first)}"
        kept = [self._header(level) for level, stride in enumerate(strides) if stride]
        self._first.append("\n".join([*kept, f"{element} = {statement.start};"]))
        if not self._along_inner(statement):
            self._lines[-1].append(f"{element} = {combine.format(element, term)};")
            return
        partial, whole = total, total
        if self._lanes:
            partial, each = (
                f"{total}[i{self._depth - 1} - block]",
                f"for (int j = 0; j < {UNIT}; j++)",
            )
            self._before.append(f"{kind} {total}[{UNIT}]; {each} {total}[j] = {statement.start};")
            if combine != SUM:
                self._after.append(f"{each} {element} = {combine.format(element, total + '[j]')};")
            whole = f"sum_of({total})" if combine == SUM else ""
        else:
            self._before.append(f"{kind} {total} = {statement.start};")
            self._clauses.append(f"reduction(+: {total})" if combine == SUM else "")
        self._lines[-1].append(f"{partial} = {combine.format(partial, term)};")
        if whole:
            self._after.append(f"{element} = {combine.format(element, whole)};")
