"""The padded form of a CNN: that of an MLP, with every pixel as a sample."""

from collections.abc import Mapping
from typing import Any, Self

from torch import Tensor

from agilerl.modules.conv import convolve
from agilerl.modules.padded import PaddedMLP, activate, affine, part


class PaddedCNN(PaddedMLP):
    """Members may differ in channels, grown kernels and residual layers, but not in map sizes."""

    @classmethod
    def around(cls, cnn: Any) -> Self:
        own = {
            "input_shape": list(cnn.input_shape),
            "area": cnn.output.weight.shape[1] // cnn.channel_size[-1],
            "kernels": cnn.kernel_size,
            "geometry": [[conv.window, conv.stride, conv.margin] for conv in cnn.hidden],
        }
        return cls(super().around(cnn).outline | own)

    def merge(self, other: Self) -> Self | None:
        a, b = sorted((self.outline, other.outline), key=lambda outline: len(outline["kernels"]))
        depth, merged = len(a["kernels"]), super().merge(other)
        alike = a["input_shape"] == b["input_shape"] and a["geometry"] == b["geometry"][:depth]
        if merged is None or not alike or not all(b["gated"][depth:]):
            return None
        kernels = [*map(max, a["kernels"], b["kernels"]), *b["kernels"][depth:]]
        return type(self)(b | merged.outline | {"kernels": kernels})

    def shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = super().shapes()
        for i, kernel in enumerate(self.outline["kernels"]):
            shapes[f"hidden.{i}.weight"] += (kernel, kernel)
        outputs, channels = shapes["output.weight"]
        return shapes | {"output.weight": (outputs, channels * self.outline["area"])}

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:  # type: ignore[override]
        for i, geometry in enumerate(self.outline["geometry"]):
            layer = part(tensors, f"hidden.{i}")
            y = convolve(x, layer["weight"], layer["bias"], *geometry).movedim(0, -1)
            x = self._complete(x.movedim(0, -1).flatten(1), y.flatten(1), layer, tensors)
            x = x.unflatten(1, y.shape[1:]).movedim(-1, 0)
        x = affine(part(tensors, "output"), x.flatten(1).mT)
        return activate(self.outline, "output_activations", x, tensors).mT
