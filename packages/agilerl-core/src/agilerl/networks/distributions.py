"""A policy's distribution over any action space, as pure functions of tensors.

An action is a flat vector of floats here: a Discrete choice counted from 0, a bit, or a Box's
number in the environment's own units. Noise comes in as an argument, and zero gives the mode.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torch.nn import functional

from agilerl.envs.spaces import Array, Space, empty_actions, flatten, pick
from agilerl.errors import UsageError

LOG_ROOT_TAU = 0.5 * math.log(math.tau)
NO_BOUNDS = 1e30
"""A Box this wide counts as having none."""
_FORBIDDEN = -1e9
"""A masked logit. It is finite, so that entropy and gradients are too."""
_UNUSED = torch.empty(0)


class Draws(NamedTuple):
    """Each gives [rows, width] random numbers for a width."""

    uniform: Callable[[int], Tensor]
    normal: Callable[[int], Tensor]

    @classmethod
    def of(cls, rng: np.random.Generator, rows: int) -> Self:
        return cls(
            lambda width: torch.from_numpy(rng.random((rows, width), np.float32)),
            lambda width: torch.from_numpy(rng.standard_normal((rows, width), np.float32)),
        )


def _inner(uniform: Tensor) -> Tensor:
    return uniform.clamp(1e-10, 1 - 1e-7)


class DistributionInputs(NamedTuple):
    """A distribution's parameters for a batch. Each is None if no part of the space has any."""

    output: Tensor
    """Logits and means, [batch, outputs]."""
    mask: Tensor | None
    log_std: Tensor | None


Reading = DistributionInputs


class _Parameters(NamedTuple):
    """One factor's columns of these. What it has no use for is empty."""

    output: Tensor
    mask: Tensor
    log_std: Tensor


class Categorical:
    """`count` choices among `options` each."""

    deviations = 0

    def __init__(self, count: int, options: int) -> None:
        self.width, self._options = count, options
        self.outputs = self.masks = count * options

    def noise(self, rng: np.random.Generator, rows: int) -> Array:
        return rng.gumbel(size=(rows, self.outputs))

    def drawn_noise(self, draws: Draws) -> Tensor:
        return -(-_inner(draws.uniform(self.outputs)).log()).log()

    def sample(self, params: _Parameters, noise: Tensor) -> Tensor:
        # Even a network that has diverged chooses legally.
        logits = torch.where(params.output.isnan(), 0, params.output + noise).clamp(min=-1e38)
        logits = torch.where(params.mask, logits, -torch.inf)
        return logits.unflatten(1, (self.width, self._options)).argmax(2).float()

    def score(self, params: _Parameters, action: Tensor) -> tuple[Tensor, Tensor]:
        logits = torch.where(params.mask, params.output, _FORBIDDEN)
        log_p = logits.unflatten(1, (self.width, self._options)).log_softmax(2)
        chosen = action[..., None] == torch.arange(self._options, device=action.device)
        return torch.where(chosen, log_p, 0).sum((1, 2)), -(log_p.exp() * log_p).sum((1, 2))


class Bernoulli:
    """A masked bit stays 0."""

    deviations = 0

    def __init__(self, count: int) -> None:
        self.width = self.outputs = self.masks = count

    def noise(self, rng: np.random.Generator, rows: int) -> Array:
        return rng.logistic(size=(rows, self.outputs))

    def drawn_noise(self, draws: Draws) -> Tensor:
        uniform = _inner(draws.uniform(self.outputs))
        return (uniform / (1 - uniform)).log()

    def sample(self, params: _Parameters, noise: Tensor) -> Tensor:
        return (params.mask & (params.output + noise > 0)).float()

    def score(self, params: _Parameters, action: Tensor) -> tuple[Tensor, Tensor]:
        log_one, log_zero = (
            -functional.softplus(-params.output),
            -functional.softplus(params.output),
        )
        log_p = torch.where(action > 0, log_one, log_zero)
        entropy = -(log_one.exp() * log_one + log_zero.exp() * log_zero)
        return (log_p * params.mask).sum(1), (entropy * params.mask).sum(1)


class ClippedGaussian:
    """Its mean and deviation are in units that put finite bounds at -1 and 1.

    A draw beyond a bound becomes the bound, whose probability is that of the whole tail (Fujita and
    Maeda, 2018). So the action that the environment gets is the one that is learned from.
    """

    masks = 0

    def __init__(self, space: spaces.Box) -> None:
        low, high = (bound.ravel().astype(np.float64) for bound in (space.low, space.high))
        with np.errstate(invalid="ignore", over="ignore"):
            bounded = (high - low < NO_BOUNDS) & (high > low)
            centre = np.where(bounded, (low + high) / 2, np.clip(0, low, high))
            self._table = np.stack([low, high, centre, np.where(bounded, (high - low) / 2, 1)])
        self._whole = space.dtype is not None and space.dtype.kind != "f"
        self.width = self.outputs = self.deviations = len(low)

    def noise(self, rng: np.random.Generator, rows: int) -> Array:
        return rng.standard_normal((rows, self.outputs))

    def drawn_noise(self, draws: Draws) -> Tensor:
        return draws.normal(self.outputs)

    def sample(self, params: _Parameters, noise: Tensor) -> Tensor:
        low, high, centre, half = noise.new_tensor(self._table)
        action = centre + half * (params.output + params.log_std.exp() * noise)
        action = torch.where(action == action, action, centre)
        return ((action + 0.5).floor() if self._whole else action).maximum(low).minimum(high)

    def score(self, params: _Parameters, action: Tensor) -> tuple[Tensor, Tensor]:
        low, high, centre, half = action.new_tensor(self._table)
        per_unit = (-params.log_std).exp() / half
        z = (action - centre - half * params.output) * per_unit
        log_width = params.log_std + half.log() + LOG_ROOT_TAU
        if self._whole:  # the probability of all that is rounded to this number
            top, bottom = (_normal_logit(z + side * per_unit) for side in (0.5, -0.5))
            inner = (1 - (bottom - top).exp()).clamp(min=1e-30).log()
            log_p = torch.where((action > low) & (action < high), inner, 0)
            log_p = log_p - torch.where(action < high, functional.softplus(-top), 0)
            log_p = log_p - torch.where(action > low, functional.softplus(bottom), 0)
        else:
            tail = -functional.softplus(_normal_logit(torch.where(action <= low, -z, z)))
            log_p = torch.where((action <= low) | (action >= high), tail, -0.5 * z * z - log_width)
        return log_p.sum(1), (log_width + 0.5).expand_as(z).sum(1)


class SquashedGaussian(ClippedGaussian):
    """A draw goes through a tanh, whose range is stretched to the bounds."""

    def __init__(self, space: spaces.Box) -> None:
        super().__init__(space)
        low, high = self._table[:2]
        if self._whole or not ((low < high) & (high - low < NO_BOUNDS)).all():
            raise UsageError(f"squash_output needs real numbers in finite bounds, not {space}.")

    def sample(self, params: _Parameters, noise: Tensor) -> Tensor:
        low, high, centre, half = noise.new_tensor(self._table)
        action = centre + half * (params.output + params.log_std.exp() * noise).tanh()
        return torch.where(action == action, action, centre).maximum(low).minimum(high)

    def score(self, params: _Parameters, action: Tensor) -> tuple[Tensor, Tensor]:
        """The entropy has no closed form, so Gauss-Hermite quadrature at three points gives it."""
        _, _, centre, half = action.new_tensor(self._table)
        unit = ((action - centre) / half).clamp(-1 + 1e-6, 1 - 1e-6)
        drawn = 0.5 * ((1 + unit) / (1 - unit)).log()
        mean, deviation = params.output, params.log_std.exp()
        z, log_width = (drawn - mean) / deviation, params.log_std + half.log() + LOG_ROOT_TAU
        below, above = (log_tanh_slope(mean + side * 3**0.5 * deviation) for side in (-1, 1))
        entropy = log_width + 0.5 + (below + 4 * log_tanh_slope(mean) + above) / 6
        return (-0.5 * z * z - log_width - log_tanh_slope(drawn)).sum(1), entropy.sum(1)


def log_tanh_slope(x: Tensor) -> Tensor:
    """log(1 - tanh(x)²), without overflow."""
    return 2 * (math.log(2) - x - functional.softplus(-2 * x))


def _normal_logit(z: Tensor) -> Tensor:
    """Its sigmoid is the normal distribution function to 1.4e-4 (Page, 1977), with finite logs."""
    return z * (1.5976 + 0.070566 * z * z)


class Distribution:
    """The product of one factor for each part of the space. `squash` concerns its Boxes."""

    def __init__(self, space: Space, squash: bool = False) -> None:
        self._space, self._leaves = space, flatten(space)
        self._factors = [f for leaf in self._leaves.values() for f in _factors(leaf, squash)]
        if not self._factors:
            raise UsageError(f"The action space {space} is empty.")
        self._sizes = {
            name: [getattr(factor, name) for factor in self._factors]
            for name in ("outputs", "masks", "deviations", "width")
        }
        self.outputs, self.masks, self.deviations, self.width = map(sum, self._sizes.values())

    def noise(self, rng: np.random.Generator, rows: int) -> Array:
        return np.concatenate([f.noise(rng, rows) for f in self._factors], 1, dtype=np.float32)

    def drawn_noise(self, draws: Draws) -> Tensor:
        """`noise` on tensors alone."""
        return torch.cat([factor.drawn_noise(draws) for factor in self._factors], 1)

    def _by_factor(
        self, inputs: DistributionInputs, x: Tensor, size: str
    ) -> Iterator[tuple[Categorical | Bernoulli | ClippedGaussian, _Parameters, Tensor]]:
        """Each factor, with its parameters and its columns of `x`, which `size` counts."""
        columns = [
            [_UNUSED] * len(self._factors) if value is None else value.split(self._sizes[name], -1)
            for value, name in zip(inputs, ("outputs", "masks", "deviations"), strict=True)
        ]
        parameters = map(_Parameters, *columns)
        return zip(self._factors, parameters, x.split(self._sizes[size], -1), strict=True)

    def sample(self, inputs: DistributionInputs, noise: Tensor) -> Tensor:
        parts = self._by_factor(inputs, noise, "outputs")
        return torch.cat([factor.sample(params, x) for factor, params, x in parts], 1)

    def score(self, inputs: DistributionInputs, action: Tensor) -> tuple[Tensor, Tensor]:
        """Each action's log-probability, and the distribution's entropy."""
        parts = self._by_factor(inputs, action, "width")
        log_p, entropy = zip(*(factor.score(params, x) for factor, params, x in parts), strict=True)
        return sum(log_p[1:], log_p[0]), sum(entropy[1:], entropy[0])

    def leaves_a_choice(self, mask: Array) -> bool:
        parts = zip(self._factors, np.hsplit(mask, np.cumsum(self._sizes["masks"])), strict=False)
        choices = ((f.width, part) for f, part in parts if isinstance(f, Categorical))
        return all(part.reshape(len(part), width, -1).any(2).all() for width, part in choices)

    def to_env(self, flat: Array) -> Array:
        """[rows, width] as the actions that environments take."""
        actions, start = empty_actions(self._space, len(flat)), 0
        for path, leaf in self._leaves.items():
            target = actions[path] if path else actions
            values = flat[:, start : (start := start + target[0].size)].reshape(target.shape)
            if isinstance(leaf, spaces.Box):  # a bound may have been rounded to single precision
                target[:] = np.clip(values, leaf.low, leaf.high)
            else:
                target[:] = values.astype(np.int64) + getattr(leaf, "start", 0)
        return actions

    def from_env(self, actions: object) -> Array:
        parts = []
        for path, leaf in self._leaves.items():
            values = np.asarray(pick(actions, path)).reshape(-1, *leaf.shape)
            parts.append((values - getattr(leaf, "start", 0)).reshape(len(values), -1))
        return np.concatenate(parts, 1).astype(np.float32)


def _factors(leaf: Space, squash: bool) -> list[Categorical | Bernoulli | ClippedGaussian]:
    if isinstance(leaf, spaces.Box):
        return [SquashedGaussian(leaf) if squash else ClippedGaussian(leaf)]
    if isinstance(leaf, spaces.MultiBinary):
        return [Bernoulli(math.prod(leaf.shape))]
    if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        raise UsageError(
            f"The action space {leaf} is not supported: it has no fixed size. Use Discrete, "
            "MultiDiscrete, MultiBinary or Box, alone or in a Dict or Tuple."
        )
    counts = np.ravel(leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec).tolist()
    return [Categorical(len(list(run)), options) for options, run in itertools.groupby(counts)]
