"""What the built-in blocks share: their last layer, choosing units, and checks on settings."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from agilerl.errors import UsageError, integer
from agilerl.modules.base import EvolvableModule
from agilerl.modules.layers import Activation, Dense
from agilerl.protocols import State

MAX_WIDTH = 16_384
MAX_DEPTH = 64

_Entry = TypeVar("_Entry")


class Block(EvolvableModule):
    """A module that ends in the dense layer `output`, and then `output_activation`."""

    output: Dense

    def __init__(self, output_activation: str | None) -> None:
        super().__init__()
        self.activate_output = Activation(output_activation)

    @property
    def output_activation(self) -> str:
        return self.activate_output.name

    @output_activation.setter
    def output_activation(self, name: str | None) -> None:
        self.activate_output = Activation(name)

    @property
    def num_outputs(self) -> int:
        return len(self.output.weight)

    def initialise(
        self, rng: np.random.Generator, init_layers: bool, output_vanish: bool = False
    ) -> None:
        """Orthogonal weights in every layer, and a last layer that starts a tenth as large."""
        if flag("init_layers", init_layers):
            for layer in self.modules():
                if isinstance(layer, Dense):
                    layer.make_orthogonal(rng)
        if flag("output_vanish", output_vanish):
            self.output.scale(0.1)

    def attributes(self, names: str) -> State:
        """The attributes of these space-separated names, which are also constructor keywords."""
        return {name: getattr(self, name) for name in names.split()}


# Choosing units for a mutation


def draw_count(width: int, rng: np.random.Generator) -> int:
    """How many units a mutation adds or removes: an eighth, a quarter or half of the layer."""
    return max(1, width // int(rng.choice([8, 4, 2])))


def unit_count(name: str, wanted: int | None, width: int, room: int, seed: int) -> int:
    """`wanted` or a random number, cut to the room that the bounds leave. It may be zero."""
    if wanted is None:
        wanted = draw_count(width, np.random.default_rng(seed))
    return max(0, min(integer(name, wanted), room))


def weakest_units(usefulness: Tensor, count: int) -> list[int]:
    return sorted(usefulness.argsort(stable=True)[:count].tolist())


def remaining_units(width: int, removed: list[int], device: torch.device) -> Tensor:
    kept = sorted(set(range(width)) - set(removed))
    if len(kept) + len(removed) != width:
        raise UsageError(f"units must be different numbers from 0 to {width - 1}, not {removed}.")
    return torch.tensor(kept, device=device)


def pixels_of(channels: Tensor, area: int) -> Tensor:
    """Where these channels lie in a flattened image."""
    return (channels[:, None] * area + torch.arange(area, device=channels.device)).flatten()


# Checking a constructor's arguments


def bounds(what: str, low: int, high: int, least: int, most: int) -> tuple[int, int]:
    low, high = integer(f"min_{what}", low, least, most), integer(f"max_{what}", high, least, most)
    if low > high:
        raise UsageError(f"min_{what} ({low}) is above max_{what} ({high}).")
    return low, high


def sizes(name: str, given: object, example: str) -> list[int]:
    if not isinstance(given, list | tuple) or len(given) > MAX_DEPTH:
        raise UsageError(
            f"{name} must be a list of up to {MAX_DEPTH} sizes, such as {example}, not {given!r}."
        )
    return [integer(name, size, high=MAX_WIDTH) for size in given]


def flag(name: str, given: object) -> bool:
    if not isinstance(given, bool):
        raise UsageError(f"{name} must be true or false, not {given!r}.")
    return given


def by_layer(name: str, given: Sequence[_Entry] | None, default: Sequence[_Entry]) -> list[_Entry]:
    """A setting of `init_dict` that has an entry for each layer."""
    if given is not None and (not isinstance(given, list | tuple) or len(given) != len(default)):
        raise UsageError(f"{name} must be a list of {len(default)} entries, not {given!r}.")
    return list(given or default)
