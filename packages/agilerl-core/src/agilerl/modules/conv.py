"""A convolution whose kernel can grow, and the sizes that suit an image."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from agilerl.errors import UsageError, integer
from agilerl.modules.base import _crop, _extend
from agilerl.modules.layers import Dense


class Conv(Dense):
    """`window` is the kernel's starting size, which fixes the size of the output.

    A kernel grows down and to the right, over zeros put there. `margin` zeros go all round.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rng: np.random.Generator,
        eps: float | None = None,
        residual: bool = False,
        *,
        kernel: int,
        stride: int = 1,
        window: int | None = None,
        margin: int = 0,
    ) -> None:
        super().__init__(inputs, outputs, rng, eps, residual, kernel=(kernel, kernel))
        self.stride, self.window, self.margin = stride, window or kernel, margin

    @property
    def kernel(self) -> int:
        return self.weight.shape[-1]

    def output_size(self, size: Sequence[int]) -> list[int]:
        return [(side + 2 * self.margin - self.window) // self.stride + 1 for side in size]

    def forward(self, x: Tensor, noise: None = None) -> Tensor:  # type: ignore[override]
        x = convolve(x, self.weight, self.bias, self.window, self.stride, self.margin)
        return x if self.eps is None else self.normalise(x.movedim(-3, -1)).movedim(-1, -3)

    def resize_kernel(self, kernel: int) -> None:
        for dim in (2, 3):
            shape = list(self.weight.shape)
            if kernel < shape[dim]:
                _crop(self, "weight", dim, torch.arange(kernel, device=self.weight.device))
            else:
                shape[dim] = kernel - shape[dim]
                _extend(self, "weight", dim, torch.zeros(shape))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel {self.kernel}, stride {self.stride}"


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor, window: int, stride: int, margin: int
) -> Tensor:
    if grown := weight.shape[-1] - window:
        x = functional.pad(x, (0, grown, 0, grown))
    return functional.conv2d(x, weight, bias, stride, margin)


def image_shape(given: Any) -> list[int]:
    if not isinstance(given, list | tuple) or len(given) != 3:
        raise UsageError(f"input_shape must be [channels, height, width], not {given!r}.")
    return [integer("input_shape", size) for size in given]


def images(x: Tensor, shape: list[int]) -> Tensor:
    """A checked batch. Channels-last memory speeds up convolutions only on large images."""
    if list(x.shape[-3:]) != shape or x.ndim > 4:
        raise UsageError(f"Expected a batch of images of shape {shape}, not {list(x.shape)}.")
    x = x if x.ndim == 4 else x[None]
    large = shape[1] * shape[2] > 16 * 16
    return x.contiguous(memory_format=torch.channels_last if large else torch.contiguous_format)


def default_cnn(input_shape: Sequence[int]) -> dict[str, list[int]]:
    """The network of Mnih et al. 2015 for 64 to 127 pixels, and its like for other sizes."""
    side = min(image_shape(input_shape)[1:])
    if side >= 128:
        layers = [(32, 8, 4), (64, 4, 2), (64, 3, 2), (64, 3, 1)]
    elif side >= 64:
        layers = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
    elif side >= 32:
        layers = [(16, 4, 2), (32, 4, 2), (32, 3, 2)]
    elif side >= 12:
        layers = [(16, 4, 2), (32, 3, 1 if side < 20 else 2)]
    else:
        layers = [(16, min(3, side), 1)]
    columns = map(list, zip(*layers, strict=True))
    return dict(zip(("channel_size", "kernel_size", "stride_size"), columns, strict=True))
