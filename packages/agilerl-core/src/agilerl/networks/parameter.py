"""Learned numbers that depend on no input, such as a temperature."""

import torch
from torch import Tensor, nn

from agilerl.modules.base import EvolvableModule
from agilerl.modules.init import count_weights
from agilerl.protocols import State


class LearnedVector(EvolvableModule):
    def __init__(self, size: int, value: float = 0.0, seed: int = 0) -> None:
        super().__init__()
        count_weights(size)
        self.value = nn.Parameter(torch.full((size,), value))

    @property
    def init_dict(self) -> State:
        return {"size": len(self.value)}

    def forward(self) -> Tensor:
        return self.value
