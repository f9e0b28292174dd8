"""Two-dimensional convolutions as matrix products over patches, with the batch innermost."""

import itertools
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

from agilerl.engine.codegen.program import SUM, Array, Formula, Program, Value, shaped, viewed


class Convolution:
    """Of `x`, [batch, channels, height, width], by `weight`, as torch's operators take them."""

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
        if x.like.ndim != 4 or set(dilation) != {1} or transposed or groups != 1:
            raise NotImplementedError("only plain two-dimensional convolutions have a translation")
        self._program, self._x, self._stride, self._padding = program, x, stride, padding
        self._weight = program.reshaped(weight, len(weight.like), -1)
        self._kernel = weight.like.shape

    def forward(self, bias: Value | None, result: Tensor) -> Value:
        batch, *image = result.shape
        y = self._program.reshaped(
            self._program.matmul(self._weight, self._patches()), *image, batch
        )
        if bias is not None:
            shift = viewed(bias, lambda like: like[:, None, None, None].expand(y.like.shape))
            y = Formula(SUM, [y, shift], y.like)
        return viewed(y, lambda like: like.permute(3, 0, 1, 2))

    def backward(self, gradient: Value, wanted: Sequence[bool]) -> list[Value | None]:
        """The gradients of `x`, the weight and the bias."""
        program, results = self._program, list[Value | None]([None] * 3)
        gradient = viewed(program.stored(gradient, inner=0), lambda like: like.permute(1, 2, 3, 0))
        rows = program.reshaped(gradient, self._kernel[0], -1)  # [outputs, pixels * batch]
        if wanted[0]:
            results[0] = self._spread(program.matmul(viewed(self._weight, torch.t), rows))
        if wanted[1]:
            product = program.matmul(rows, viewed(self._patches(), torch.t))
            results[1] = program.reshaped(product, *self._kernel)
        if wanted[2]:
            results[2] = program.reshaped(program.reduce(rows, [1], SUM, 0), -1)
        return results

    def _patches(self) -> Value:
        """[channels * kernel, pixels * batch]."""
        if any(self._padding):
            whole, inner = self._canvas()
            self._program.assign(inner, self._x)
        else:
            whole = self._program.stored(self._x, inner=0)
        patches = self._program.copy(viewed(whole, self._windows))
        return self._program.reshaped(patches, self._weight.like.shape[1], -1)

    def _spread(self, patches: Value) -> Value:
        """Add each patch to where it came from. At one kernel position, none overlap."""
        whole, inner = self._canvas()
        windows = self._windows(whole.like)
        patches = self._program.reshaped(patches, *windows.shape)
        for row, column in itertools.product(*map(range, self._kernel[2:])):
            target = Array(whole.name, windows[:, row, column])
            part = viewed(patches, operator.itemgetter((slice(None), row, column)))
            self._program.assign(target, Formula(SUM, [target, part], target.like))
        return inner

    def _windows(self, like: Tensor) -> Tensor:
        """[channels, kernel rows, kernel columns, rows, columns, batch]."""
        like = like.unfold(2, self._kernel[2], self._stride[0])
        return like.unfold(3, self._kernel[3], self._stride[-1]).permute(1, 4, 5, 2, 3, 0)

    def _canvas(self) -> tuple[Array, Array]:
        """Zeros the size of the padded `x`, and the part that `x` itself covers."""
        batch, channels, height, width = self._x.like.shape
        top, left = self._padding[0], self._padding[-1]
        like = shaped((batch, channels, height + 2 * top, width + 2 * left), torch.float32)
        whole = self._program.copy(Formula("0", [], like), inner=0)
        return whole, Array(whole.name, whole.like[:, :, top : top + height, left : left + width])
