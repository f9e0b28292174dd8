"""What a program computes with: strided arrays, and formulas over them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

C_TYPES = {
    torch.float32: "float",
    torch.float64: "double",
    torch.int64: "i64",
    torch.int32: "int",
    torch.int16: "short",
    torch.int8: "signed char",
    torch.uint8: "flag",
    torch.bool: "flag",
}
SUM = "{0} + {1}"
UNIT = 16
"""The columns or elements in a unit of work, as in `kernel.h`."""


@dataclass(eq=False)
class Buffer:
    """Memory. It is scratch, unless it is an `input`, or `data` that the program holds."""

    nbytes: int
    input: int | None = None
    data: Tensor | None = None
    within: "tuple[Buffer, int] | None" = None
    """The larger buffer of which it has become a part, and at which byte."""

    @property
    def is_scratch(self) -> bool:
        return self.input is None and self.data is None


@dataclass(eq=False)
class Array:
    """A buffer, seen with the shape, strides and offset of `like`."""

    buffer: Buffer
    like: Tensor

    def view(self, view: Callable[[Tensor], Tensor]) -> "Array":
        return Array(self.buffer, view(self.like))

    def address(self) -> tuple[Buffer, int]:
        """The outermost buffer, and the first element's byte in it."""
        buffer, start = self.buffer, int(self.like.storage_offset()) * self.like.itemsize
        while buffer.within:
            buffer, offset = buffer.within
            start += offset
        return buffer, start

    def span(self) -> int:
        """Bytes from the first element to the end of the last."""
        steps = zip(self.like.shape, self.like.stride(), strict=True)
        return (1 + sum((size - 1) * stride for size, stride in steps)) * self.like.itemsize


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


def filled(value: float, like: Tensor) -> Formula:
    return Formula(literal(value, like.dtype), [], shaped(like.shape, like.dtype))


def viewed(value: Value, view: Callable[[Tensor], Tensor]) -> Value:
    """A view of a formula is that formula over views of its arrays. Nothing is copied."""
    if isinstance(value, Array):
        return value.view(view)
    operands = [viewed(operand, view) for operand in value.operands]
    return Formula(value.template, operands, view(value.like))


def with_arrays(value: Value, replace: Callable[[Array], Value]) -> Value:
    if isinstance(value, Array):
        return replace(value)
    operands = [with_arrays(operand, replace) for operand in value.operands]
    return Formula(value.template, operands, value.like)


def arrays_of(value: Value) -> list[Array]:
    if isinstance(value, Array):
        return [value]
    return [array for operand in value.operands for array in arrays_of(operand)]


def identity(value: Value) -> object:
    """Equal for two values that compute the same."""
    like = value.like
    if isinstance(value, Array):
        return value.buffer, like.shape, like.stride(), like.storage_offset()
    return value.template, like.shape, like.dtype, *map(identity, value.operands)


def is_dense(like: Tensor) -> bool:
    """Whether it is contiguous in some order of its axes."""
    return like.permute(by_stride(like)).is_contiguous()


def by_stride(like: Tensor) -> list[int]:
    """The axes, from the outermost in memory to the innermost."""
    return sorted(range(like.ndim), key=like.stride().__getitem__, reverse=True)


def fastest_axis(value: Value) -> int:
    """The axis for the innermost loop: long enough to vectorise, and seldom strided."""
    arrays, shape = arrays_of(value), value.like.shape

    def merit(axis: int) -> tuple[int, ...]:
        strided = sum(array.like.stride(axis) > 1 for array in arrays)
        return min(shape[axis], 2 * UNIT), -strided, shape[axis], axis

    return max(range(len(shape)), key=merit, default=-1)
