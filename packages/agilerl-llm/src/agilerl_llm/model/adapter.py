"""What one member trains: LoRA weights whose rank can change, along with their moments."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from agilerl.modules.base import mutation
from agilerl.protocols import State
from agilerl_llm.model.lora import Lora
from agilerl_llm.model.trained import Trained

_IDLE = 1e-6
"""Directions this much weaker than the strongest have learned nothing."""


def fresh_down(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """As peft starts them."""
    bound = shape[-1] ** -0.5
    return torch.empty(*shape).uniform_(-bound, bound, generator=generator)


class Adapter(Trained):
    def __init__(self, lora: Lora, dropout: float, min_rank: int, max_rank: int) -> None:
        super().__init__()
        self.groups, self.scaling, self.dropout = lora.groups, lora.scaling, dropout
        self.min_rank, self.max_rank = min_rank, max_rank
        self.down = nn.ParameterList(tensor.clone() for tensor in lora.down)
        self.up = nn.ParameterList(tensor.clone() for tensor in lora.up)

    @property
    def lora(self) -> Lora:
        """The live weights."""
        return Lora(self.groups, list(self.down), list(self.up), self.scaling)

    @property
    def init_dict(self) -> dict[str, Any]:
        return {"dropout": self.dropout, "min_rank": self.min_rank, "max_rank": self.max_rank}

    def state(self) -> State:
        return {"lora": self.lora.frozen().state(), "settings": self.init_dict, **super().state()}

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        adapter = cls(Lora.from_state(state["lora"], device), **state["settings"])
        adapter.restore_optimiser(state)
        return adapter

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
        """Halve the rank, within its bound, keeping each layer's closest approximation.

        Until its first step, an adapter has to compute what it started as.
        """
        kept = max(self.lora.rank // 2, self.min_rank)
        if kept >= self.lora.rank or not self.is_finite():
            return None
        idle = all(up[..., kept:].abs().max() <= _IDLE * up.abs().max() for up in self.up)
        if not (idle or self.updates):
            return None
        for i, (down, up) in enumerate(zip(self.down, self.up, strict=True)):
            if idle:  # in another basis the same function would round differently
                mix_down = torch.eye(kept, down.shape[1], device=down.device)
                mix_up = mix_down.mT
            else:
                mix_down, mix_up = _leading_directions(down, up, kept)
            down.data, up.data = mix_down @ down, up @ mix_up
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
    squares, axes = torch.linalg.eigh((down @ down.mT).double())
    length = squares.mean(-1, keepdim=True).clamp(min=1e-30)
    stretch = (squares / length).clamp(min=1e-6).sqrt()[:, None]
    whitened = up.double() @ (axes * stretch)
    leading = torch.linalg.eigh(whitened.mT @ whitened)[1][..., -kept:]
    return ((axes / stretch) @ leading).mT.to(down), ((axes * stretch) @ leading).to(down)
