"""Matrix products and convolutions, as calls of the one kernel in `cpp/products.h`."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from agilerl.engine.codegen.program import Program
from agilerl.engine.codegen.steps import SHARED_ELEMENTS, Call, Table
from agilerl.engine.codegen.values import SUM, UNIT, Array, Formula, Value, filled, shaped, viewed

_SHARED_WORK = 200_000
"""The least multiply-adds in one thread's part of a product."""


class _Matrix(NamedTuple):
    """An array whose first `row_axes` axes count the rows, and whose others count the columns."""

    array: Array
    row_axes: int = 1

    def tables(self) -> tuple[Table, Table]:
        axes = tuple(zip(self.array.like.shape, self.array.like.stride(), strict=True))
        if self.array.span() >= 2**33:
            raise NotImplementedError("an array is too large for 32-bit offsets")
        return _places(axes[: self.row_axes]), _places(axes[self.row_axes :])


@functools.lru_cache(256)
def _places(axes: tuple[tuple[int, int], ...]) -> Table:
    """[entries, 2]: each one's offset, and how many consecutive offsets there are from it on."""
    offsets = np.zeros(1, np.int64)
    for size, stride in axes:
        offsets = (offsets[:, None] + np.arange(size) * stride).ravel()
    positions = np.arange(len(offsets))
    ends = np.flatnonzero(np.append(np.diff(offsets) != 1, True))
    runs = ends[np.searchsorted(ends, positions)] - positions + 1
    return np.stack([offsets, runs], 1).astype(np.int32)


def _product(program: Program, a: Array, b: _Matrix, c: _Matrix, overlapping: int = 0) -> None:
    """With `overlapping`, it adds to `c`, whose rows share memory in groups of that many."""
    tables = *b.tables(), *c.tables()
    (m, k), n = a.like.shape, len(tables[1])
    # Threads that share out rows all pack the whole of b.
    unit_rows = overlapping or int(n < 8 * UNIT and n < m)
    units = m // unit_rows if unit_rows else -(-n // UNIT)
    parts = max(m * n * k // _SHARED_WORK, max(m, k) * n // SHARED_ELEMENTS)
    numbers: list[int | Table] = [m, n, k, *a.like.stride(), *tables, overlapping, unit_rows]
    reads = [a, b.array, *[c.array] * bool(overlapping)]
    may_round = min(m, n, k) >= 64 and m * n * k >= 128**3 and 1 in a.like.stride()
    call = Call("product", reads, [c.array], numbers, units, parts, m * n * k, may_round)
    program.steps.append(call)


def matmul(program: Program, a: Value, b: Value) -> Value:
    """The kernel vectorises along the result's rows, so this may compute the transpose."""
    left, right = program.stored(a), program.stored(b)
    (m, k), n = left.like.shape, right.like.shape[1]
    if k <= 1:
        operands = [viewed(x, lambda like: like.expand(m, n)) for x in (left, right) if k]
        return Formula("{0} * {1}" if k else "0", operands, shaped((m, n), torch.float32))
    flipped = right.view(torch.t), left.view(torch.t)
    # Only for a clear gain, since the loops that follow are faster if layouts agree.
    flip = _cost(*flipped) < 0.7 * _cost(left, right)
    left, right = flipped if flip else (left, right)
    if right.like.shape[1] == 1 and left.like.stride(1) == 1:  # a dot product for each row
        column = program.stored(right, 0).view(lambda like: like.T.expand(left.like.shape))
        result = program.reduce(Formula("{0} * {1}", [left, column], left.like), [1], SUM, 0)
    else:
        result = program.allocate(shaped((len(left.like), right.like.shape[1]), torch.float32))
        _product(program, left, _Matrix(right), _Matrix(result))
    return result.view(torch.t) if flip else result


def _cost(left: Array, right: Array) -> float:
    """Roughly, in cycles: the multiply-adds, and packing `right`, which is slower if transposed."""
    (m, k), n = left.like.shape, right.like.shape[1]
    if n == 1 and left.like.stride(1) == 1:
        return m * (k / UNIT + 4)
    return k * -(-n // UNIT) * (m / 2 + (1 if right.like.stride(1) == 1 else 3))


class Convolution:
    """Of `x`, [batch, channels, *image], by `weight`. In memory the batch is innermost."""

    def __init__(
        self,
        program: Program,
        x: Value,
        weight: Value,
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        transposed: bool,
        output_padding: Sequence[int],
        groups: int,
    ) -> None:
        too_wide = math.prod(weight.like.shape[2:]) > 512  # for one block of the product
        if transposed or too_wide or groups != 1 or x.like.dtype != torch.float32:
            raise NotImplementedError
        self._program, self._x, self._kernel = program, x, weight.like.shape
        self._axes = x.like.ndim - 2
        self._stride, self._padding, self._dilation = (
            list(values) * (self._axes // len(values)) for values in (stride, padding, dilation)
        )
        self._weight = program.stored(program.reshaped(weight, len(weight.like), -1))

    def forward(self, bias: Value | None, result: Tensor) -> Value:
        y = self._program.allocate(result, inner=0)
        by_channel = y.view(lambda like: like.movedim(0, -1))
        _product(self._program, self._weight, self._patches(self._input()), _Matrix(by_channel))
        if bias is None:
            return y
        shift = viewed(bias, lambda like: like.view(-1, *[1] * self._axes).expand(result.shape))
        return Formula(SUM, [y, shift], y.like)

    def backward(self, gradient: Value, wanted: Sequence[bool]) -> list[Value | None]:
        """The gradients of `x`, the weight and the bias."""
        program, results = self._program, list[Value | None]([None] * 3)
        gradient = viewed(program.stored(gradient, inner=0), lambda like: like.movedim(0, -1))
        rows = program.stored(program.reshaped(gradient, self._kernel[0], -1))  # [outputs, n]
        if wanted[2]:
            results[2] = program.reshaped(program.reduce(rows, [1], SUM, 0), -1)
        if wanted[1]:
            patches, axes = self._patches(self._input())
            order = [*range(axes, patches.like.ndim), *range(axes)]
            by_pixel = _Matrix(patches.view(lambda like: like.permute(order)), axes)
            results[1] = weight = program.allocate(shaped(self._kernel, torch.float32))
            _product(program, rows, by_pixel, _Matrix(weight))
        if wanted[0]:
            whole, results[0] = self._canvas()
            weights, area = self._weight.view(torch.t), math.prod(self._kernel[2:])
            _product(program, weights, _Matrix(rows), self._patches(whole), overlapping=area)
        return results

    def _input(self) -> Array:
        if not any(self._padding):
            return self._program.stored(self._x, inner=0)
        whole, inner = self._canvas()
        self._program.assign(inner, self._x)
        return whole

    def _patches(self, images: Array) -> _Matrix:
        """[channels, *kernel] by [*pixels, batch], as a view."""
        like, (batch, channel, *strides) = images.like, images.like.stride()
        kernel, reach = self._kernel[2:], np.multiply(self._dilation, self._kernel[2:])
        pixels = (like.shape[2:] - reach + self._dilation - 1) // self._stride + 1
        shape = [like.shape[1], *kernel, *pixels, len(like)]
        steps = [channel, *np.multiply(strides, self._dilation)]
        steps += [*np.multiply(strides, self._stride), batch]
        return _Matrix(Array(images.buffer, like.as_strided(shape, steps)), 1 + self._axes)

    def _canvas(self) -> tuple[Array, Array]:
        """Zeros the size of the padded `x`, and the part that `x` itself covers."""
        shape, margins = self._x.like.shape, [0, 0, *self._padding]
        padded = [size + 2 * margin for size, margin in zip(shape, margins, strict=True)]
        whole = self._program.copy(filled(0, shaped(padded, torch.float32)), inner=0)
        inner = tuple(slice(m, m + size) for size, m in zip(shape, margins, strict=True))
        return whole, whole.view(lambda like: like[inner])
