"""Learned numbers that depend on no input, such as a temperature."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from agilerl.modules.allowance import spend
from agilerl.modules.base import EvolvableModule


class Free(EvolvableModule):
    def __init__(self, size: int, value: float = 0.0, seed: int = 0) -> None:
        super().__init__()
        spend(size)
        self.value = nn.Parameter(torch.full((size,), value))

    @property
    def init_dict(self) -> dict[str, Any]:
        return {"size": len(self.value)}

    def forward(self) -> Tensor:
        return self.value

    def _padding(self) -> Any:
        return _PaddedFree(self.init_dict)


class _PaddedFree:
    def __init__(self, outline: dict[str, Any]) -> None:
        self.outline = outline

    def merge(self, other: Self) -> Self | None:
        return self if self.outline == other.outline else None

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"value": (self.outline["size"],)}

    def constants(self, member: Free) -> dict[str, Tensor]:
        return {}

    def __call__(self, tensors: Mapping[str, Tensor]) -> Tensor:
        return tensors["value"]
