"""What a member trains: its LoRA adapter, and value heads on the model's features."""

import weakref
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, layer_norm, linear

from agilerl.modules import EvolvableModule
from agilerl.modules.base import mutation
from agilerl.plugin_api import Adam
from agilerl.protocols import State
from agilerl_llm.model.lora import Lora, init_down

ADAM = Adam()
_UNUSED = 1e-6
"""Directions this much weaker than the strongest have learned nothing."""
_HEAD_WIDTH = 128
_KEYS_AT_ONCE = 4096
_token_values: "weakref.WeakKeyDictionary[nn.Linear, TokenValues]" = weakref.WeakKeyDictionary()


class TrainableModule(EvolvableModule):
    """A module with Adam's moments for its weights.

    The moments are replaced at each step and never written to, so copies need not copy them. They
    are on whichever device the last step left them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.moments: list[tuple[Tensor, Tensor]] = []
        """For each of `parameters()`, from the first step on."""
        self.adam_steps = self.updates = 0
        """Since the moments were started, and in all."""

    def is_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.parameters())

    def state(self) -> State:
        moments = [list(pair) for pair in self.moments]
        return {"moments": moments, "adam_steps": self.adam_steps, "updates": self.updates}

    def restore_optimiser(self, state: State) -> None:
        self.moments = [(mean, square) for mean, square in state["moments"]]
        self.adam_steps, self.updates = state["adam_steps"], state["updates"]

    def gradients(self) -> list[Tensor]:
        for parameter in self.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return [p.grad for p in self.parameters() if p.grad is not None]

    def count_step(self) -> None:
        if not self.moments:
            zeros = map(torch.zeros_like, self.parameters())
            self.moments, self.adam_steps = [(zero, zero) for zero in zeros], 0
        self.adam_steps, self.updates = self.adam_steps + 1, self.updates + 1

    @torch.no_grad()
    def step(self, lr: float, max_norm: float, norm: Tensor | None = None) -> float:
        """Clip the gradient, take Adam's step and drop the gradient. Returns its `norm`, which is
        given if this process has only a part of it.
        """
        parameters, gradients = list(self.parameters()), self.gradients()
        norm = nn.utils.get_total_norm(gradients) if norm is None else norm
        # As NaN, an overflow in one part of the gradient reaches every process.
        nn.utils.clip_grads_with_norm_(parameters, max_norm, norm + 0 * norm)
        self.count_step()
        rate, count = torch.tensor(lr, dtype=torch.float64), torch.tensor(self.adam_steps)
        for i, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            moments = [moment.to(gradient) for moment in self.moments[i]]
            change, (mean, square) = ADAM.step(gradient, moments, rate, count)
            parameter.sub_(change)
            self.moments[i], parameter.grad = (mean, square), None
        return float(norm)


class Adapter(TrainableModule):
    """A member's weights, with their moments. LoRA's rank can mutate."""

    def __init__(self, lora: Lora, dropout: float, min_rank: int, max_rank: int) -> None:
        super().__init__()
        self.groups, self.scaling, self.dropout = lora.groups, lora.scaling, dropout
        self.min_rank, self.max_rank = min_rank, max_rank
        self.down = nn.ParameterList(tensor.clone() for tensor in lora.down)
        self.up = nn.ParameterList(tensor.clone() for tensor in lora.up)
        self.magnitudes = nn.ParameterList(tensor.clone() for tensor in lora.magnitudes)
        self.replaced = nn.ParameterList(tensor.clone() for tensor in lora.replaced.values())
        self.replaced_names = list(lora.replaced)

    @property
    def lora(self) -> Lora:
        """The live weights."""
        replaced = dict(zip(self.replaced_names, self.replaced, strict=True))
        factors = list(self.down), list(self.up)
        return Lora(self.groups, *factors, self.scaling, list(self.magnitudes), replaced)

    @property
    def init_dict(self) -> State:
        return {"dropout": self.dropout, "min_rank": self.min_rank, "max_rank": self.max_rank}

    def state(self) -> State:
        return {"lora": self.lora.frozen().state(), "settings": self.init_dict, **super().state()}

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        adapter = cls(Lora.from_state(state["lora"], device), **state["settings"])
        adapter.restore_optimiser(state)
        return adapter

    @mutation()
    def add_rank(self, seed: int = 0) -> State | None:
        """Double the rank, within its bound. New directions start with no effect."""
        rank = self.lora.rank
        added = min(2 * rank, self.max_rank) - rank
        if added <= 0:
            return None
        generator = torch.Generator().manual_seed(seed)
        for i, (down, up) in enumerate(zip(self.down, self.up, strict=True)):
            new = init_down((len(down), added, down.shape[2]), generator).to(down)
            self.down[i], self.up[i] = torch.cat([down, new], 1), nn.functional.pad(up, (0, added))
        for i, (mean, square) in enumerate(self.moments[: 2 * len(self.down)]):
            axis = 1 if i < len(self.down) else 2
            # Adam's bias correction has long faded, so zero here would mean huge steps.
            typical = square.mean(axis, keepdim=True).repeat_interleave(added, axis)
            self.moments[i] = (
                torch.cat([mean, torch.zeros_like(typical)], axis),
                torch.cat([square, typical], axis),
            )
        return {"seed": seed}

    @mutation()
    def remove_rank(self, seed: int = 0) -> State | None:
        """Halve the rank, within its bound, keeping each layer's closest approximation.

        Until its first step, an adapter has to compute what it started as.
        """
        kept = max(self.lora.rank // 2, self.min_rank)
        if kept >= self.lora.rank or not self.is_finite():
            return None
        unused = all(up[..., kept:].abs().max() <= _UNUSED * up.abs().max() for up in self.up)
        if not (unused or self.updates):
            return None
        for i, (down, up) in enumerate(zip(self.down, self.up, strict=True)):
            if unused:  # in another basis the same function would round differently
                mix_down = torch.eye(kept, down.shape[1], device=down.device)
                mix_up = mix_down.mT
            else:
                mix_down, mix_up = _leading_directions(down, up, kept)
            self.down[i], self.up[i] = mix_down @ down, up @ mix_up
            if self.moments:  # each factor's gradient changes as the other factor does
                j = i + len(self.down)
                mean, square = (part.to(down) for part in self.moments[i])
                self.moments[i] = (mix_up.mT @ mean, mix_up.mT.square() @ square)
                mean, square = (part.to(down) for part in self.moments[j])
                self.moments[j] = (mean @ mix_down.mT, square @ mix_down.mT.square())
        return {"seed": seed}


def _leading_directions(down: Tensor, up: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """P and S for which (up @ S) @ (P @ down) is the truncated SVD of up @ down.

    The rows of P @ down come out orthogonal, and as long as the rows of `down` were on average.
    """
    squares, axes = torch.linalg.eigh((down @ down.mT).cpu().double())
    length = squares.mean(-1, keepdim=True).clamp(min=1e-30)
    stretch = (squares / length).clamp(min=1e-6).sqrt()[:, None]
    whitened = up.cpu().double() @ (axes * stretch)
    leading = torch.linalg.eigh(whitened.mT @ whitened)[1][..., -kept:]
    return ((axes / stretch) @ leading).mT.to(down), ((axes * stretch) @ leading).to(down)


class ValueHeads(TrainableModule):
    """Small networks with one hidden layer each, and so four tensors each in `weights`."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(tensor.clone() for tensor in weights)

    @classmethod
    def new(cls, width: int, outputs: Sequence[int], seed: int, device: torch.device) -> Self:
        """They start at zero, so that at first they do not disturb the adapter."""
        generator, weights = torch.Generator().manual_seed(seed), []
        for size in outputs:
            weights += [init_down((_HEAD_WIDTH, width), generator), torch.zeros(_HEAD_WIDTH)]
            weights += [torch.zeros(size, _HEAD_WIDTH), torch.zeros(size)]
        return cls(weights).to(device)

    def forward(self, features: Tensor) -> list[Tensor]:
        return apply_heads(list(self.weights), features)

    def frozen(self) -> list[Tensor]:
        return [weight.detach().clone() for weight in self.weights]

    def state(self) -> State:
        return {"weights": self.frozen(), **super().state()}

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        heads = cls(state["weights"]).to(device)
        heads.restore_optimiser(state)
        return heads


def apply_heads(weights: Sequence[Tensor], features: Tensor) -> list[Tensor]:
    """[n, width] to each head's [n, outputs]. Models differ widely in the size of features."""
    x = layer_norm(features.float(), features.shape[-1:])
    return [
        linear(gelu(linear(x, *weights[i : i + 2])), *weights[i + 2 : i + 4])
        for i in range(0, len(weights), 4)
    ]


class TokenValues:
    """A value for every token of the vocabulary, from one short query.

    A layer with an output for each token would be larger than all the rest of a member, and would
    learn nothing about a token from similar ones. So the rows of the model's output layer serve as
    keys, centred and scaled to one length. A query's last entry is a bias for every token.
    """

    def __init__(self, layer: nn.Linear) -> None:
        self._keys = layer.weight.detach()
        self.size, self.width = len(self._keys), self._keys.shape[1] + 1
        self._centre = self._keys.mean(0, dtype=torch.float32)
        lengths = [(part - self._centre).norm(dim=1) for part in self._keys.split(_KEYS_AT_ONCE)]
        # So that one step of Adam moves a value about as far in a wide model as in a narrow one.
        self._scales = 1 / (torch.cat(lengths).clamp(min=1e-6) * self.width**0.5)

    def of(self, queries: Tensor, tokens: Tensor) -> Tensor:
        """[n, width] and [n] to [n]."""
        products = (queries[:, :-1] * (self._keys[tokens] - self._centre)).sum(1)
        return products * self._scales[tokens] + queries[:, -1]

    def of_all(self, queries: Tensor) -> Tensor:
        """[n, width] to [n, size]."""
        vectors = queries[:, :-1]
        products = vectors.to(self._keys.dtype) @ self._keys.T - (vectors @ self._centre)[:, None]
        return products * self._scales + queries[:, -1:]


def token_values(layer: nn.Linear) -> TokenValues:
    """Shared by all members on one model."""
    if layer not in _token_values:
        _token_values[layer] = TokenValues(layer)
    return _token_values[layer]
