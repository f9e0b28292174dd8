"""A residual convolutional network with no normalisation, as in IMPALA."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.errors import UsageError, integer
from agilerl.modules.base import Keywords, mutation
from agilerl.modules.block import MAX_DEPTH, MAX_WIDTH, bounds
from agilerl.modules.cnn import image_batch, image_shape
from agilerl.modules.init import generator
from agilerl.modules.layers import Conv, Dense
from agilerl.modules.residual import Residual, ResidualNetwork
from agilerl.plugins.translation import translated
from agilerl.protocols import State

__all__ = ["EvolvableResNet"]


class EvolvableResNet(ResidualNetwork):
    """A padded convolution of `kernel_size` and `stride_size`, the blocks, and a dense layer.

    A block is ReLU, a 3x3 convolution, ReLU and another. The bounds limit mutations.
    """

    padded_sizes = ("channel_size", "num_outputs")
    stem: Conv

    @translated
    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        channel_size: int,
        kernel_size: int,
        stride_size: int,
        num_blocks: int,
        *,
        output_activation: str | None = None,
        scale_factor: int = 1,
        min_blocks: int = 1,
        max_blocks: int = 4,
        min_channel_size: int = 8,
        max_channel_size: int = 256,
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        super().__init__(output_activation)
        self.input_shape = image_shape(input_shape)
        inputs, *size = self.input_shape
        width = integer("channel_size", channel_size, high=MAX_WIDTH)
        self.kernel_size = kernel = integer("kernel_size", kernel_size)
        self.stride_size = stride = integer("stride_size", stride_size)
        if kernel > min(size) + (margin := (kernel - 1) // 2):
            raise UsageError(
                f"kernel_size {kernel} is too large for images of shape {self.input_shape} "
                "(channels first)."
            )
        depth = integer("num_blocks", num_blocks, 0, MAX_DEPTH)
        self.scale_factor = integer("scale_factor", scale_factor, high=MAX_WIDTH // width)
        self.min_blocks, self.max_blocks = bounds("blocks", min_blocks, max_blocks, 0, MAX_DEPTH)
        self.min_channel_size, self.max_channel_size = bounds(
            "channel_size", min_channel_size, max_channel_size, 1, MAX_WIDTH
        )

        rng = generator(seed)
        self.stem = Conv(inputs, width, rng, kernel=kernel, stride=stride, margin=margin)
        self._area = math.prod(self.stem.output_size(size))
        self._block_kernel = 3 if self._area > 1 else 1
        self.blocks = nn.ModuleList(self._new_block(rng) for _ in range(depth))
        self.gateway = nn.ReLU()
        self.output = Dense(width * self._area, integer("num_outputs", num_outputs), rng)
        self.to(device)

    def _new_block(self, rng: np.random.Generator) -> Residual:
        def conv(inputs: int, outputs: int) -> Conv:
            kernel = self._block_kernel
            return Conv(inputs, outputs, rng, kernel=kernel, margin=kernel // 2)

        width, inner = self.width, self.width * self.scale_factor
        return Residual(nn.ReLU(), conv(width, inner), conv(inner, width))

    @property
    def channel_size(self) -> int:
        return self.width

    @property
    def init_dict(self) -> State:
        return self.attributes(
            "num_outputs output_activation channel_size kernel_size stride_size min_channel_size "
            "max_channel_size num_blocks scale_factor min_blocks max_blocks"
        ) | {"input_shape": list(self.input_shape)}

    def template_args(self) -> State:
        return self.attributes(
            "input_shape num_outputs channel_size kernel_size stride_size num_blocks scale_factor"
        )

    def forward(self, x: Tensor) -> Tensor:
        """[B, C, H, W], or one image as a batch of one, to [B, outputs]."""
        x = image_batch(x, self.input_shape, self.is_template)
        return self.activate_output(self.output(self.stream(x).flatten(1)))

    @mutation("node")
    def add_channel(
        self, numb_new_channels: int | None = None, seed: int | None = None
    ) -> Keywords | None:
        """Widen the stream, and every block in proportion."""
        return self.widen(self.max_channel_size, "numb_new_channels", numb_new_channels, seed)

    @mutation("node")
    def remove_channel(
        self,
        numb_new_channels: int | None = None,
        seed: int | None = None,
        units: list[list[int]] | None = None,
    ) -> Keywords | None:
        """Drop the channels `units` of the stream and of each block, by default the least useful.

        This changes the function.
        """
        least = self.min_channel_size
        return self.narrow(least, "numb_new_channels", numb_new_channels, seed, units)
