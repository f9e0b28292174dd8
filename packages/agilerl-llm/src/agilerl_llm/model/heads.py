"""Small networks that read values off the model's features."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, linear

from agilerl.protocols import State
from agilerl_llm.model.adapter import fresh_down
from agilerl_llm.model.trained import Trained

_HIDDEN = 128


class Heads(Trained):
    """Each has one hidden layer, and so four tensors in `weights`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(tensor.clone() for tensor in weights)

    @classmethod
    def new(cls, width: int, outputs: Sequence[int], seed: int, device: torch.device) -> Self:
        """They start at zero, so that at first they do not disturb the adapter."""
        generator, weights = torch.Generator().manual_seed(seed), []
        for size in outputs:
            weights += [fresh_down((_HIDDEN, width), generator), torch.zeros(_HIDDEN)]
            weights += [torch.zeros(size, _HIDDEN), torch.zeros(size)]
        return cls(weights).to(device)

    def forward(self, features: Tensor) -> list[Tensor]:
        return read_heads(list(self.weights), features)

    def frozen(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.weights]

    def state(self) -> State:
        return {"weights": self.frozen(), **super().state()}

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        heads = cls(state["weights"]).to(device)
        heads.restore_optimiser(state)
        return heads


def read_heads(weights: Sequence[Tensor], features: Tensor) -> list[Tensor]:
    """[n, width] to each head's [n, outputs]. Models differ widely in the size of features."""
    x = layer_norm(features.float(), features.shape[-1:])
    return [
        linear(gelu(linear(x, *weights[i : i + 2])), *weights[i + 2 : i + 4])
        for i in range(0, len(weights), 4)
    ]
