"""A value for every token, from one short query.

A layer with an output for each token would be larger than all the rest of a member, and would
learn nothing about a token from those like it. So the model's own output layer serves as keys.
"""

import weakref

import torch
from torch import Tensor, nn

_ROWS = 4096
_known: "weakref.WeakKeyDictionary[nn.Linear, TokenValues]" = weakref.WeakKeyDictionary()


class TokenValues:
    """Keys are centred and have one length. A query's last entry is added for every token."""

    def __init__(self, layer: nn.Linear) -> None:
        self._keys = layer.weight.detach()
        self.size, self.width = len(self._keys), self._keys.shape[1] + 1
        self._centre = self._keys.mean(0, dtype=torch.float32)
        lengths = [(part - self._centre).norm(dim=1) for part in self._keys.split(_ROWS)]
        # So that one step of Adam moves a value about as far in a wide model as in a narrow one.
        self._scales = 1 / (torch.cat(lengths).clamp(min=1e-6) * self.width**0.5)

    def of(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """[n, width] and [n] to [n]."""
        products = (queries[:, :-1] * (self._keys[tokens] - self._centre)).sum(1)
        return products * self._scales[tokens] + queries[:, -1]

    def of_all(self, queries: Tensor) -> Tensor:
        """[n, width] to [n, size]."""
        own = queries[:, :-1]
        products = own.to(self._keys.dtype) @ self._keys.T - (own @ self._centre)[:, None]
        return products * self._scales + queries[:, -1:]


def token_values(layer: nn.Linear) -> TokenValues:
    if layer not in _known:
        _known[layer] = TokenValues(layer)
    return _known[layer]
