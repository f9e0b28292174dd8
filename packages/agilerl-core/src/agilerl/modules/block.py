"""What every built-in block shares: its last layer, its seed and the checks on its settings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from agilerl.errors import UsageError, integer
from agilerl.modules.base import EvolvableModule
from agilerl.modules.layers import ACTIVATIONS, Dense, activation_name, draw_count

MAX_WIDTH = 16_384
MAX_DEPTH = 64
EPS = 1e-5


class Block(EvolvableModule):
    """A module that ends in the dense layer `output`, and then `output_activation`."""

    output: Dense

    def __init__(self, output_activation: str | None) -> None:
        super().__init__()
        self.output_activation = activation_name(output_activation)

    @property
    def num_outputs(self) -> int:
        return len(self.output.weight)

    def _finish(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.output_activation](self.output(x))

    def _settings(self, names: str) -> dict[str, Any]:
        names = f"num_outputs output_activation {names}"
        return {name: getattr(self, name) for name in names.split()}


def seed_or_draw(seed: int | None = None) -> int:
    """Unseeded calls follow `torch.manual_seed`, as other modules do."""
    return int(torch.randint(2**31, ())) if seed is None else seed


def generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(seed_or_draw(seed))


def units_to_move(name: str, wanted: int | None, width: int, room: int, seed: int) -> int:
    """`wanted` or a random number, cut to the room that the bounds leave. It may be zero."""
    if wanted is None:
        wanted = draw_count(width, np.random.default_rng(seed))
    return max(0, min(integer(name, wanted), room))


def bounds(what: str, low: Any, high: Any, least: int, most: int) -> tuple[int, int]:
    low, high = integer(f"min_{what}", low, least, most), integer(f"max_{what}", high, least, most)
    if low > high:
        raise UsageError(f"min_{what} ({low}) is above max_{what} ({high}).")
    return low, high


def sizes(name: str, given: Any, example: str) -> list[int]:
    if not isinstance(given, list | tuple) or len(given) > MAX_DEPTH:
        raise UsageError(
            f"{name} must be a list of up to {MAX_DEPTH} sizes, such as {example}, not {given!r}."
        )
    return [integer(name, size, high=MAX_WIDTH) for size in given]


def flag(name: str, given: Any) -> bool:
    if not isinstance(given, bool):
        raise UsageError(f"{name} must be true or false, not {given!r}.")
    return given


def by_layer(name: str, given: Any, default: list[Any]) -> list[Any]:
    """A setting of `init_dict` that has an entry for each layer."""
    if given is not None and (not isinstance(given, list | tuple) or len(given) != len(default)):
        raise UsageError(f"{name} must be a list of {len(default)} entries, not {given!r}.")
    return list(given or default)
