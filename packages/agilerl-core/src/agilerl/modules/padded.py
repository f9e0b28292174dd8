"""One MLP shape that computes any of several MLPs exactly.

Padded units have zero weights in and out, and are left out of LayerNorm's statistics. A layer that
a member lacks is a residual layer whose gate is zero.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from agilerl.modules.layers import ACTIVATIONS, perturbed

if TYPE_CHECKING:
    from agilerl.modules.chain import Chain


def bucket(*sizes: int) -> int:
    """The size itself if all agree, or else the next of 8, 16, 24, 32, 48, 64, 96, 128, ..."""
    if min(sizes) == max(sizes):
        return sizes[0]
    step = max(8, 1 << max((max(sizes) - 1).bit_length() - 2, 0))
    return -(-max(sizes) // step) * step


class PaddedMLP:
    def __init__(self, outline: dict[str, Any]) -> None:
        self.outline = outline

    @classmethod
    def around(cls, mlp: Chain) -> Self:
        return cls(
            {
                "sizes": [mlp._layers[0].weight.shape[1], *mlp._widths],
                "outputs": mlp.num_outputs,
                "gated": [layer.gate is not None for layer in mlp.hidden],
                "layer_norm": mlp.layer_norm,
                "noisy": mlp.output.noise_std is not None,
                "activations": [mlp.activation],
                "output_activations": [mlp.output_activation],
            }
        )

    def merge(self, other: Self) -> Self | None:
        a, b = sorted((self.outline, other.outline), key=lambda outline: len(outline["sizes"]))
        if (a["layer_norm"], a["noisy"]) != (b["layer_norm"], b["noisy"]):
            return None
        lacking = len(b["sizes"]) - len(a["sizes"])
        sizes, gated = a["sizes"] + a["sizes"][-1:] * lacking, a["gated"] + [True] * lacking
        merged = {
            "sizes": list(map(bucket, sizes, b["sizes"])),
            "outputs": bucket(a["outputs"], b["outputs"]),
            "gated": list(map(max, gated, b["gated"])),
            "layer_norm": a["layer_norm"],
            "noisy": a["noisy"],
        }
        for key in ("activations", "output_activations"):
            merged[key] = sorted({*a[key], *b[key]})
        return type(self)(merged)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        sizes, outputs = self.outline["sizes"], self.outline["outputs"]
        shapes: dict[str, tuple[int, ...]] = {}
        for i, gated in enumerate(self.outline["gated"]):
            shapes[f"hidden.{i}.weight"] = (sizes[i + 1], sizes[i])
            for name in (
                ["bias"] + ["gain", "shift"] * self.outline["layer_norm"] + ["gate"] * gated
            ):
                shapes[f"hidden.{i}.{name}"] = (sizes[i + 1],)
        shapes |= {"output.weight": (outputs, sizes[-1]), "output.bias": (outputs,)}
        noisy = [key for key in shapes if key.endswith(("weight", "bias"))] * self.outline["noisy"]
        return shapes | {f"{key}_scale": shapes[key] for key in noisy}

    def constants(self, member: Chain) -> dict[str, Tensor]:
        constants = choice(self.outline, "activations", member.activation)
        constants |= choice(self.outline, "output_activations", member.output_activation)
        layers = member._layers[:-1]
        for i, width in enumerate(self.outline["sizes"][1:]):
            layer = layers[i] if i < len(layers) else None
            if self.outline["gated"][i]:
                keep = layer is None or layer.gate is not None
                constants[f"hidden.{i}.keep"] = torch.tensor(float(keep))
            if self.outline["layer_norm"]:
                constants[f"hidden.{i}.eps"] = torch.tensor(layer.eps if layer else 1.0)
                live = len(layer.weight) if layer else width
                constants[f"hidden.{i}.share"] = (torch.arange(width) < live) / live
        return constants

    def __call__(
        self, tensors: Mapping[str, Tensor], x: Tensor, noise: Tensor | None = None
    ) -> Tensor:
        layers = [part(tensors, f"hidden.{i}") for i in range(len(self.outline["gated"]))]
        output = part(tensors, "output")
        if noise is not None:
            width = max(*self.outline["sizes"], self.outline["outputs"])
            noise = pad_to(noise, len(layers) + 1, 2, width)
            for row, layer in enumerate([output, *layers]):
                layer["weight"], layer["bias"] = perturbed(layer, noise[row])
        # Features come first inside, [features, batch]: the long axis is then the vectorised one.
        x = x.mT
        for layer in layers:
            x = self._complete(x, affine(layer, x), layer, tensors)
        return activate(self.outline, "output_activations", affine(output, x), tensors).mT

    def _complete(
        self, x: Tensor, y: Tensor, layer: Mapping[str, Tensor], tensors: Mapping[str, Tensor]
    ) -> Tensor:
        """A hidden layer's output, from its input `x` and its weighted sums `y`."""
        if self.outline["layer_norm"]:
            y = normalise(y, layer)
        y = activate(self.outline, "activations", y, tensors)
        if "gate" not in layer:
            return y
        x = pad_to(x, len(y), x.shape[1])[: len(y)] if len(y) != len(x) else x
        return layer["keep"] * x + (layer["gate"] + (1 - layer["keep"]))[:, None] * y


def part(tensors: Mapping[str, Tensor], path: str) -> dict[str, Tensor]:
    prefix = f"{path}."
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def pad_to(x: Tensor, *shape: int) -> Tensor:
    """`x` with zeros after it, along each axis where it is smaller than `shape`."""
    lacking = [max(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)]
    return functional.pad(x, [n for gap in lacking[::-1] for n in (0, gap)]) if any(lacking) else x


def affine(layer: Mapping[str, Tensor], x: Tensor) -> Tensor:
    return layer["weight"] @ x + layer["bias"][:, None]


def choice(outline: Mapping[str, Any], key: str, name: str) -> dict[str, Tensor]:
    """The constant that picks a member's activation, where members differ in it."""
    return {key: torch.tensor(outline[key].index(name))} if len(outline[key]) > 1 else {}


def activate(
    outline: Mapping[str, Any], key: str, x: Tensor, tensors: Mapping[str, Tensor]
) -> Tensor:
    first, *rest = (ACTIVATIONS[name](x) for name in outline[key])
    for position, y in enumerate(rest, 1):
        first = torch.where(tensors[key] == position, y, first)
    return first


def normalise(y: Tensor, layer: Mapping[str, Tensor]) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        return (values * layer["share"][:, None]).sum(0) if "share" in layer else values.mean(0)

    y = y - mean(y)
    y = y * torch.rsqrt(mean(y * y) + layer["eps"])
    return y * layer["gain"][:, None] + layer["shift"][:, None]
