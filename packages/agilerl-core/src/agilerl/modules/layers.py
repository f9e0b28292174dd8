"""Dense layers that can gain and lose units."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agilerl.errors import UsageError, unknown
from agilerl.modules.allowance import spend
from agilerl.modules.base import _crop, _extend

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "ELU": functional.elu,
    "GELU": functional.gelu,
    "Identity": lambda x: x,
    "LeakyReLU": functional.leaky_relu,
    "Mish": functional.mish,
    "ReLU": functional.relu,
    "SiLU": functional.silu,
    "Sigmoid": torch.sigmoid,
    "Softplus": functional.softplus,
    "Softsign": functional.softsign,
    "Tanh": torch.tanh,
}


def activation_name(name: str | None) -> str:
    for known in ACTIVATIONS:
        if known.lower() == ("identity" if name is None else str(name).lower()):
            return known
    raise unknown("activation", name, ACTIVATIONS)


def uniform(rng: np.random.Generator, bound: float, *shape: int) -> Tensor:
    spend(math.prod(shape))
    return torch.from_numpy(rng.uniform(-bound, bound, shape).astype(np.float32))


class Dense(nn.Module):
    """`W x + b`, perhaps noisy or normalised. If it has a `gate`, its block adds the output to `x`.

    The weight is [outputs, inputs, *kernel], so that convolutions change width in the same way.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rng: np.random.Generator,
        eps: float | None = None,
        residual: bool = False,
        noise_std: float | None = None,
        kernel: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.eps, self.noise_std = eps, noise_std
        bound = (inputs * math.prod(kernel)) ** -0.5
        self.weight = nn.Parameter(uniform(rng, bound, outputs, inputs, *kernel))
        self.bias = nn.Parameter(uniform(rng, bound, outputs))
        self.gain = None if eps is None else nn.Parameter(torch.ones(outputs))
        self.shift = None if eps is None else nn.Parameter(torch.zeros(outputs))
        self.gate = nn.Parameter(torch.ones(outputs)) if residual else None
        if noise_std is not None:
            self.weight_scale = nn.Parameter(torch.full_like(self.weight, noise_std * bound))
            self.bias_scale = nn.Parameter(torch.full_like(self.bias, noise_std * bound))

    @torch.no_grad()
    def make_constant(self, rng: np.random.Generator) -> None:
        """Ignore the input for now. Every unit is alive, even under ReLU."""
        self.weight.zero_()
        if self.gain is None or self.shift is None:
            self.bias.copy_(0.3 + uniform(rng, 0.2, len(self.bias)))
        else:
            self.bias.copy_(uniform(rng, 1, len(self.bias)))
            self.gain.fill_(0.2)
            self.shift.fill_(0.5)
        if self.noise_std is not None:
            self.weight_scale.zero_()
            self.bias_scale.zero_()

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        if noise is None:
            return self.normalise(functional.linear(x, self.weight, self.bias))
        weight, bias = perturbed(dict(self.named_parameters()), noise)
        return self.normalise(functional.linear(x, weight, bias))

    def normalise(self, x: Tensor) -> Tensor:
        if self.eps is None:
            return x
        return functional.layer_norm(x, x.shape[-1:], self.gain, self.shift, self.eps)

    def extra_repr(self) -> str:
        outputs, inputs = self.weight.shape[:2]
        extras = {"normalised": self.eps, "residual": self.gate, "noisy": self.noise_std}
        return ", ".join([f"{inputs} -> {outputs}", *(k for k in extras if extras[k] is not None)])

    def add_outputs(self, count: int, rng: np.random.Generator) -> None:
        """Existing outputs keep their values. Normalised new ones start as constants."""
        row = self.weight.shape[1:]
        bound = math.prod(row) ** -0.5
        if self.eps is None:
            _extend(self, "weight", 0, uniform(rng, bound, count, *row))
            _extend(self, "bias", 0, uniform(rng, bound, count))
        else:
            self.add_mean_outputs(count)
            self.eps *= dilute(self, count, rng)
        if self.gate is not None:
            _extend(self, "gate", 0, torch.zeros(count))
        if self.noise_std is not None:
            _extend(self, "weight_scale", 0, torch.full((count, *row), self.noise_std * bound))
            _extend(self, "bias_scale", 0, torch.full((count,), self.noise_std * bound))

    def add_mean_outputs(self, count: int) -> None:
        """Units at the mean leave the mean alone and dilute the variance by a known share."""
        _extend(self, "weight", 0, self.weight.mean(0).expand(count, *self.weight.shape[1:]))
        _extend(self, "bias", 0, self.bias.mean().expand(count))

    def add_inputs(self, count: int) -> None:
        zeros = torch.zeros(len(self.weight), count, *self.weight.shape[2:])
        for name in self._matrices():
            _extend(self, name, 1, zeros)

    def add_constant_inputs(self, values: Tensor, rng: np.random.Generator) -> None:
        """Read new inputs that start at `values`. Their effect is taken out of the bias."""
        outputs, inputs = self.weight.shape[:2]
        columns = uniform(rng, 0.1 * inputs**-0.5, outputs, len(values)).to(self.weight)
        self.add_inputs(len(values))
        # Only a kernel's first tap is sure never to fall on padding, where the input is zero.
        self.weight.view(outputs, inputs + len(values), -1)[:, inputs:, 0] = columns
        self.bias.sub_(columns @ values)

    def keep_outputs(self, kept: Tensor) -> None:
        for name, _ in list(self.named_parameters(recurse=False)):
            _crop(self, name, 0, kept)

    def keep_inputs(self, kept: Tensor) -> None:
        for name in self._matrices():
            _crop(self, name, 1, kept)

    def _matrices(self) -> list[str]:
        return ["weight"] if self.noise_std is None else ["weight", "weight_scale"]

    def output_strength(self) -> Tensor:
        """A stand-in, from the weights alone, for how large each output runs."""
        if self.gain is not None and self.shift is not None:
            return self.gain.abs() + self.shift.abs()
        return self.weight.flatten(1).norm(dim=1) + self.bias.abs()

    def input_strength(self) -> Tensor:
        """How strongly each input is read."""
        weight = self.weight.movedim(0, -1)
        return (weight if self.gate is None else weight * self.gate).flatten(1).norm(dim=1)


def perturbed(layer: Mapping[str, Tensor], noise: Tensor) -> tuple[Tensor, Tensor]:
    """A noisy layer's weight and bias under one draw of [2, width]: inputs' noise, outputs'."""
    outputs, inputs = layer["weight"].shape
    entering, leaving = noise[0, :inputs], noise[1, :outputs]
    weight = layer["weight"] + layer["weight_scale"] * (leaving[:, None] * entering)
    return weight, layer["bias"] + layer["bias_scale"] * leaving


def dilute(norm: Any, count: int, rng: np.random.Generator) -> float:
    """Fit a LayerNorm's gain and shift to new units at the mean. Gives its epsilon's factor."""
    share = len(norm.gain) / (len(norm.gain) + count)
    norm.gain.mul_(share**0.5)
    _extend(norm, "gain", 0, torch.ones(count))
    _extend(norm, "shift", 0, 0.3 + uniform(rng, 0.2, count))  # alive under ReLU
    return share


def weakest(usefulness: Tensor, count: int) -> list[int]:
    return sorted(usefulness.argsort(stable=True)[:count].tolist())


def others(width: int, removed: list[int], device: torch.device) -> Tensor:
    kept = sorted(set(range(width)) - set(removed))
    if len(kept) + len(removed) != width:
        raise UsageError(f"units must be different numbers from 0 to {width - 1}, not {removed}.")
    return torch.tensor(kept, device=device)


def draw_count(width: int, rng: np.random.Generator) -> int:
    """How many units a mutation moves: an eighth, a quarter or half of the layer."""
    return max(1, width // int(rng.choice([8, 4, 2])))
