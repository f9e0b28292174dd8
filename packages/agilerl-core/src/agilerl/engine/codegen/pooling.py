"""Rewrites of two-dimensional pooling, as reductions over windows that are views."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

Sizes = Sequence[int]


class _Windows(NamedTuple):
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]

    @classmethod
    def of(cls, kernel: Sizes, stride: Sizes, padding: Sizes) -> "_Windows":
        return cls(*((sizes[0], sizes[-1]) for sizes in (kernel, stride or kernel, padding)))

    def view(self, x: Tensor, outside: float) -> Tensor:
        """[..., height, width] to [..., rows, columns, kernel height, kernel width]."""
        top, left = self.padding
        x = functional.pad(x, (left, left, top, top), value=outside) if top or left else x
        for axis, (size, step) in enumerate(zip(self.kernel, self.stride, strict=True), x.ndim - 2):
            x = x.unfold(axis, size, step)
        return x

    def spread(self, windows: Tensor, x: Tensor) -> Tensor:
        """The transpose of `view`."""
        (top, left), (*batch, height, width) = self.padding, x.shape
        shapes = [*batch, height + 2 * top, width + 2 * left], [*windows.shape[:-1]]
        shapes[1][-2] = width + 2 * left
        for axis in (1, 0):
            along = len(batch) + axis, self.kernel[axis], self.stride[axis]
            windows = torch.ops.aten.unfold_backward(windows, shapes[axis], *along)
        return windows[..., top : top + height, left : left + width]

    def positions(self, x: Tensor) -> Tensor:
        """The flat index in `x` of each window's entries. Those of padding are too large."""
        count = x.shape[-2] * x.shape[-1]
        return self.view(torch.arange(count, dtype=torch.int32).view(x.shape[-2:]), count)


def max_pool(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> tuple[Tensor, Tensor]:
    """As in torch, the first of equal entries wins."""
    if ceil_mode or set(dilation) != {1}:
        return NotImplemented
    windows = _Windows.of(kernel, stride, padding)
    values = windows.view(x, -torch.inf)
    largest = values.amax((-2, -1))
    at_top = (values == largest[..., None, None]) | (values != values)
    return largest, torch.where(at_top, windows.positions(x), 2**31 - 1).amin((-2, -1)).long()


def max_pool_backward(
    gradient: Tensor,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    ceil_mode: bool,
    indices: Tensor,
) -> Tensor:
    if ceil_mode or set(dilation) != {1}:
        return NotImplemented
    windows = _Windows.of(kernel, stride, padding)
    chosen = indices.int()[..., None, None] == windows.positions(x)
    return windows.spread(torch.where(chosen, gradient[..., None, None], 0), x)


def _counts(windows: _Windows, x: Tensor, counts_padding: bool, divisor: int | None) -> Tensor:
    ones = windows.view(torch.ones(x.shape[-2:]), counts_padding)
    return ones.sum((-2, -1)) if divisor is None else torch.tensor(divisor)


def average_pool(
    x: Tensor,
    kernel: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Tensor:
    if ceil_mode:
        return NotImplemented
    windows = _Windows.of(kernel, stride, padding)
    return windows.view(x, 0).sum((-2, -1)) / _counts(windows, x, counts_padding, divisor)


def average_pool_backward(
    gradient: Tensor,
    x: Tensor,
    kernel: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Tensor:
    if ceil_mode:
        return NotImplemented
    windows = _Windows.of(kernel, stride, padding)
    shares = (gradient / _counts(windows, x, counts_padding, divisor))[..., None, None]
    return windows.spread(shares.expand(*gradient.shape, *windows.kernel), x)


def _even_kernel(x: Tensor, output: Sizes) -> Sizes | None:
    (rows, extra_rows), (columns, extra_columns) = map(divmod, x.shape[-2:], output)
    return None if extra_rows or extra_columns else (rows, columns)


def adaptive_pool(x: Tensor, output: Sizes) -> Tensor:
    return average_pool(x, kernel) if (kernel := _even_kernel(x, output)) else NotImplemented


def adaptive_pool_backward(gradient: Tensor, x: Tensor) -> Tensor:
    if (kernel := _even_kernel(x, gradient.shape[-2:])) is None:
        return NotImplemented
    return average_pool_backward(gradient, x, kernel, (), (0,), False, True, None)
