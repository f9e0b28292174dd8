"""How far the rewards that a network predicts may be off, by ridge regression on its last layer.

The gradient of an output by that layer's parameters is g = [features, 1], which the papers divide
by the root of the width. With Z = lamb I + the sum of g gᵀ over the pulls, the deviation of a
prediction is the root of lamb gᵀ Z⁻¹ g.
"""

import functools
from typing import Self

import numpy as np
import torch

from agilerl_bandits.form import Array

_RANK, _NUMBERS = 128, 2**21
"""The most features that Z tells apart, and the most numbers in it. A wider layer is projected, so
the cost of a pull is at most linear in its width.
"""


class Confidence:
    """`inverse` is Z⁻¹ for each of the network's outputs: [outputs, rank + 1, rank + 1]."""

    def __init__(self, inverse: Array, width: int, lamb: float) -> None:
        self.inverse, self.width, self.lamb = inverse, width, lamb

    @classmethod
    def of(cls, features: Array, pulled: Array, outputs: int, lamb: float) -> Self:
        """After pulls with these [pulls, width] features, each of the output `pulled`."""
        width = features.shape[1]
        rank = min(width, _RANK, max(int((_NUMBERS / outputs) ** 0.5) - 1, 1))
        total = lamb * torch.eye(rank + 1, dtype=torch.float64).repeat(outputs, 1, 1)
        gradients = _gradients(features, width, rank)
        for output in np.unique(pulled):
            own = torch.from_numpy(gradients[pulled == output])
            total[output] += own.T @ own
        return cls(torch.linalg.inv_ex(total).inverse.contiguous().numpy(), width, lamb)

    def gradients(self, features: Array) -> Array:
        """Columns past the width are the engine's padding."""
        return _gradients(features[:, : self.width], self.width, self.inverse.shape[1] - 1)

    def deviations(self, gradients: Array) -> Array:
        """One for each arm, where the arms are either the rows or the outputs."""
        variances = self.lamb * (gradients @ self.inverse * gradients).sum(-1).ravel()
        return np.sqrt(np.maximum(variances, 0))

    def add(self, gradient: Array, output: int) -> None:
        """One more pull, by the Sherman-Morrison formula."""
        direction = self.inverse[output] @ gradient
        self.inverse[output] -= direction[:, None] * (direction / (1 + gradient @ direction))


def _gradients(features: Array, width: int, rank: int) -> Array:
    gradients = np.ones((len(features), rank + 1))
    gradients[:, :rank] = features if rank == width else features @ _projection(width, rank)
    return gradients * width**-0.5


@functools.lru_cache(32)
def _projection(width: int, rank: int) -> Array:
    """Random signs, which keep lengths and angles on average. The legacy stream never changes."""
    return np.random.RandomState(0).choice([-1, 1], (width, rank)) * rank**-0.5
