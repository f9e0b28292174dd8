"""Straight-line C++ over strided arrays: fused elementwise loops, reductions and products."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "int",
    torch.int8: "signed char",
    torch.uint8: "flag",
    torch.bool: "flag",
}
SUM = "{0} + {1}"
_VECTOR = 8
_ALIGNMENT = 64


@dataclass(eq=False)
class Array:
    """Named memory, seen with the shape, strides and offset of `like`."""

    name: str
    like: Tensor


@dataclass(eq=False)
class Formula:
    """An elementwise expression that is not computed yet. Its operands have its own shape."""

    template: str
    operands: list["Array | Formula"]
    like: Tensor


Value = Array | Formula


def literal(value: float, dtype: torch.dtype) -> str:
    if dtype.is_floating_point:
        text = "NAN" if math.isnan(value) else repr(float(value)).replace("inf", "INF")
    else:
        text = f"{int(value)}LL"
    return f"({C_TYPES[dtype]})({text})"


def shaped(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty((), dtype=dtype).expand(tuple(shape))


def viewed(value: Value, view: Callable[[Tensor], Tensor]) -> Value:
    """A view of a formula is that formula over views of its arrays. Nothing is copied."""
    if isinstance(value, Array):
        return Array(value.name, view(value.like))
    operands = [viewed(operand, view) for operand in value.operands]
    return Formula(value.template, operands, view(value.like))


def _arrays(value: Value) -> list[Array]:
    return [value] if isinstance(value, Array) else [a for v in value.operands for a in _arrays(v)]


class Program:
    def __init__(self) -> None:
        self._declarations: list[str] = []
        self._statements: list[str] = []
        self._scratch: dict[str, Tensor] = {}
        self._copies: dict[object, Array] = {}

    def input(self, position: int, example: Tensor) -> Array:
        kind = C_TYPES[example.dtype]
        self._declarations.append(f"{kind}* const in{position} = ({kind}*)inputs[{position}];")
        return Array(f"in{position}", torch.empty(example.shape, dtype=example.dtype))

    def constant(self, tensor: Tensor) -> Value:
        values = [literal(value, tensor.dtype) for value in tensor.flatten().tolist()]
        if len(set(values)) == 1:
            return Formula(values[0], [], shaped(tensor.shape, tensor.dtype))
        name, kind = f"constant{len(self._declarations)}", C_TYPES[tensor.dtype]
        self._declarations.append(f"static const {kind} {name}[] = {{{', '.join(values)}}};")
        return Array(name, torch.empty(tensor.shape, dtype=tensor.dtype))

    def allocate(self, like: Tensor, inner: int = -1) -> Array:
        """Scratch memory of this shape and type, contiguous along the axis `inner`."""
        name = f"tmp{len(self._scratch)}"
        if like.ndim:
            memory = torch.empty(like.movedim(inner, -1).shape, dtype=like.dtype).movedim(-1, inner)
        else:
            memory = torch.empty((), dtype=like.dtype)
        self._scratch[name] = memory
        return Array(name, memory)

    def stored(self, value: Value, inner: int | None = None) -> Array:
        """`value` in memory, and contiguous along `inner` if that is given."""
        if isinstance(value, Formula):
            return self.copy(value, _fastest_axis(value) if inner is None else inner)
        like = value.like
        if inner is None or like.stride(inner) == 1 or like.shape[inner] == 1:
            return value
        key = (value.name, like.shape, like.stride(), like.storage_offset(), inner)
        if key not in self._copies:
            self._copies[key] = self.copy(value, inner)
        return self._copies[key]

    def copy(self, value: Value, inner: int = -1) -> Array:
        result, like = self.allocate(value.like, inner), value.like
        blocks = (
            like.ndim == 2 and like.dtype == torch.float32 and not any(n % 4 for n in like.shape)
        )
        if isinstance(value, Array) and blocks and like.stride(across := 1 - inner % 2) == 1:
            sizes = like.shape[inner], like.shape[across], like.stride(inner)
            self._call("transpose", [*sizes, result.like.stride(across)], value, result)
        else:
            self.assign(result, value)
        return result

    def reshaped(self, value: Value, *shape: int) -> Value:
        try:
            return viewed(value, lambda like: like.view(shape))
        except RuntimeError:  # its layout allows no such view
            return viewed(self.copy(value), lambda like: like.view(shape))

    def _call(self, kernel: str, sizes: Sequence[int], *arrays: Array) -> None:
        addresses = (f"{array.name} + {array.like.storage_offset()}" for array in arrays)
        self._statements.append(f"{kernel}<{', '.join(map(str, sizes))}>({', '.join(addresses)});")

    def assign(self, target: Array, value: Value) -> None:
        lines, result = _evaluate(value)
        body = f"{lines} {_element(target)} = {result};"
        inner = _fastest_axis(Formula("", [target, value], target.like))
        self._statements.append(_loops(target.like.shape, inner, body, "simd"))

    def reduce(self, value: Value, axes: Sequence[int], combine: str, start: float) -> Array:
        """Fold `axes` down to length 1 with `combine`, a template of two operands."""
        shape, dtype, inner = value.like.shape, value.like.dtype, _fastest_axis(value)
        kept = shaped([1 if axis in axes else size for axis, size in enumerate(shape)], dtype)
        result = self.allocate(kept, inner)
        self.assign(result, Formula(literal(start, dtype), [], kept))
        lines, term = _evaluate(value)
        total = _element(result)
        if inner in axes:
            clause = "simd reduction(+: total)" if combine == SUM else None
            only = [size if axis == inner else 1 for axis, size in enumerate(shape)]
            run = _loops(only, inner, f"{lines} total = {combine.format('total', term)};", clause)
            body = f"{C_TYPES[dtype]} total = {total};\n{run}\n{total} = total;"
            rest = [1 if axis == inner else size for axis, size in enumerate(shape)]
            self._statements.append(_loops(rest, inner, body, None))
        else:
            body = f"{lines} {total} = {combine.format(total, term)};"
            self._statements.append(_loops(shape, inner, body, "simd"))
        return result

    def matmul(self, a: Value, b: Value) -> Value:
        """The kernel vectorises along the result's rows, so this may compute the transpose."""
        left, right = self.stored(a), self.stored(b)
        if right.like.shape[1] == 1 and left.like.stride(1) == 1:  # a dot product for each row
            column = Array(right.name, right.like.T.expand(left.like.shape))
            return self.reduce(Formula("{0} * {1}", [left, column], left.like), [1], SUM, 0)
        flipped = [Array(operand.name, operand.like.T) for operand in (right, left)]
        # Only for a clear gain, since the loops that follow are faster if layouts agree.
        flip = _cost(*flipped) < 0.7 * _cost(left, right)
        left, right = flipped if flip else (left, right)
        right = self.stored(right, inner=1)
        (m, k), n = left.like.shape, right.like.shape[1]
        result = self.allocate(shaped((m, n), torch.float32))
        strides = *left.like.stride(), right.like.stride(0), result.like.stride(0)
        self._call("matmul", [m, n, k, *strides], left, right, result)
        return Array(result.name, result.like.T) if flip else result

    def source(self) -> tuple[str, int]:
        """A function's body, and the bytes of scratch memory that it needs."""
        offsets, size = self._share_scratch()
        declarations = list(self._declarations)
        for name, offset in offsets.items():
            kind = C_TYPES[self._scratch[name].dtype]
            declarations.append(f"{kind}* const {name} = ({kind}*)(scratch + {offset});")
        return "\n".join([*declarations, *self._statements]), size

    def _share_scratch(self) -> tuple[dict[str, int], int]:
        """Reuse the memory of arrays that are done with, so that an update stays in cache."""
        uses = [dict.fromkeys(re.findall(r"\btmp\d+", text)) for text in self._statements]
        last_use = {name: position for position, names in enumerate(uses) for name in names}
        offsets: dict[str, int] = {}
        free: dict[int, list[int]] = {}
        end = 0
        for position, names in enumerate(uses):
            sizes = {n: -(-self._scratch[n].nbytes // _ALIGNMENT) * _ALIGNMENT for n in names}
            for name in (name for name in names if name not in offsets):
                if free.get(sizes[name]):
                    offsets[name] = free[sizes[name]].pop()
                else:
                    offsets[name], end = end, end + sizes[name] + _ALIGNMENT
            for name in (name for name in names if last_use[name] == position):
                free.setdefault(sizes[name], []).append(offsets[name])
        return offsets, end


def _cost(left: Array, right: Array) -> float:
    """Roughly, in cycles: the multiply-adds, and any copy that makes `right`'s rows contiguous."""
    (m, k), n = left.like.shape, right.like.shape[1]
    vectors = n // _VECTOR + (n % _VECTOR).bit_count()
    return m * k * vectors / 2 + (0 if right.like.stride(1) == 1 else k * n / 2)


def _fastest_axis(value: Value) -> int:
    """The axis for the innermost loop: long enough to vectorise, and seldom strided."""
    arrays, shape = _arrays(value), value.like.shape

    def merit(axis: int) -> tuple[int, ...]:
        strided = sum(array.like.stride(axis) > 1 for array in arrays)
        return min(shape[axis], 2 * _VECTOR), -strided, shape[axis], axis

    return max(range(len(shape)), key=merit, default=-1)


def _element(array: Array) -> str:
    steps = enumerate(zip(array.like.shape, array.like.stride(), strict=True))
    terms = [f"i{axis} * {stride}" for axis, (size, stride) in steps if size > 1 and stride]
    return f"{array.name}[{' + '.join([str(array.like.storage_offset()), *terms])}]"


def _evaluate(value: Value) -> tuple[str, str]:
    """Statements for one element, and the variable that holds it. None has a branch or a jump."""
    lines: list[str] = []

    def visit(node: Value) -> str:
        if isinstance(node, Array):
            text = _element(node)
        else:
            text = node.template.format(*map(visit, node.operands))
        # As wide as a float, a truth value is the mask that a vector comparison gives.
        kind = "int" if node.like.dtype == torch.bool else C_TYPES[node.like.dtype]
        lines.append(f"const {kind} v{len(lines)} = {text};")
        return f"v{len(lines) - 1}"

    result = visit(value)
    return " ".join(lines), result


def _loops(shape: Sequence[int], inner: int, body: str, clause: str | None) -> str:
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    lines = []
    for axis in sorted(axes, key=lambda axis: axis == inner):
        if axis == inner and clause:
            lines.append(f"#pragma omp {clause}")
        lines.append(f"for (i64 i{axis} = 0; i{axis} < {shape[axis]}; i{axis}++)")
    return "\n".join([*lines, f"{{ {body} }}"])
