"""The layers that blocks are made of. They can gain and lose units, and can be zero-padded.

In a template, one layer computes any of several members' layers. A member's weights lie in the
leading corner of the layer's own, amid zeros. What zeros cannot express (how many units count in a
LayerNorm, its epsilon, whether the member has the layer at all, its activation) comes in as
per-member `constants`. So a block that is made of these layers is written only once.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import wrap_torch_function

from agilerl.errors import unknown
from agilerl.modules.base import crop_parameter, extend_parameter
from agilerl.modules.init import generator, orthogonal, uniform

__all__ = ["Dense", "Norm"]

EPS = 1e-5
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


class Activation:
    """An activation function by name. It is no module, which keeps a forward pass cheaper."""

    def __init__(self, name: str | None) -> None:
        self.name = activation_name(name)
        self.options = [self.name]
        """In a template: every member's activation."""
        self.index: Tensor | None = None
        """In a template with several `options`: the member's own."""

    def __call__(self, x: Tensor) -> Tensor:
        if self.index is None:
            return ACTIVATIONS[self.name](x)
        y, *alternatives = (ACTIVATIONS[name](x) for name in self.options)
        for index, alternative in enumerate(alternatives, 1):
            y = torch.where(self.index == index, alternative, y)
        return y


class Layer(nn.Module):
    """A layer that needs more than a member's zero-padded weights to compute that member."""

    constants: Mapping[str, Tensor] | None = None
    """In a template: the result of `member_constants`. Otherwise None."""

    def member_constants(self, member: Self | None) -> dict[str, Tensor]:
        """Called on the template's layer, with the member's or None if it has no such layer."""
        raise NotImplementedError


class Norm(Layer):
    """A LayerNorm over the last axis, which leaves padding out of its statistics."""

    def __init__(self, width: int, eps: float = EPS) -> None:
        super().__init__()
        self.eps = eps
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        if self.constants is None:
            return functional.layer_norm(x, x.shape[-1:], self.gain, self.shift, self.eps)
        return _padded_norm(x, self.gain, self.shift, self.constants)

    def member_constants(self, member: Self | None) -> dict[str, Tensor]:
        return _norm_constants(len(self.gain), member)

    @torch.no_grad()
    def add_outputs(self, count: int, rng: np.random.Generator) -> None:
        """Existing outputs keep their values, if the new inputs come from `add_mean_outputs`."""
        self.eps *= widen_norm(self, count, rng)

    def keep_outputs(self, kept: Tensor) -> None:
        for name in ("gain", "shift"):
            crop_parameter(self, name, 0, kept)


class Dense(Layer):
    """`W x + b`, then a LayerNorm if it has `eps`. With `noise_std` it has scales for noise.

    A `residual` layer has a `gate`, and `activated` adds its gated output to its input.
    The weight is [outputs, inputs, *kernel], so that convolutions change width in the same way.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rng: np.random.Generator | None = None,
        eps: float | None = None,
        residual: bool = False,
        noise_std: float | None = None,
        kernel: Sequence[int] = (),
    ) -> None:
        super().__init__()
        self.eps, self.noise_std = eps, noise_std
        rng, bound = rng or generator(None), (inputs * math.prod(kernel)) ** -0.5
        self.weight = nn.Parameter(uniform(rng, bound, outputs, inputs, *kernel))
        self.bias = nn.Parameter(uniform(rng, bound, outputs))
        self.gain = None if eps is None else nn.Parameter(torch.ones(outputs))
        self.shift = None if eps is None else nn.Parameter(torch.zeros(outputs))
        self.gate = nn.Parameter(torch.ones(outputs)) if residual else None
        if noise_std is not None:
            self.weight_scale = nn.Parameter(torch.full_like(self.weight, noise_std * bound))
            self.bias_scale = nn.Parameter(torch.full_like(self.bias, noise_std * bound))

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """`noise` is [2, width]: one draw for the inputs, and one for the outputs."""
        weight, bias = (self.weight, self.bias) if noise is None else self._perturbed(noise)
        if self.constants is None:
            return self.normalise(functional.linear(x, weight, bias))
        return self.normalise(transposed_linear(x, weight, bias))

    def activated(self, x: Tensor, activation: Activation, noise: Tensor | None = None) -> Tensor:
        """The output as a hidden layer: after the activation, and any skip connection."""
        y = self(x, noise)
        if self.constants is None:
            return activation(y) if self.gate is None else x + self.gate * activation(y)
        return _features_last(
            self._padded_hidden(_features_first(x), _features_first(y), activation), y.shape
        )

    def _padded_hidden(self, x: Tensor, y: Tensor, activation: Activation) -> Tensor:
        """On [features, samples]. A layer that the member lacks has `skip` 1 and a gate of 0."""
        y = activation(y)
        if self.gate is None or not self.constants:
            return y
        x = pad_to(x, len(y), x.shape[1])[: len(y)] if len(x) != len(y) else x
        skip = self.constants["skip"]
        return skip * x + (self.gate + (1 - skip))[:, None] * y

    def _perturbed(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        outputs, inputs = self.weight.shape
        input_noise, output_noise = noise[0, :inputs], noise[1, :outputs]
        weight = self.weight + self.weight_scale * (output_noise[:, None] * input_noise)
        return weight, self.bias + self.bias_scale * output_noise

    def normalise(self, y: Tensor) -> Tensor:
        gain, shift = self.gain, self.shift
        if self.eps is None or gain is None or shift is None:
            return y
        if self.constants is None:
            return functional.layer_norm(y, y.shape[-1:], gain, shift, self.eps)
        return _padded_norm(y, gain, shift, self.constants)

    def member_constants(self, member: Self | None) -> dict[str, Tensor]:
        constants = {} if self.eps is None else _norm_constants(len(self.bias), member)
        if self.gate is not None:
            constants["skip"] = torch.tensor(float(member is None or member.gate is not None))
        return constants

    def extra_repr(self) -> str:
        outputs, inputs = self.weight.shape[:2]
        extras = {"normalised": self.eps, "residual": self.gate, "noisy": self.noise_std}
        return ", ".join([f"{inputs} -> {outputs}", *(k for k in extras if extras[k] is not None)])

    @torch.no_grad()
    def make_orthogonal(self, rng: np.random.Generator) -> None:
        """Orthogonal weights with ReLU's gain of √2 (Saxe et al., 2014), and no bias."""
        matrix = orthogonal(rng, *self.weight.flatten(1).shape)
        self.weight.copy_(2**0.5 * matrix.reshape(self.weight.shape))
        self.bias.zero_()

    @torch.no_grad()
    def scale(self, factor: float) -> None:
        """Multiply what it computes before any LayerNorm, noise included."""
        noise = () if self.noise_std is None else (self.weight_scale, self.bias_scale)
        for parameter in (self.weight, self.bias, *noise):
            parameter.mul_(factor)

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

    @torch.no_grad()
    def add_outputs(self, count: int, rng: np.random.Generator) -> None:
        """Existing outputs keep their values. Normalised new ones start as constants."""
        row = self.weight.shape[1:]
        bound = math.prod(row) ** -0.5
        if self.eps is None:
            extend_parameter(self, "weight", 0, uniform(rng, bound, count, *row))
            extend_parameter(self, "bias", 0, uniform(rng, bound, count))
        else:
            self.add_mean_outputs(count)
            self.eps *= widen_norm(self, count, rng)
        if self.gate is not None:
            extend_parameter(self, "gate", 0, torch.zeros(count))
        if self.noise_std is not None:
            extend_parameter(
                self, "weight_scale", 0, torch.full((count, *row), self.noise_std * bound)
            )
            extend_parameter(self, "bias_scale", 0, torch.full((count,), self.noise_std * bound))

    def add_mean_outputs(self, count: int) -> None:
        """Units at the mean leave the mean alone and dilute the variance by a known share."""
        extend_parameter(
            self, "weight", 0, self.weight.mean(0).expand(count, *self.weight.shape[1:])
        )
        extend_parameter(self, "bias", 0, self.bias.mean().expand(count))

    def add_inputs(self, count: int) -> None:
        zeros = torch.zeros(len(self.weight), count, *self.weight.shape[2:])
        for name in self._matrices():
            extend_parameter(self, name, 1, zeros)

    def add_constant_inputs(self, values: Tensor, rng: np.random.Generator) -> None:
        """Read new inputs that start at `values`. Their effect is taken out of the bias."""
        outputs, inputs = self.weight.shape[:2]
        columns = uniform(rng, 0.1 * inputs**-0.5, outputs, len(values)).to(self.weight)
        self.add_inputs(len(values))
        self.weight.view(outputs, inputs + len(values), -1)[:, inputs:, self._inner_tap] = columns
        self.bias.sub_(columns @ values)

    @property
    def _inner_tap(self) -> int:
        """A place in the kernel that never falls on padding, where the input is zero."""
        return 0

    def keep_outputs(self, kept: Tensor) -> None:
        for name, _ in list(self.named_parameters(recurse=False)):
            crop_parameter(self, name, 0, kept)

    def keep_inputs(self, kept: Tensor) -> None:
        for name in self._matrices():
            crop_parameter(self, name, 1, kept)

    def replace(self, name: str, value: Tensor) -> None:
        """Set a parameter to a value of any shape."""
        setattr(self, name, nn.Parameter(value, self.get_parameter(name).requires_grad))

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


class Conv(Dense):
    """A 2-D convolution. `window` is the kernel's starting size, which fixes the output's.

    A kernel grows down and to the right, over zeros put there. `margin` zeros go all round.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rng: np.random.Generator,
        eps: float | None = None,
        residual: bool = False,
        *,
        kernel: int,
        stride: int = 1,
        window: int | None = None,
        margin: int = 0,
    ) -> None:
        super().__init__(inputs, outputs, rng, eps, residual, kernel=(kernel, kernel))
        self.stride, self.window, self.margin = stride, window or kernel, margin

    @property
    def kernel(self) -> int:
        return self.weight.shape[-1]

    @property
    def _inner_tap(self) -> int:
        return self.margin * (self.kernel + 1)

    def output_size(self, size: Sequence[int]) -> list[int]:
        return [(side + 2 * self.margin - self.window) // self.stride + 1 for side in size]

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """[B, C, H, W]. The LayerNorm is over each pixel's channels. There is no noisy form."""
        weight = self.weight
        if grown := weight.shape[-1] - self.window:
            x = functional.pad(x, (0, grown, 0, grown))
        y = functional.conv2d(x, weight, self.bias, self.stride, self.margin)
        if self.eps is None:
            return y
        if self.constants is None:
            return self.normalise(y.movedim(-3, -1)).movedim(-1, -3)
        return _as_images(self.normalise(_by_channel(y).mT).mT, y)

    def activated(self, x: Tensor, activation: Activation, noise: Tensor | None = None) -> Tensor:
        y = self(x)
        if self.constants is not None:
            return _as_images(self._padded_hidden(_by_channel(x), _by_channel(y), activation), y)
        y = y.relu_() if activation.name == "ReLU" else activation(y)
        return y if self.gate is None else x + self.gate[:, None, None] * y

    def resize_kernel(self, kernel: int) -> None:
        for dim in (2, 3):
            shape = list(self.weight.shape)
            if kernel < shape[dim]:
                crop_parameter(self, "weight", dim, torch.arange(kernel, device=self.weight.device))
            else:
                shape[dim] = kernel - shape[dim]
                extend_parameter(self, "weight", dim, torch.zeros(shape))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, kernel {self.kernel}, stride {self.stride}"


# Templates compute on [features, samples]. The samples' axis is the long one, and generated code
# vectorises the last axis. Between layers the transposes cancel, and cost nothing.


def _features_first(x: Tensor) -> Tensor:
    return x.mT if x.ndim == 2 else x.permute(*range(x.ndim)[::-1]).reshape(x.shape[-1], -1)


def _features_last(y: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse for a tensor of `shape`, whose last axis may have changed."""
    if len(shape) == 2:
        return y.mT
    return y.reshape(len(y), *shape[-2::-1]).permute(*range(len(shape))[::-1])


def _by_channel(images: Tensor) -> Tensor:
    """[B, C, H, W] as [C, H * W * B]."""
    return images.movedim(0, -1).flatten(1)


def _as_images(y: Tensor, like: Tensor) -> Tensor:
    return y.unflatten(1, (*like.shape[2:], len(like))).movedim(-1, 0)


@wrap_torch_function(lambda x, weight, bias: (x, weight, bias))  # so that `last_layer` sees it
def transposed_linear(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`functional.linear`, with the result's samples innermost in memory."""
    return _features_last(weight @ _features_first(x) + bias[:, None], x.shape)


def _norm_constants(width: int, member: Norm | Dense | None) -> dict[str, Tensor]:
    """Epsilon, and each unit's share in a mean: zero for padding."""
    eps, live = 1.0, width
    if member is not None and member.eps is not None and member.gain is not None:
        eps, live = member.eps, len(member.gain)
    return {"eps": torch.tensor(eps), "share": (torch.arange(width) < live) / live}


def _padded_norm(x: Tensor, gain: Tensor, shift: Tensor, constants: Mapping[str, Tensor]) -> Tensor:
    """`functional.layer_norm` over the member's own units."""

    def mean(y: Tensor) -> Tensor:
        return (y * constants["share"][:, None]).sum(0)

    centre = mean(_features_first(x))
    y = _features_first(x) - centre
    y = y * torch.rsqrt(mean(y * y) + constants["eps"])
    return _features_last(y * gain[:, None] + shift[:, None], x.shape)


def corner(shape: Iterable[int]) -> tuple[slice, ...]:
    """The index of a tensor's leading part of this shape."""
    return tuple(slice(size) for size in shape)


def pad_to(x: Tensor, *shape: int) -> Tensor:
    """`x` with zeros after it, along each axis where it is smaller than `shape`."""
    lacking = [max(0, wanted - size) for wanted, size in zip(shape, x.shape, strict=True)]
    return functional.pad(x, [n for gap in lacking[::-1] for n in (0, gap)]) if any(lacking) else x


def widen_norm(norm: Norm | Dense, count: int, rng: np.random.Generator) -> float:
    """Fit a LayerNorm's gain and shift to new units at the mean. Returns its epsilon's factor."""
    gain = norm.get_parameter("gain")
    share = len(gain) / (len(gain) + count)
    gain.mul_(share**0.5)
    extend_parameter(norm, "gain", 0, torch.ones(count))
    extend_parameter(norm, "shift", 0, 0.3 + uniform(rng, 0.2, count))  # alive under ReLU
    return share
