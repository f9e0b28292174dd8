"""The optimiser interface that the plain, stacked and compiled paths share, and Adam."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from agilerl.engine.torch_private import foreach
from agilerl.errors import unknown

Number = TypeVar("Number", float, Tensor)


class HyperparameterTensors(SimpleNamespace):
    """The `hp` of a loss or a schedule."""

    def __getattr__(self, name: str) -> Tensor:
        raise AttributeError(str(unknown("hyperparameter", name, vars(self))))


@dataclass(frozen=True, kw_only=True)
class Optimizer(ABC):
    """A step is: scale the learning rate, decay the weights, subtract `step`, then project.

    A subclass gives `slots` and `step`. The optimiser holds no state; the learner does.
    """

    slots: ClassVar[tuple[str, ...]] = ()
    """The names of the tensors that it keeps for each parameter. They start at zero."""

    schedule: Callable[..., Tensor] | None = None
    """`schedule(count, hp)` to a factor on the learning rate. `count` is 1 at the first step."""
    weight_decay: str | None = None
    """The hyperparameter that holds a decay, which is decoupled from the gradient as in AdamW."""
    project: Callable[[str, Tensor], Tensor] | None = None
    """`project(name, parameter)` to the parameter after a step. It may be padded with zeros."""

    @abstractmethod
    def step(
        self, gradient: Tensor, state: Sequence[Tensor], lr: Tensor, count: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        """The amount to subtract, and the new state. It is pure, and works entry by entry."""

    def step_in_place(
        self,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        states: Sequence[Tensor],
        lr: float,
        count: int,
    ) -> None:
        """`step` on the plain path, where each state is [slots, ...]. Override it for speed."""
        scalars = [torch.tensor(x, device=parameters[0].device) for x in (lr, count)]
        for parameter, gradient, state in zip(parameters, gradients, states, strict=True):
            change, new = self.step(gradient, list(state), *scalars)
            parameter.sub_(change)
            for slot, value in zip(state, new, strict=True):
                slot.copy_(value)

    def grown_state(self, parameter: Tensor, known: Tensor) -> Tensor:
        """The state of entries that a mutation adds, given the [slots, ...] state of others."""
        return parameter.new_zeros((len(self.slots), *parameter.shape))

    def scheduled(self, lr: Tensor, count: Tensor, hp: Mapping[str, Tensor]) -> Tensor:
        if self.schedule is None:
            return lr
        return lr * self.schedule(count.float(), HyperparameterTensors(**hp))


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer):
    """Kingma and Ba, 2015."""

    slots = ("mean", "square")

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8

    def step(
        self, gradient: Tensor, state: Sequence[Tensor], lr: Tensor, count: Tensor
    ) -> tuple[Tensor, Sequence[Tensor]]:
        (beta1, beta2), (mean, square) = self.betas, state
        if count.is_cpu:
            rate, unbias = (x.float() for x in self._corrected(lr, count.double()))
        else:  # not every GPU has float64, and in float32 1 - beta**count would lose digits
            first, second = (-(count * math.log(max(b, 1e-30))).expm1() for b in self.betas)
            rate, unbias = lr / first, second.rsqrt()
        mean = beta1 * mean + (1 - beta1) * gradient
        square = beta2 * square + (1 - beta2) * gradient * gradient
        return rate * mean / (square.sqrt() * unbias + self.eps), (mean, square)

    def step_in_place(
        self,
        parameters: Sequence[Tensor],
        gradients: Sequence[Tensor],
        states: Sequence[Tensor],
        lr: float,
        count: int,
    ) -> None:
        """It makes half as many passes over memory as `step`."""
        (beta1, beta2), (rate, unbias) = self.betas, self._corrected(lr, count)
        means, squares = ([state[slot] for state in states] for slot in (0, 1))
        foreach("lerp_", means, gradients, weight=1 - beta1)
        foreach("mul_", squares, beta2)
        foreach("addcmul_", squares, gradients, gradients, value=1 - beta2)
        roots = foreach("sqrt", squares)
        foreach("add_", roots, self.eps / unbias)
        foreach("addcdiv_", parameters, means, roots, value=-rate / unbias)

    def grown_state(self, parameter: Tensor, known: Tensor) -> Tensor:
        """With a square of zero, a new entry's first steps would be several times `lr`."""
        state = super().grown_state(parameter, known)
        state[1] = known[1].mean()
        return state

    def _corrected(self, lr: Number, count: Number) -> tuple[Number, Number]:
        """The step size, and the factor on the square's root, that undo the start at zero."""
        return lr / (1 - self.betas[0] ** count), (1 - self.betas[1] ** count) ** -0.5


def clip_factor(squared_norm: Tensor, limit: Tensor | float) -> Tensor:
    return (limit / (squared_norm.sqrt() + 1e-6)).clamp(max=1)
