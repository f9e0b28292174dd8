"""A long short-term memory whose state keeps one size however it mutates."""

from collections.abc import Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.errors import UsageError, integer
from agilerl.modules.base import Keywords, crop_parameter, extend_parameter, merge_sizes, mutation
from agilerl.modules.block import (
    MAX_DEPTH,
    MAX_WIDTH,
    Block,
    bounds,
    by_layer,
    remaining_units,
    unit_count,
    weakest_units,
)
from agilerl.modules.init import generator, seed_or_draw, uniform
from agilerl.modules.layers import Dense, Layer, pad_to
from agilerl.plugins.translation import translated
from agilerl.protocols import State

__all__ = ["EvolvableLSTM"]

_FORGET, _CANDIDATE = 1, 2


class LSTMLayer(Layer):
    """Each parameter's first axis is the gate: input, forget, candidate, output.

    A unit or a residual layer whose weights are all zero stays at zero, so it can be padding.
    """

    def __init__(self, inputs: int, width: int, rng: np.random.Generator, residual: bool) -> None:
        super().__init__()
        self.residual = residual
        self.weight, self.recurrent, self.bias = map(nn.Parameter, _rows(width, inputs, width, rng))

    def forward(
        self, x: Tensor, state: Tensor | None, resets: Sequence[Tensor | None]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """From `x` [F, T, B] and `state` [2, H or more, B] to [H, T, B], and the last h and c."""
        (_, steps, batch), width = x.shape, self.bias.shape[1]
        recurrent = self.recurrent.flatten(0, 1)
        from_inputs = self.weight.flatten(0, 1) @ x.flatten(1) + self.bias.flatten()[:, None]
        if state is None:
            h = c = x.new_zeros(width, batch)
        elif self.constants is None:
            h, c = state[:, :width].unbind()
        else:  # a state from before a mutation may hold values for units that the member has lost
            h, c = torch.where(self.constants["live"] > 0, state[:, :width], 0).unbind()
        outputs = []
        for sums, reset in zip(_by_step(from_inputs, steps, batch), resets, strict=True):
            if reset is not None:
                # Not a product with zero, which would keep a NaN for ever.
                h, c = torch.where(reset, 0, h), torch.where(reset, 0, c)
            input_gate, forget_gate, candidate, output_gate = (sums + recurrent @ h).split(width)
            c = forget_gate.sigmoid() * c + input_gate.sigmoid() * candidate.tanh()
            h = output_gate.sigmoid() * c.tanh()
            outputs.append(h)
        y = torch.cat(outputs, 1).view(width, steps, batch)
        if self.residual:
            y = y + (1 if self.constants is None else self.constants["skip"]) * x
        return y, h, c

    def member_constants(self, member: Self | None) -> dict[str, Tensor]:
        live = 0 if member is None else member.bias.shape[1]
        constants = {"live": (torch.arange(self.bias.shape[1]) < live).float()[:, None]}
        if self.residual:
            constants["skip"] = torch.tensor(float(member is None or member.residual))
        return constants

    def add_inputs(self, count: int) -> None:
        extend_parameter(self, "weight", 2, torch.zeros(*self.bias.shape, count))

    def keep_inputs(self, kept: Tensor) -> None:
        crop_parameter(self, "weight", 2, kept)

    def input_strength(self) -> Tensor:
        return self.weight.flatten(0, 1).norm(dim=0)

    def add_units(self, count: int, rng: np.random.Generator) -> None:
        extend_parameter(self, "recurrent", 2, torch.zeros(*self.bias.shape, count))
        rows = _rows(count, self.weight.shape[2], self.recurrent.shape[2], rng)
        for name, new in zip(("weight", "recurrent", "bias"), rows, strict=True):
            extend_parameter(self, name, 1, new)

    def keep_units(self, kept: Tensor) -> None:
        for name, dim in (("weight", 1), ("recurrent", 1), ("recurrent", 2), ("bias", 1)):
            crop_parameter(self, name, dim, kept)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[2]} -> {self.weight.shape[1]}" + ", residual" * self.residual


def _by_step(x: Tensor, steps: int, batch: int) -> Sequence[Tensor]:
    if torch.compiler.is_exporting():  # ONNX's optimiser fails on a split by the batch size
        return x.unflatten(1, (steps, batch)).unbind(1)
    return x.split(batch, 1)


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

    padded_sizes = ("input_size", "hidden_state_size", "num_outputs")

    @translated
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
            LSTMLayer(width if i else inputs, width, rng, adds)
            for i, adds in enumerate(by_layer("residual", residual, [False] * depth))
        )
        self.output = Dense(width, integer("num_outputs", num_outputs), rng)
        self.to(device)

    @property
    def _cells(self) -> list[LSTMLayer]:
        return [*self.cells]

    @property
    def input_layer(self) -> LSTMLayer:
        return self._cells[0]

    @property
    def num_inputs(self) -> int:
        return self.input_layer.weight.shape[2]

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
    def residual(self) -> list[bool]:
        return [cell.residual for cell in self._cells]

    @property
    def init_dict(self) -> State:
        return self.attributes(
            "num_outputs output_activation input_size hidden_state_size num_layers "
            "min_hidden_state_size max_hidden_state_size min_layers max_layers residual"
        ) | {"state_shape": list(self.state_shape)}

    def template_args(self) -> State:
        layers, width = self.state_shape  # as bounds, these give the template the same state
        return self.attributes("input_size hidden_state_size num_outputs num_layers residual") | {
            "max_layers": layers,
            "min_hidden_state_size": 1,
            "max_hidden_state_size": width,
        }

    def merge_template_args(self, a: State, b: State) -> State | None:
        a, b = sorted((a, b), key=lambda args: args["num_layers"])
        residual = list(map(max, a["residual"] + [True] * b["num_layers"], b["residual"]))
        depth = {"num_layers": b["num_layers"], "residual": residual}
        if merged := merge_sizes(a | depth, b | depth, self.padded_sizes):
            width = min(merged["hidden_state_size"], merged["max_hidden_state_size"])
            return merged | {"hidden_state_size": width}
        return None

    @translated
    def forward(self, x: Tensor) -> Tensor:
        """The last output for `x` [B, T, F], or [B, F] as one step, from a state of zero."""
        x = x[:, None] if x.ndim == 2 else x
        self._check(x)
        y, _ = self._run(x, [None] * self.num_layers, [None] * x.shape[1])
        return self.activate_output(self.output(y[:, -1].mT))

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
        layers, width = self.state_shape
        before = state.mT.unflatten(0, (layers, 2, width)).unbind()
        y, finals = self._run(x, before, starts.bool().unbind(1))
        after = pad_to(torch.stack(finals).unflatten(0, (-1, 2)), layers, 2, width, x.shape[0])
        return self.activate_output(self.output(y.permute(2, 1, 0))), after.flatten(0, 2).mT

    def _run(
        self, x: Tensor, states: Sequence[Tensor | None], resets: Sequence[Tensor | None]
    ) -> tuple[Tensor, list[Tensor]]:
        """From `x` [B, T, F] to [H, T, B], and each layer's last h and c."""
        x, finals = x.permute(2, 1, 0), []
        for cell, state in zip(self._cells, states, strict=False):
            x, h, c = cell(x, state, resets)
            finals += [h, c]
        return x, finals

    def _check(self, x: Tensor) -> None:
        if x.ndim != 3 or x.shape[2] != self.num_inputs or not x.numel():
            raise UsageError(
                f"The LSTM takes [batch, steps, {self.num_inputs}], not {list(x.shape)}."
            )

    @mutation("layer")
    def add_layer(self, seed: int | None = None) -> Keywords | None:
        """Append a residual layer that has nothing to remember yet, and so adds zero."""
        if self.num_layers >= self.max_layers:
            return None
        seed, width = seed_or_draw(seed), self.hidden_state_size
        cell = LSTMLayer(width, width, generator(seed), residual=True)
        for parameter in cell.parameters():
            parameter[_CANDIDATE] = 0
        self.cells.append(cell.to(self.output.weight).train(self.training))
        return {"seed": seed}

    @mutation("layer")
    def remove_layer(self, seed: int | None = None) -> Keywords | None:
        """Drop the last layer. This changes the function, unless it has just been added."""
        if self.num_layers <= self.min_layers:
            return None
        del self.cells[-1]
        return {}

    @mutation("node")
    def add_node(
        self, numb_new_nodes: int | None = None, seed: int | None = None
    ) -> Keywords | None:
        """Widen every layer by units that nothing reads yet."""
        seed, width = seed_or_draw(seed), self.hidden_state_size
        room = self.max_hidden_state_size - width
        if not (count := unit_count("numb_new_nodes", numb_new_nodes, width, room, seed)):
            return None
        rng = np.random.default_rng([seed, 1])
        for cell in self._cells[1:]:
            cell.add_inputs(count)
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
    ) -> Keywords | None:
        """Drop `units` from every layer, by default the least read. This changes the function.

        The other units move up, so a state from before no longer fits them.
        """
        seed, width = seed_or_draw(seed), self.hidden_state_size
        wanted, room = len(units) if units else numb_new_nodes, width - self.min_hidden_state_size
        if not (count := unit_count("numb_new_nodes", wanted, width, room, seed)):
            return None
        readers = [c.recurrent for c in self._cells] + [c.weight for c in self._cells[1:]]
        read = self.output.input_strength() + sum(w.flatten(0, 1).norm(dim=0) for w in readers)
        units = (units or weakest_units(read, count))[:count]
        kept = remaining_units(width, units, read.device)
        for cell in self._cells[1:]:
            cell.keep_inputs(kept)
        for cell in self._cells:
            cell.keep_units(kept)
        self.output.keep_inputs(kept)
        return {"units": units, "seed": seed}
