"""LoRA weights as a plain value, applied to a linear layer or merged into it."""

import functools
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from agilerl.plugin_api import UsageError
from agilerl.protocols import State

LINEAR = (nn.Linear, Conv1D)


def init_down(shape: Sequence[int], generator: torch.Generator) -> Tensor:
    """Uniform, as peft initialises LoRA's A matrix."""
    bound = shape[-1] ** -0.5
    return torch.empty(*shape).uniform_(-bound, bound, generator=generator)


def layer_shape(layer: nn.Linear | Conv1D) -> tuple[int, int]:
    """Inputs and outputs."""
    return (
        tuple(layer.weight.shape)
        if isinstance(layer, Conv1D)
        else (layer.in_features, layer.out_features)
    )


@dataclass(frozen=True, eq=False)
class Lora:
    """A layer's weight gains `scaling * up @ down`. Layers of one shape are stacked in a group."""

    groups: Sequence[Sequence[str]]
    down: Sequence[Tensor]  # [layers, rank, inputs] for each group
    up: Sequence[Tensor]  # [layers, outputs, rank]
    scaling: float

    @classmethod
    def stack(cls, layers: dict[str, tuple[Tensor, Tensor]], scaling: float) -> Self:
        groups: dict[tuple[torch.Size, torch.Size], list[str]] = {}
        for name, (down, up) in layers.items():
            groups.setdefault((down.shape, up.shape), []).append(name)
        downs, ups = (
            [
                torch.stack([layers[n][i].detach().float() for n in names])
                for names in groups.values()
            ]
            for i in (0, 1)
        )
        return cls(list(groups.values()), downs, ups, scaling)

    @classmethod
    def from_state(cls, state: State, device: torch.device) -> Self:
        down, up = ([tensor.to(device) for tensor in state[part]] for part in ("down", "up"))
        return cls(state["groups"], down, up, state["scaling"])

    def state(self) -> State:
        return {
            "groups": [list(names) for names in self.groups],
            "down": list(self.down),
            "up": list(self.up),
            "scaling": self.scaling,
        }

    @property
    def rank(self) -> int:
        return self.down[0].shape[1]

    def layers(self, dtype: torch.dtype = torch.float32) -> Iterator[tuple[str, Tensor, Tensor]]:
        for names, down, up in zip(self.groups, self.down, self.up, strict=True):
            yield from zip(names, down.to(dtype).unbind(), up.to(dtype).unbind(), strict=True)

    def frozen(self) -> Self:
        """A copy. Nothing ever writes to one, so members and their states may share it."""
        down, up = ([tensor.detach().clone() for tensor in part] for part in (self.down, self.up))
        return type(self)(self.groups, down, up, self.scaling)

    def equals(self, other: "Lora | None") -> bool:
        """None is the bare model."""
        if other is None:
            return not any(up.any() for up in self.up)
        pairs = zip([*self.down, *self.up], [*other.down, *other.up], strict=True)
        return self.scaling == other.scaling and all(torch.equal(*pair) for pair in pairs)

    def signature(self) -> list[float]:
        """A few numbers that any step of training changes."""
        return [float(part.detach().sum(dtype=torch.float64)) for part in (*self.down, *self.up)]

    @functools.cached_property
    def checksum(self) -> int:
        """Of the weights when it is first asked for."""
        total = zlib.crc32(repr(self.scaling).encode())
        for tensor in (*self.down, *self.up):
            total = zlib.crc32(tensor.detach().cpu().contiguous().numpy().data, total)
        return total


def lora_hook(
    down: Tensor,
    up: Tensor,
    scaling: float,
    dropout: tuple[float, int] | None,
    layer: nn.Module,
    arguments: tuple[Tensor, ...],
    output: Tensor,
) -> Tensor:
    """A forward hook, once all before `layer` is bound. `dropout` is a chance and a seed."""
    x = arguments[0].flatten(0, -2)
    if dropout:  # seeded anew, so that a checkpointed layer draws the same mask the second time
        generator = torch.Generator(x.device).manual_seed(dropout[1])
        kept = torch.empty_like(x).bernoulli_(1 - dropout[0], generator=generator)
        x = x * kept / (1 - dropout[0])
    return torch.addmm(output.flatten(0, -2), x @ down.T, up.T, alpha=scaling).view_as(output)


@torch.no_grad()
def merge_lora(model: PreTrainedModel, lora: Lora) -> PreTrainedModel:
    """Give `model` new weights. Its old ones are not written to.

    Quantised ones become the values that they stood for, which is what the adapter was added to.
    """
    if getattr(model, "is_quantized", False):
        try:
            model = model.dequantize(model.dtype)
        except NotImplementedError:
            raise UsageError(
                "The model is quantised in a way that transformers cannot undo, so the adapter "
                "cannot be merged into it. Use the saved agent's adapter/ on that model."
            ) from None
    generator = torch.Generator(model.device).manual_seed(0)
    for name, down, up in lora.layers():
        layer = model.get_submodule(name)
        change = lora.scaling * up @ down
        weight = layer.weight + (change.T if isinstance(layer, Conv1D) else change)
        weight = _rounded(weight, layer.weight.dtype, generator)
        layer.weight = nn.Parameter(weight.contiguous(), False)
    return model


def _rounded(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Stochastically. In half precision, the nearest value to a slightly changed weight is the old
    one, so rounding to it would take out what was learned.
    """
    if exact.dtype == dtype:
        return exact
    nearest = exact.to(dtype)
    error = exact - nearest
    beyond = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error).to(dtype))
    chance = error / (beyond.float() - nearest.float())
    drawn = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(drawn < chance, beyond, nearest)
