"""What one member trains: LoRA weights whose rank can change, and Adam's moments for them."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from agilerl.modules import EvolvableModule
from agilerl.modules.base import mutation
from agilerl.protocols import State
from agilerl_llm._model._lora import Lora

_BETAS, _EPSILON = (0.9, 0.999), 1e-8


def fresh_down(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """As peft starts them."""
    bound = shape[-1] ** -0.5
    return torch.empty(*shape).uniform_(-bound, bound, generator=generator)


class Adapter(EvolvableModule):
    """The moments are replaced at each step and never written to, so copies need not copy them."""

    def __init__(self, lora: Lora, dropout: float, min_rank: int, max_rank: int) -> None:
        super().__init__()
        self.groups, self.scaling, self.dropout = lora.groups, lora.scaling, dropout
        self.min_rank, self.max_rank = min_rank, max_rank
        self.down = nn.ParameterList(tensor.clone() for tensor in lora.down)
        self.up = nn.ParameterList(tensor.clone() for tensor in lora.up)
        self.moments: list[tuple[Tensor, Tensor]] = []
        """For each of `parameters()`, from the first step on."""
        self.adam_steps = self.updates = 0
        """Since the moments were started, and in all."""

    @property
    def lora(self) -> Lora:
        """The live weights."""
        return Lora(self.groups, list(self.down), list(self.up), self.scaling)

    @property
    def init_dict(self) -> dict[str, Any]:
        return {"dropout": self.dropout, "min_rank": self.min_rank, "max_rank": self.max_rank}

    def is_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.parameters())

    def state(self) -> State:
        return {
            "lora": self.lora.frozen().state(),
            "settings": self.init_dict,
            "moments": [list(pair) for pair in self.moments],
            "adam_steps": self.adam_steps,
            "updates": self.updates,
        }

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        adapter = cls(Lora.from_state(state["lora"], device), **state["settings"])
        adapter.moments = [
            (mean.to(device), square.to(device)) for mean, square in state["moments"]
        ]
        adapter.adam_steps, adapter.updates = state["adam_steps"], state["updates"]
        return adapter

    @torch.no_grad()
    def step(self, lr: float, max_norm: float) -> float:
        """Clip the gradient, take Adam's step and drop the gradient. Returns its norm."""
        parameters = list(self.parameters())
        norm = nn.utils.clip_grad_norm_(parameters, max_norm)
        if not self.moments:
            zeros = map(torch.zeros_like, parameters)
            self.moments, self.adam_steps = [(zero, zero) for zero in zeros], 0
        self.adam_steps, self.updates = self.adam_steps + 1, self.updates + 1
        first, second = (1 - beta**self.adam_steps for beta in _BETAS)
        for i, parameter in enumerate(parameters):
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            mean = self.moments[i][0].lerp(gradient, 1 - _BETAS[0])
            square = self.moments[i][1].lerp(gradient.square(), 1 - _BETAS[1])
            parameter.addcdiv_(mean, (square / second).sqrt_().add_(_EPSILON), value=-lr / first)
            self.moments[i], parameter.grad = (mean, square), None
        return float(norm)

    @mutation()
    def add_rank(self, seed: int = 0) -> dict[str, Any] | None:
        """Double the rank, within its bound. New directions start with no effect."""
        rank = self.lora.rank
        added = min(2 * rank, self.max_rank) - rank
        if added <= 0:
            return None
        generator = torch.Generator().manual_seed(seed)
        for down, up in zip(self.down, self.up, strict=True):
            new = fresh_down((len(down), added, down.shape[2]), generator).to(down)
            down.data = torch.cat([down, new], 1)
            up.data = nn.functional.pad(up, (0, added))
        for i, (mean, square) in enumerate(self.moments):
            axis = 1 if i < len(self.down) else 2
            # Adam's correction of a cold start is long past, so zero here would mean huge steps.
            typical = square.mean(axis, keepdim=True).repeat_interleave(added, axis)
            self.moments[i] = (
                torch.cat([mean, torch.zeros_like(typical)], axis),
                torch.cat([square, typical], axis),
            )
        return {"seed": seed}

    @mutation()
    def remove_rank(self, seed: int = 0) -> dict[str, Any] | None:
        """Halve the rank, within its bound, keeping each layer's closest approximation."""
        kept = max(self.lora.rank // 2, self.min_rank)
        if kept >= self.lora.rank or not self.is_finite():
            return None
        for i, (down, up) in enumerate(zip(self.down, self.up, strict=True)):
            mix_down, mix_up = _leading_directions(down, up, kept)
            down.data, up.data = mix_down @ down, up @ mix_up
            if self.moments:  # each factor's gradient changes as the other factor does
                j = i + len(self.down)
                mean, square = self.moments[i]
                self.moments[i] = (mix_up.mT @ mean, mix_up.mT.square() @ square)
                mean, square = self.moments[j]
                self.moments[j] = (mean @ mix_down.mT, square @ mix_down.mT.square())
        return {"seed": seed}


def _leading_directions(down: Tensor, up: Tensor, kept: int) -> tuple[Tensor, Tensor]:
    """P and S for which (up @ S) @ (P @ down) is the truncated SVD of up @ down.

    The rows of P @ down come out orthogonal, and as long as the rows of `down` were on average.
    """
    squares, axes = torch.linalg.eigh((down @ down.mT).double())
    length = squares.mean(-1, keepdim=True).clamp(min=1e-30)
    stretch = (squares / length).clamp(min=1e-6).sqrt()[:, None]
    whitened = up.double() @ (axes * stretch)
    leading = torch.linalg.eigh(whitened.mT @ whitened)[1][..., -kept:]
    return ((axes / stretch) @ leading).mT.to(down), ((axes * stretch) @ leading).to(down)
