"""A convolutional network whose growth keeps the function that it computes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agilerl.errors import UsageError, integer
from agilerl.modules.base import Keywords, merge_sizes, mutation
from agilerl.modules.block import MAX_DEPTH, MAX_WIDTH, bounds, by_layer, flag, sizes
from agilerl.modules.init import generator
from agilerl.modules.layers import EPS, Conv, Dense
from agilerl.modules.sequential import SequentialBlock, at_equal_depth
from agilerl.plugins.translation import translated
from agilerl.protocols import State

__all__ = ["EvolvableCNN"]

_GEOMETRY = ("window_size", "stride_size", "padding_size")
"""These fix the size of each layer's output."""


class EvolvableCNN(SequentialBlock):
    """Convolutions, then a dense layer. `layer_norm` normalises each pixel's channels.

    With `global_max`, the dense layer also reads each channel's maximum over the image, and the
    pixels only faintly, so that it first learns what holds anywhere. `codes` is (n, largest): the
    input is whole numbers divided by `largest`, and each from 1 to n gets a plane of its own.

    The bounds limit mutations; the starting sizes may lie outside them. `residual`, `norm_eps` and
    `window_size` describe, layer by layer, what growth has done; they are for `init_dict`.
    """

    padded_sizes = ("channel_size", "num_outputs")

    @translated
    def __init__(
        self,
        input_shape: Sequence[int],
        num_outputs: int,
        channel_size: Sequence[int],
        kernel_size: Sequence[int],
        stride_size: Sequence[int],
        *,
        padding_size: Sequence[int] | None = None,
        global_max: bool = False,
        codes: Sequence[int] = (),
        activation: str = "ReLU",
        output_activation: str | None = None,
        layer_norm: bool = False,
        output_layernorm: bool = False,
        init_layers: bool = False,
        min_hidden_layers: int = 1,
        max_hidden_layers: int = 6,
        min_channel_size: int = 8,
        max_channel_size: int = 256,
        max_kernel_size: int = 9,
        residual: Sequence[bool] | None = None,
        norm_eps: Sequence[float] | None = None,
        output_eps: float | None = None,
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
        self.global_max, self.codes = (
            flag("global_max", global_max),
            sizes("codes", codes, "[12, 255]"),
        )
        if self.codes and (len(self.codes) != 2 or self.codes[0] > min(self.codes[1], 255)):
            raise UsageError(f"codes must be [how many, largest], as in [12, 255], not {codes!r}.")
        self.activation = activation
        self.layer_norm = flag("layer_norm", layer_norm)
        self.min_hidden_layers, self.max_hidden_layers = bounds(
            "hidden_layers", min_hidden_layers, max_hidden_layers, 1, MAX_DEPTH
        )
        self.min_channel_size, self.max_channel_size = bounds(
            "channel_size", min_channel_size, max_channel_size, 1, MAX_WIDTH
        )
        self.max_kernel_size = integer("max_kernel_size", max_kernel_size)

        rng, (inputs, *size) = generator(seed), self.input_shape
        inputs *= 1 + sum(self.codes[:1])
        padding = by_layer("padding_size", padding_size, [0] * len(channels))
        gated = by_layer("residual", residual, [False] * len(channels))
        eps = by_layer("norm_eps", norm_eps, [EPS if layer_norm else None] * len(channels))
        self.hidden = nn.ModuleList()
        for i, window in enumerate(by_layer("window_size", window_size, kernels)):
            margin = (
                window // 2
                if gated[i]
                else integer("padding_size", padding[i], 0, (window - 1) // 2)
            )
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
        inputs *= math.prod(size) + global_max
        last = (output_eps or EPS) if flag("output_layernorm", output_layernorm) else None
        self.output = Dense(inputs, integer("num_outputs", num_outputs), rng, last)
        self.initialise(rng, init_layers)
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
        return self.widths

    @property
    def kernel_size(self) -> list[int]:
        return [layer.kernel for layer in self._convs]

    @property
    def stride_size(self) -> list[int]:
        return [layer.stride for layer in self._convs]

    @property
    def padding_size(self) -> list[int]:
        return [layer.margin for layer in self._convs]

    @property
    def _faintness(self) -> float:
        """Beside a maximum, a channel's pixels together count for half as much."""
        return 0.5 / math.prod(self._sizes[-1]) ** 0.5

    @property
    def window_size(self) -> list[int]:
        return [layer.window for layer in self._convs]

    @property
    def init_dict(self) -> State:
        return self.attributes(
            "num_outputs output_activation channel_size kernel_size stride_size min_channel_size "
            "max_channel_size max_kernel_size activation layer_norm min_hidden_layers "
            "max_hidden_layers residual norm_eps padding_size global_max codes output_layernorm "
            "output_eps"
        ) | {"input_shape": list(self.input_shape), "window_size": self.window_size}

    def template_args(self) -> State:
        return self.attributes(
            "input_shape num_outputs channel_size kernel_size stride_size window_size residual "
            "layer_norm padding_size global_max codes output_layernorm"
        )

    def merge_template_args(self, a: State, b: State) -> State | None:
        """Members may differ in channels, grown kernels and residual layers, but not in maps."""
        if a.keys() != b.keys():
            return None
        a, b = sorted((a, b), key=lambda args: len(args["residual"]))
        depth = len(a["residual"])
        if _geometry(a) != _geometry(b)[:depth] or not all(b["residual"][depth:]):
            return None
        kernels = [*map(max, a["kernel_size"], b["kernel_size"]), *b["kernel_size"][depth:]]
        shared = {key: b[key] for key in _GEOMETRY} | {"kernel_size": kernels}
        padded = at_equal_depth(a | shared, b | shared, "channel_size")
        return merge_sizes(*padded, self.padded_sizes)

    def forward(self, x: Tensor) -> Tensor:
        """[B, C, H, W], or one image as a batch of one, to [B, outputs]."""
        x = image_batch(x, self.input_shape, self.is_template)
        if self.codes:
            count, largest = self.codes
            wanted = torch.arange(1, count + 1, device=x.device)[:, None, None]
            planes = (x[:, :, None] * largest - wanted).abs() < 0.5  # [B, C, count, H, W]
            x = torch.cat([x, planes.flatten(1, 2).to(x.dtype)], 1)
        for layer in self._convs:
            x = layer.activated(x, self.activate)
        if self.global_max:
            x = torch.cat([x.flatten(2) * self._faintness, x.flatten(2).amax(2, keepdim=True)], 2)
        return self.activate_output(self.output(x.flatten(1)))

    def _as_read(self, reader: Dense, values: Tensor, area: int) -> Tensor:
        inputs = super()._as_read(reader, values, area)
        if self.global_max and reader is self.output:
            inputs.view(-1, area)[:, :-1] *= self._faintness
        return inputs

    @mutation("node")
    def add_channel(
        self,
        hidden_layer: int | None = None,
        numb_new_channels: int | None = None,
        seed: int | None = None,
    ) -> Keywords | None:
        """Widen a layer, with the residual layers that share its channels."""
        room = [self.max_channel_size - width for width in self.widths]
        return self.widen(room, hidden_layer, "numb_new_channels", numb_new_channels, seed)

    @mutation("node")
    def remove_channel(
        self,
        hidden_layer: int | None = None,
        numb_new_channels: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> Keywords | None:
        """Drop the channels `units`, by default the least useful. This changes the function."""
        room = [width - self.min_channel_size for width in self.widths]
        return self.narrow(room, hidden_layer, "numb_new_channels", numb_new_channels, seed, units)

    @mutation("node")
    def change_kernel(
        self,
        kernel_size: int | None = None,
        hidden_layer: int | None = None,
        seed: int | None = None,
    ) -> Keywords | None:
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
        read, margin = (
            self.output.weight.unflatten(1, (len(last.weight), -1)),
            self.padding_size[-1],
        )
        maps = read[..., : math.prod(after)].unflatten(2, after)
        maps = functional.conv_transpose2d(maps, last.weight, stride=self.stride_size[-1])
        right, bottom = width + margin - maps.shape[3], height + margin - maps.shape[2]
        maps = functional.pad(maps, (-margin, right, -margin, bottom)).flatten(2)
        if self.global_max:
            maxima = read[..., -1] @ last.weight.sum((2, 3))
            fainter = (height * width / math.prod(after)) ** 0.5
            maps = torch.cat([maps * fainter, maxima[..., None]], 2)
        self.output.replace("weight", maps.flatten(1).contiguous())


def _geometry(args: State) -> list[tuple[int, ...]]:
    return list(zip(*(args[key] for key in _GEOMETRY), strict=True))


def image_shape(given: object) -> list[int]:
    if not isinstance(given, list | tuple) or len(given) != 3:
        raise UsageError(f"input_shape must be [channels, height, width], not {given!r}.")
    return [integer("input_shape", size) for size in given]


def image_batch(x: Tensor, shape: list[int], keep_layout: bool) -> Tensor:
    """A checked batch. Channels-last memory speeds up convolutions only on large images."""
    if list(x.shape[-3:]) != shape or x.ndim > 4:
        raise UsageError(f"Expected a batch of images of shape {shape}, not {list(x.shape)}.")
    x = x if x.ndim == 4 else x[None]
    if keep_layout:  # `vmap` cannot change it
        return x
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
