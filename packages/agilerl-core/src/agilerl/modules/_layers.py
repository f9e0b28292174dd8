"""Dense layers that can gain and lose units."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agilerl._errors import unknown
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
    return torch.from_numpy(rng.uniform(-bound, bound, shape).astype(np.float32))


class Dense(nn.Module):
    """`W x + b`, perhaps normalised. If it has a `gate`, the MLP adds its output to `x`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rng: np.random.Generator,
        eps: float | None = None,
        residual: bool = False,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(uniform(rng, inputs**-0.5, outputs, inputs))
        self.bias = nn.Parameter(uniform(rng, inputs**-0.5, outputs))
        self.gain = None if eps is None else nn.Parameter(torch.ones(outputs))
        self.shift = None if eps is None else nn.Parameter(torch.zeros(outputs))
        self.gate = nn.Parameter(torch.ones(outputs)) if residual else None

    @classmethod
    @torch.no_grad()
    def constant(cls, width: int, rng: np.random.Generator, eps: float | None) -> "Dense":
        """A residual layer that ignores its input so far. Every unit is alive, even under ReLU."""
        layer = cls(width, width, rng, eps, residual=True)
        layer.weight.zero_()
        if layer.gain is None or layer.shift is None:
            layer.bias.copy_(0.3 + uniform(rng, 0.2, width))
        else:
            layer.bias.copy_(uniform(rng, 1, width))
            layer.gain.fill_(0.2)
            layer.shift.fill_(0.5)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        x = functional.linear(x, self.weight, self.bias)
        if self.eps is None:
            return x
        return functional.layer_norm(x, x.shape[-1:], self.gain, self.shift, self.eps)

    def extra_repr(self) -> str:
        outputs, inputs = self.weight.shape
        extras = [", normalised"] * (self.eps is not None) + [", residual"] * (
            self.gate is not None
        )
        return f"{inputs} -> {outputs}{''.join(extras)}"

    def add_outputs(self, count: int, rng: np.random.Generator) -> None:
        """Existing outputs keep their values. Normalised new ones start as constants."""
        outputs, inputs = self.weight.shape
        if self.eps is None or self.gain is None:
            _extend(self, "weight", 0, uniform(rng, inputs**-0.5, count, inputs))
            _extend(self, "bias", 0, uniform(rng, inputs**-0.5, count))
        else:
            # Units at the mean leave the mean alone and dilute the variance by a known share.
            _extend(self, "weight", 0, self.weight.mean(0).expand(count, inputs))
            _extend(self, "bias", 0, self.bias.mean().expand(count))
            share = outputs / (outputs + count)
            self.eps *= share
            self.gain.mul_(share**0.5)
            _extend(self, "gain", 0, torch.ones(count))
            _extend(self, "shift", 0, 0.3 + uniform(rng, 0.2, count))  # alive under ReLU
        if self.gate is not None:
            _extend(self, "gate", 0, torch.zeros(count))

    def add_inputs(self, count: int) -> None:
        _extend(self, "weight", 1, torch.zeros(len(self.weight), count))

    def add_constant_inputs(self, values: Tensor, rng: np.random.Generator) -> None:
        """Read new inputs that start at `values`. Their effect is taken out of the bias."""
        outputs, inputs = self.weight.shape
        columns = uniform(rng, 0.1 * inputs**-0.5, outputs, len(values)).to(self.weight)
        _extend(self, "weight", 1, columns)
        self.bias.sub_(columns @ values)

    def keep_outputs(self, kept: Tensor) -> None:
        for name, _ in list(self.named_parameters()):
            _crop(self, name, 0, kept)

    def keep_inputs(self, kept: Tensor) -> None:
        _crop(self, "weight", 1, kept)

    def output_strength(self) -> Tensor:
        """A stand-in, from the weights alone, for how large each output runs."""
        if self.gain is not None and self.shift is not None:
            return self.gain.abs() + self.shift.abs()
        return self.weight.norm(dim=1) + self.bias.abs()


def weakest(usefulness: Tensor, count: int) -> list[int]:
    return sorted(usefulness.argsort(stable=True)[:count].tolist())


def others(width: int, removed: list[int], device: torch.device) -> Tensor:
    return torch.tensor(sorted(set(range(width)) - set(removed)), device=device)


def draw_count(width: int, rng: np.random.Generator) -> int:
    """How many units a mutation moves: an eighth, a quarter or half of the layer."""
    return max(1, width // int(rng.choice([8, 4, 2])))
