"""A convolutional network whose growth keeps the function that it computes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agilerl.errors import UsageError, integer
from agilerl.modules.base import mutation
from agilerl.modules.block import (
    EPS,
    MAX_DEPTH,
    MAX_WIDTH,
    bounds,
    by_layer,
    flag,
    generator,
    sizes,
)
from agilerl.modules.chain import Chain
from agilerl.modules.conv import Conv, image_shape, images
from agilerl.modules.layers import ACTIVATIONS, Dense, activation_name
from agilerl.modules.padded_cnn import PaddedCNN

__all__ = ["EvolvableCNN"]


class EvolvableCNN(Chain):
    """Unpadded convolutions, then a dense layer. `layer_norm` normalises each pixel's channels.

    The bounds limit mutations; the starting sizes may lie outside them. `residual`, `norm_eps` and
    `window_size` describe, layer by layer, what growth has done; they are for `init_dict`.
    """

    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        channel_size: Sequence[int],
        kernel_size: Sequence[int],
        stride_size: Sequence[int],
        *,
        activation: str = "ReLU",
        output_activation: str | None = None,
        layer_norm: bool = False,
        min_hidden_layers: int = 1,
        max_hidden_layers: int = 6,
        min_channel_size: int = 8,
        max_channel_size: int = 256,
        max_kernel_size: int = 9,
        residual: Sequence[bool] | None = None,
        norm_eps: Sequence[float] | None = None,
        window_size: Sequence[int] | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        super().__init__(output_activation)
        self.input_shape = image_shape(input_shape)
        channels = sizes("channel_size", channel_size, "[32, 64]")
        kernels = sizes("kernel_size", kernel_size, "[4, 3]")
        strides = sizes("stride_size", stride_size, "[2, 1]")
        if not 0 < len(channels) == len(kernels) == len(strides):
            raise UsageError(
                "channel_size, kernel_size and stride_size need one entry for each layer, and at "
                f"least one, but have {len(channels)}, {len(kernels)} and {len(strides)}."
            )
        self.activation = activation_name(activation)
        self.layer_norm = flag("layer_norm", layer_norm)
        self.min_hidden_layers, self.max_hidden_layers = bounds(
            "hidden_layers", min_hidden_layers, max_hidden_layers, 1, MAX_DEPTH
        )
        self.min_channel_size, self.max_channel_size = bounds(
            "channel_size", min_channel_size, max_channel_size, 1, MAX_WIDTH
        )
        self.max_kernel_size = integer("max_kernel_size", max_kernel_size)

        rng, (inputs, *size) = generator(seed), self.input_shape
        gated = by_layer("residual", residual, [False] * len(channels))
        eps = by_layer("norm_eps", norm_eps, [EPS if layer_norm else None] * len(channels))
        self.hidden = nn.ModuleList()
        for i, window in enumerate(by_layer("window_size", window_size, kernels)):
            margin = window // 2 if gated[i] else 0
            if window > min(size) + 2 * margin:
                raise UsageError(
                    f"kernel_size {kernels} with stride_size {strides} is too large for images of "
                    f"shape {self.input_shape} (channels first): layer {i} has a kernel of "
                    f"{window} for an input of {size[0]}x{size[1]}."
                )
            shape = {"kernel": kernels[i], "stride": strides[i], "window": window, "margin": margin}
            layer = Conv(inputs, channels[i], rng, eps[i], gated[i], **shape)
            self.hidden.append(layer)
            inputs, size = channels[i], layer.output_size(size)
        self.output = Dense(inputs * math.prod(size), integer("num_outputs", num_outputs), rng)
        self.to(device)

    @property
    def _convs(self) -> list[Conv]:
        return [*self.hidden]

    @property
    def _sizes(self) -> list[list[int]]:
        """The height and width that enter each layer, the dense one included."""
        found = [self.input_shape[1:]]
        for layer in self._convs:
            found.append(layer.output_size(found[-1]))
        return found

    @property
    def channel_size(self) -> list[int]:
        return self._widths

    @property
    def kernel_size(self) -> list[int]:
        return [layer.kernel for layer in self._convs]

    @property
    def stride_size(self) -> list[int]:
        return [layer.stride for layer in self._convs]

    @property
    def init_dict(self) -> dict[str, Any]:
        return self._settings(
            "channel_size kernel_size stride_size min_channel_size max_channel_size max_kernel_size"
        ) | {"input_shape": list(self.input_shape), "window_size": [c.window for c in self._convs]}

    def forward(self, x: Tensor) -> Tensor:
        """[B, C, H, W], or one image as a batch of one, to [B, outputs]."""
        x = images(x, self.input_shape)
        activate = torch.relu_ if self.activation == "ReLU" else ACTIVATIONS[self.activation]
        for layer in self._convs:
            y = activate(layer(x))
            x = y if layer.gate is None else x + layer.gate[:, None, None] * y
        return self._finish(x.flatten(1))

    @mutation("node")
    def add_channel(
        self,
        hidden_layer: int | None = None,
        numb_new_channels: int | None = None,
        seed: int | None = None,
    ) -> dict[str, Any] | None:
        """Widen a layer, with the residual layers that share its channels."""
        room = [self.max_channel_size - width for width in self._widths]
        return self._widen(room, hidden_layer, "numb_new_channels", numb_new_channels, seed)

    @mutation("node")
    def remove_channel(
        self,
        hidden_layer: int | None = None,
        numb_new_channels: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> dict[str, Any] | None:
        """Drop the channels `units`, by default the least useful. This changes the function."""
        room = [width - self.min_channel_size for width in self._widths]
        return self._narrow(room, hidden_layer, "numb_new_channels", numb_new_channels, seed, units)

    @mutation("node")
    def change_kernel(
        self,
        kernel_size: int | None = None,
        hidden_layer: int | None = None,
        seed: int | None = None,
    ) -> dict[str, Any] | None:
        """Resize one layer's kernel, by default by one. Shrinking changes the function.

        A kernel stays within its input, and never goes below its starting size, which would hide
        the edge of the image from the network.
        """
        if hidden_layer is not None:
            hidden_layer = integer("hidden_layer", hidden_layer, 0, len(self.hidden) - 1)
        wanted = [] if kernel_size is None else [integer("kernel_size", kernel_size)]
        options = []
        for i, (layer, size) in enumerate(zip(self._convs, self._sizes, strict=False)):
            largest = min(self.max_kernel_size, min(size) + layer.margin)
            for kernel in wanted or (layer.kernel - 1, layer.kernel + 1):
                fits = layer.window <= kernel < layer.kernel or layer.kernel < kernel <= largest
                if fits and hidden_layer in (None, i):
                    options.append((i, kernel))
        if not options:
            return None
        pick = generator(seed).integers(len(options)) if len(options) > 1 else 0
        position, kernel = options[pick]
        self._convs[position].resize_kernel(kernel)
        return {"kernel_size": kernel, "hidden_layer": position}

    def _residual(self, width: int, rng: np.random.Generator, eps: float | None) -> Conv:
        kernel = 3 if min(self._sizes[-1]) > 1 and self.max_kernel_size >= 3 else 1
        return Conv(width, width, rng, eps, residual=True, kernel=kernel, margin=kernel // 2)

    def _fold(self, last: Dense) -> None:
        (height, width), after = self._sizes[-2:]
        maps = self.output.weight.unflatten(1, (-1, *after))
        maps = functional.conv_transpose2d(maps, last.weight, stride=self.stride_size[-1])
        maps = functional.pad(maps, (0, width - maps.shape[3], 0, height - maps.shape[2]))
        self._set_output("weight", maps.flatten(1).contiguous())

    def _padding(self) -> PaddedCNN | None:
        return PaddedCNN.around(self) if type(self) is EvolvableCNN else None
