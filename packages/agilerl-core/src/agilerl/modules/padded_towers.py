"""The padded forms of SimBa and ResNet. A block that a member lacks is all zero, and adds zero."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from agilerl.modules.padded import activate, affine, bucket, choice, normalise, part

if TYPE_CHECKING:
    from agilerl.modules.tower import Tower


class _PaddedTower:
    def __init__(self, outline: dict[str, Any]) -> None:
        self.outline = outline
        self._blocks = [f"blocks.{i}" for i in range(outline["depth"])]

    @classmethod
    def around(cls, tower: Tower) -> Self:
        return cls(
            {
                "inputs": tower.stem.weight.shape[1],
                "width": tower._width,
                "outputs": tower.num_outputs,
                "depth": tower.num_blocks,
                "scale": tower.scale_factor,
                "image": cls._image(tower),
                "output_activations": [tower.output_activation],
            }
        )

    @staticmethod
    def _image(tower: Any) -> dict[str, int]:
        return {}

    def merge(self, other: Self) -> Self | None:
        a, b = self.outline, other.outline
        if a["image"] != b["image"]:
            return None
        merged: dict[str, Any] = {k: bucket(a[k], b[k]) for k in ("inputs", "width", "outputs")}
        merged |= {key: max(a[key], b[key]) for key in ("depth", "scale")}
        merged["output_activations"] = sorted({*a["output_activations"], *b["output_activations"]})
        return type(self)(a | merged)

    def shapes(self) -> dict[str, tuple[int, ...]]:
        width, image = self.outline["width"], self.outline["image"]
        inner = width * self.outline["scale"]
        first, later = ((image[key],) * 2 if image else () for key in ("kernel", "block_kernel"))
        layers = {"stem": (width, self.outline["inputs"], *first)}
        for block in self._blocks:
            layers[f"{block}.expand"] = (inner, width, *later)
            layers[f"{block}.contract"] = (width, inner, *later)
        layers["output"] = (self.outline["outputs"], width * image.get("area", 1))
        weights = {f"{name}.weight": shape for name, shape in layers.items()}
        return weights | {f"{name}.bias": shape[:1] for name, shape in layers.items()}

    def constants(self, member: Tower) -> dict[str, Tensor]:
        return choice(self.outline, "output_activations", member.output_activation)

    def _finish(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        """From [features, batch] to [batch, outputs]."""
        x = affine(part(tensors, "output"), x)
        return activate(self.outline, "output_activations", x, tensors).mT


class PaddedSimBa(_PaddedTower):
    @property
    def _norms(self) -> list[str]:
        return [*(f"{block}.gateway" for block in self._blocks), "gateway"]

    def shapes(self) -> dict[str, tuple[int, ...]]:
        names = [f"{norm}.{key}" for norm in self._norms for key in ("gain", "shift")]
        return super().shapes() | dict.fromkeys(names, (self.outline["width"],))

    def constants(self, member: Tower) -> dict[str, Tensor]:
        parts = dict(member.named_modules())
        eps = {f"{n}.eps": torch.tensor(parts[n].eps if n in parts else 1.0) for n in self._norms}
        share = (torch.arange(self.outline["width"]) < member._width) / member._width
        return super().constants(member) | eps | {"share": share}

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        def gateway(name: str, x: Tensor) -> Tensor:
            return normalise(x, part(tensors, name) | {"share": tensors["share"]})

        x = affine(part(tensors, "stem"), x.mT)
        for block in self._blocks:
            y = affine(part(tensors, f"{block}.expand"), gateway(f"{block}.gateway", x))
            x = x + affine(part(tensors, f"{block}.contract"), y.relu())
        return self._finish(tensors, gateway("gateway", x))


class PaddedResNet(_PaddedTower):
    @staticmethod
    def _image(tower: Any) -> dict[str, int]:
        return {
            "channels": tower.input_shape[0],
            "kernel": tower.kernel_size,
            "stride": tower.stride_size,
            "block_kernel": tower._block_kernel,
            "area": tower._area,
        }

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor:
        def conv(name: str, x: Tensor, stride: int = 1) -> Tensor:
            weight, bias = tensors[f"{name}.weight"], tensors[f"{name}.bias"]
            return functional.conv2d(x, weight, bias, stride, (weight.shape[-1] - 1) // 2)

        x = conv("stem", x, self.outline["image"]["stride"])
        for block in self._blocks:
            x = x + conv(f"{block}.contract", conv(f"{block}.expand", x.relu()).relu())
        return self._finish(tensors, x.relu().flatten(1).mT)
