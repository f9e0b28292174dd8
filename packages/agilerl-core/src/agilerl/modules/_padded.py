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

from agilerl.modules._layers import ACTIVATIONS

if TYPE_CHECKING:
    from agilerl.modules.mlp import EvolvableMLP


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
    def around(cls, mlp: EvolvableMLP) -> Self:
        return cls(
            {
                "sizes": [mlp.num_inputs, *mlp.hidden_size],
                "outputs": mlp.num_outputs,
                "gated": [layer.gate is not None for layer in mlp.hidden],
                "layer_norm": mlp.layer_norm,
                "activations": [mlp.activation],
                "output_activations": [mlp.output_activation],
                "ragged": False,  # whether members differ in width or depth
            }
        )

    def merge(self, other: Self) -> Self | None:
        a, b = sorted((self.outline, other.outline), key=lambda outline: len(outline["sizes"]))
        if a["layer_norm"] != b["layer_norm"]:
            return None
        lacking = len(b["sizes"]) - len(a["sizes"])
        sizes, gated = a["sizes"] + a["sizes"][-1:] * lacking, a["gated"] + [True] * lacking
        merged = {
            "sizes": list(map(bucket, sizes, b["sizes"])),
            "outputs": bucket(a["outputs"], b["outputs"]),
            "gated": list(map(max, gated, b["gated"])),
            "layer_norm": a["layer_norm"],
            "ragged": a["ragged"] or b["ragged"] or a["sizes"][1:] != b["sizes"][1:],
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
        return shapes | {"output.weight": (outputs, sizes[-1]), "output.bias": (outputs,)}

    def constants(self, member: EvolvableMLP) -> dict[str, Tensor]:
        constants = {
            "activations": torch.tensor(self.outline["activations"].index(member.activation)),
            "output_activations": torch.tensor(
                self.outline["output_activations"].index(member.output_activation)
            ),
        }
        constants = {key: value for key, value in constants.items() if len(self.outline[key]) > 1}
        layers = member._layers[:-1]
        for i, width in enumerate(self.outline["sizes"][1:]):
            layer = layers[i] if i < len(layers) else None
            if self.outline["gated"][i]:
                keep = layer is None or layer.gate is not None
                constants[f"hidden.{i}.keep"] = torch.tensor(float(keep))
            if self.outline["layer_norm"]:
                constants[f"hidden.{i}.eps"] = torch.tensor(layer.eps if layer else 1.0)
            if self.outline["layer_norm"] and self.outline["ragged"]:
                live = len(layer.weight) if layer else width
                constants[f"hidden.{i}.share"] = (torch.arange(width) < live) / live
        return constants

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        # Features come first inside, [features, batch]: the long axis is then the vectorised one.
        x = x.mT
        for i, gated in enumerate(self.outline["gated"]):
            layer = {k.rpartition(".")[2]: v for k, v in tensors.items() if f"hidden.{i}." in k}
            y = layer["weight"] @ x + layer["bias"][:, None]
            if self.outline["layer_norm"]:
                y = _normalise(y, layer)
            y = self._activate("activations", y, tensors)
            if gated:
                x = functional.pad(x, (0, 0, 0, len(y) - len(x))) if len(y) != len(x) else x
                y = layer["keep"] * x + (layer["gate"] + (1 - layer["keep"]))[:, None] * y
            x = y
        x = tensors["output.weight"] @ x + tensors["output.bias"][:, None]
        return self._activate("output_activations", x, tensors).mT

    def _activate(self, key: str, x: Tensor, tensors: Mapping[str, Tensor]) -> Tensor:
        first, *rest = (ACTIVATIONS[name](x) for name in self.outline[key])
        for position, y in enumerate(rest, 1):
            first = torch.where(tensors[key] == position, y, first)
        return first


def _normalise(y: Tensor, layer: Mapping[str, Tensor]) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        return (values * layer["share"][:, None]).sum(0) if "share" in layer else values.mean(0)

    y = y - mean(y)
    y = y * torch.rsqrt(mean(y * y) + layer["eps"])
    return y * layer["gain"][:, None] + layer["shift"][:, None]
