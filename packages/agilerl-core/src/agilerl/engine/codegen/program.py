"""Builds a list of steps from operations on values, and chooses the layout of each result."""

from collections.abc import Sequence

import torch
from torch import Tensor

from agilerl.engine.codegen.steps import SHARED_ELEMENTS, Call, Loop, Step
from agilerl.engine.codegen.values import (
    UNIT,
    Array,
    Buffer,
    Formula,
    Value,
    arrays_of,
    by_stride,
    fastest_axis,
    filled,
    identity,
    is_dense,
    literal,
    shaped,
    viewed,
    with_arrays,
)

_TRANSPOSES = {
    torch.float32: "transpose_floats",
    torch.uint8: "transpose_bytes",
    torch.bool: "transpose_bytes",
}


class Program:
    """An array never changes once something has read it, so equal values are computed once."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._known: dict[object, Array] = {}

    def input(self, position: int, example: Tensor) -> Array:
        like = torch.empty(example.shape, dtype=example.dtype)
        return Array(Buffer(like.nbytes, input=position), like)

    def constant(self, tensor: Tensor) -> Value:
        data = tensor.detach().clone(memory_format=torch.contiguous_format)
        first = data.flatten()[0].item() if data.numel() else 0
        if (data == first).all():
            return filled(first, data)
        return Array(Buffer(data.nbytes, data=data), data)

    def allocate(self, like: Tensor, inner: int = -1, order: Sequence[int] = ()) -> Array:
        """Scratch of this shape and type. In memory its axes are in `order`, with `inner` last."""
        axes = sorted(order or range(like.ndim), key=lambda axis: axis == inner % like.ndim)
        memory = torch.empty_permuted(like.shape, axes, dtype=like.dtype)
        return Array(Buffer(memory.nbytes), memory)

    def stored(self, value: Value, inner: int | None = None) -> Array:
        """`value` in memory, and contiguous along `inner` if that is given."""
        if isinstance(value, Array) and (inner is None or _runs_along(value.like, inner)):
            return value
        inner = fastest_axis(value) if inner is None else inner
        if (key := (identity(value), inner)) not in self._known:
            moved = self._transposed(value, inner) if isinstance(value, Array) else value
            if moved is value or not isinstance(moved, Array):
                moved = self.copy(value, inner, _layout(value))
            self._known[key] = moved
        return self._known[key]

    def contiguous(self, value: Value) -> Array:
        is_ready = isinstance(value, Array) and value.like.is_contiguous()
        return self.stored(value) if is_ready else self.copy(value)

    def copy(self, value: Value, inner: int = -1, order: Sequence[int] = ()) -> Array:
        result = self.allocate(value.like, inner, order)
        self.assign(result, value)
        return result

    def reshaped(self, value: Value, *shape: int) -> Value:
        if value.like.shape == shape:
            return value
        try:
            return viewed(value, lambda like: like.view(shape))
        except RuntimeError:  # its layout allows no such view
            keeps_batch = shape[:1] == value.like.shape[:1] and fastest_axis(value) == 0
            return self.copy(value, 0 if keeps_batch else -1).view(lambda like: like.view(shape))

    def assign(self, target: Array, value: Value) -> None:
        if target.like.numel():
            inner = fastest_axis(Formula("", [target, value], target.like))
            if _runs_along(target.like, inner):
                value = with_arrays(value, lambda array: self._transposed(array, inner))
            self.steps.append(Loop.of(target, value))

    def place(self, target: Array, value: Value) -> None:
        """`assign` to a part that nothing else writes. If it can, the value is computed there."""
        if isinstance(value, Array) and _can_move(value, target):
            value.buffer.within = target.buffer, target.address()[1]
        else:
            self.assign(target, value)

    def reduce(self, value: Value, axes: Sequence[int], combine: str, start: float) -> Array:
        """Fold `axes` down to length 1 with `combine`, a template of two operands."""
        if (key := (identity(value), *axes, combine)) not in self._known:
            shape, dtype, inner = value.like.shape, value.like.dtype, fastest_axis(value)
            kept = shaped([1 if axis in axes else size for axis, size in enumerate(shape)], dtype)
            result = self._known[key] = self.allocate(kept, inner)
            value = with_arrays(value, lambda array: self._transposed(array, inner))
            target = result.view(lambda like: like.expand(shape))
            self.steps.append(Loop.of(target, value, combine, literal(start, dtype)))
        return self._known[key]

    def _transposed(self, array: Array, inner: int) -> Array:
        """A copy that is contiguous along `inner`, if the kernel for that applies and pays."""
        like, kernel = array.like, _TRANSPOSES.get(array.like.dtype)
        if not kernel or _runs_along(like, inner) or not like.stride(inner):
            return array
        rows, first = like.shape[inner], like.select(inner, 0)
        if rows < UNIT // 2 or first.numel() < 4 or not is_dense(first):
            return array
        if (key := (identity(array), inner)) not in self._known:
            result = self._known[key] = self.allocate(like, inner, by_stride(like))
            units, parts = -(-first.numel() // UNIT), like.numel() // SHARED_ELEMENTS
            numbers = rows, first.numel(), like.stride(inner)
            self.steps.append(Call(kernel, [array], [result], [*numbers], units, parts))
        return self._known[key]


def _runs_along(like: Tensor, axis: int) -> bool:
    return not like.ndim or like.stride(axis) == 1 or like.shape[axis] == 1


def _layout(value: Value) -> list[int]:
    """The order of the axes in the first of its arrays that has them all."""
    whole = (array.like for array in arrays_of(value) if 0 not in array.like.stride())
    return next(map(by_stride, whole), [])


def _can_move(value: Array, target: Array) -> bool:
    buffer, like = value.buffer, value.like
    strides = zip(like.shape, like.stride(), target.like.stride(), strict=True)
    alike = all(size == 1 or own == wanted for size, own, wanted in strides)
    is_whole = like.nbytes == buffer.nbytes and is_dense(like)
    return buffer.is_scratch and not buffer.within and is_whole and alike
