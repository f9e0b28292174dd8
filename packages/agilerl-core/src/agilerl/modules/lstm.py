"""A long short-term memory whose state keeps one size however it mutates."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.errors import UsageError, integer
from agilerl.modules.base import _crop, _extend, mutation
from agilerl.modules.block import (
    MAX_DEPTH,
    MAX_WIDTH,
    Block,
    bounds,
    by_layer,
    generator,
    seed_or_draw,
    units_to_move,
)
from agilerl.modules.layers import Dense, others, uniform, weakest
from agilerl.modules.recurrence import PaddedLSTM, pack, recur, unpack

__all__ = ["EvolvableLSTM"]

_FORGET, _CANDIDATE = 1, 2


class _Cell(nn.Module):
    """One layer's weights. The first axis is the gate: input, forget, candidate, output."""

    def __init__(self, inputs: int, width: int, rng: np.random.Generator, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.weight, self.recurrent, self.bias = map(nn.Parameter, _rows(width, inputs, width, rng))

    def tensors(self) -> dict[str, Any]:
        return dict(self.named_parameters()) | ({"keep": 1} if self.residual else {})

    def add_inputs(self, name: str, count: int) -> None:
        _extend(self, name, 2, torch.zeros(*self.bias.shape, count))

    def add_units(self, count: int, rng: np.random.Generator) -> None:
        self.add_inputs("recurrent", count)
        rows = _rows(count, self.weight.shape[2], self.recurrent.shape[2], rng)
        for name, new in zip(("weight", "recurrent", "bias"), rows, strict=True):
            _extend(self, name, 1, new)

    def keep_units(self, kept: Tensor) -> None:
        for name, dim in (("weight", 1), ("recurrent", 1), ("recurrent", 2), ("bias", 1)):
            _crop(self, name, dim, kept)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[2]} -> {self.weight.shape[1]}" + ", residual" * self.residual


def _rows(count: int, inputs: int, width: int, rng: np.random.Generator) -> list[Tensor]:
    weight = uniform(rng, inputs**-0.5, 4, count, inputs)
    recurrent, bias = uniform(rng, width**-0.5, 4, count, width), torch.zeros(4, count)
    bias[_FORGET] = 1  # remember by default
    return [weight, recurrent, bias]


class EvolvableLSTM(Block):
    """Stacked LSTM layers of one width, then a dense layer.

    The bounds limit mutations, and set `state_size`. `residual` and `state_shape` describe what
    mutations have done; they are for `init_dict`.
    """

    def __init__(
        self,
        input_size: int,
        hidden_state_size: int,
        num_outputs: int,
        *,
        num_layers: int = 1,
        output_activation: str | None = None,
        min_hidden_state_size: int = 16,
        max_hidden_state_size: int = 256,
        min_layers: int = 1,
        max_layers: int = 2,
        residual: Sequence[bool] | None = None,
        state_shape: Sequence[int] | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        super().__init__(output_activation)
        inputs = integer("input_size", input_size)
        width = integer("hidden_state_size", hidden_state_size, high=MAX_WIDTH)
        depth = integer("num_layers", num_layers, high=MAX_DEPTH)
        self.min_hidden_state_size, self.max_hidden_state_size = bounds(
            "hidden_state_size", min_hidden_state_size, max_hidden_state_size, 1, MAX_WIDTH
        )
        self.min_layers, self.max_layers = bounds("layers", min_layers, max_layers, 1, MAX_DEPTH)
        needed = [max(depth, self.max_layers), max(width, self.max_hidden_state_size)]
        self.state_shape = list(map(max, needed, by_layer("state_shape", state_shape, needed)))

        rng = generator(seed)
        self.cells = nn.ModuleList(
            _Cell(width if i else inputs, width, rng, adds)
            for i, adds in enumerate(by_layer("residual", residual, [False] * depth))
        )
        self.output = Dense(width, integer("num_outputs", num_outputs), rng)
        self.to(device)

    @property
    def _cells(self) -> list[_Cell]:
        return [*self.cells]

    @property
    def num_inputs(self) -> int:
        return self._cells[0].weight.shape[2]

    input_size = num_inputs

    @property
    def hidden_state_size(self) -> int:
        return self.output.weight.shape[1]

    @property
    def num_layers(self) -> int:
        return len(self.cells)

    @property
    def state_size(self) -> int:
        """Room for h and c of the largest network within the bounds. Unused entries are zero."""
        return 2 * self.state_shape[0] * self.state_shape[1]

    @property
    def init_dict(self) -> dict[str, Any]:
        return self._settings(
            "input_size hidden_state_size num_layers min_hidden_state_size max_hidden_state_size "
            "min_layers max_layers"
        ) | {"residual": [c.residual for c in self._cells], "state_shape": list(self.state_shape)}

    def forward(self, x: Tensor) -> Tensor:
        """The last output for `x` [B, T, F], or [B, F] as one step, from a state of zero."""
        x = x[:, None] if x.ndim == 2 else x
        self._check(x)
        y, _ = recur([cell.tensors() for cell in self._cells], x)
        return self._finish(y[:, -1].mT)

    def unroll(self, x: Tensor, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        """Every output [B, T, outputs] for `x` [B, T, F], and the state after the last step.

        `state` is [B, state_size]. It is zeroed before each step at which `starts` [B, T] is true.
        """
        self._check(x)
        if state.shape != (x.shape[0], self.state_size) or starts.shape != x.shape[:2]:
            raise UsageError(
                f"state must be {[len(x), self.state_size]} and starts {list(x.shape[:2])} in "
                f"shape, not {list(state.shape)} and {list(starts.shape)}."
            )
        cells = [cell.tensors() for cell in self._cells]
        y, state = recur(cells, x, unpack(state, self.state_shape), starts)
        return self._finish(y.permute(2, 1, 0)), pack(state, self.state_shape)

    def _check(self, x: Tensor) -> None:
        if x.ndim != 3 or x.shape[2] != self.num_inputs or not x.numel():
            raise UsageError(
                f"The LSTM takes [batch, steps, {self.num_inputs}], not {list(x.shape)}."
            )

    @mutation("layer")
    def add_layer(self, seed: int | None = None) -> dict[str, Any] | None:
        """Append a residual layer that has nothing to remember yet, and so adds zero."""
        if self.num_layers >= self.max_layers:
            return None
        seed, width = seed_or_draw(seed), self.hidden_state_size
        cell = _Cell(width, width, generator(seed), residual=True)
        for parameter in cell.parameters():
            parameter[_CANDIDATE] = 0
        self.cells.append(cell.to(self.output.weight).train(self.training))
        return {"seed": seed}

    @mutation("layer")
    def remove_layer(self, seed: int | None = None) -> dict[str, Any] | None:
        """Drop the last layer. This changes the function, unless it has just been added."""
        if self.num_layers <= self.min_layers:
            return None
        del self.cells[-1]
        return {}

    @mutation("node")
    def add_node(
        self, numb_new_nodes: int | None = None, seed: int | None = None
    ) -> dict[str, Any] | None:
        """Widen every layer by units that nothing reads yet."""
        seed, width = seed_or_draw(seed), self.hidden_state_size
        room = self.max_hidden_state_size - width
        if not (count := units_to_move("numb_new_nodes", numb_new_nodes, width, room, seed)):
            return None
        rng = np.random.default_rng([seed, 1])
        for cell in self._cells[1:]:
            cell.add_inputs("weight", count)
        for cell in self._cells:
            cell.add_units(count, rng)
        self.output.add_inputs(count)
        return {"numb_new_nodes": count, "seed": seed}

    @mutation("node")
    def remove_node(
        self,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> dict[str, Any] | None:
        """Drop `units` from every layer, by default the least read. This changes the function.

        The other units move up, so a state from before no longer fits them.
        """
        seed, width = seed_or_draw(seed), self.hidden_state_size
        wanted, room = len(units) if units else numb_new_nodes, width - self.min_hidden_state_size
        if not (count := units_to_move("numb_new_nodes", wanted, width, room, seed)):
            return None
        readers = [c.recurrent for c in self._cells] + [c.weight for c in self._cells[1:]]
        read = self.output.input_strength() + sum(w.flatten(0, 1).norm(dim=0) for w in readers)
        units = (units or weakest(read, count))[:count]
        kept = others(width, units, read.device)
        for cell in self._cells[1:]:
            _crop(cell, "weight", 2, kept)
        for cell in self._cells:
            cell.keep_units(kept)
        self.output.keep_inputs(kept)
        return {"units": units, "seed": seed}

    def _add_inputs(self, count: int) -> None:
        self._cells[0].add_inputs("weight", count)

    def _keep_inputs(self, kept: Tensor) -> None:
        _crop(self._cells[0], "weight", 2, kept)

    def _input_strength(self) -> Tensor:
        return self._cells[0].weight.flatten(0, 1).norm(dim=0)

    def _padding(self) -> PaddedLSTM | None:
        return PaddedLSTM.around(self) if type(self) is EvolvableLSTM else None
