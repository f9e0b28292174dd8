"""What the MLP and the CNN share: a sequence of hidden layers, and its mutations."""

import numpy as np
from torch import Tensor, nn

from agilerl.errors import integer
from agilerl.modules.base import Keywords, mutation
from agilerl.modules.block import Block, draw_count, pixels_of, remaining_units, weakest_units
from agilerl.modules.init import seed_or_draw
from agilerl.modules.layers import EPS, Activation, Dense, activation_name
from agilerl.plugins.translation import translated
from agilerl.protocols import State


class SequentialBlock(Block):
    """`hidden` layers, each followed by `activation`. Growth appends residual ones."""

    hidden: nn.ModuleList
    activate: Activation
    layer_norm: bool
    min_hidden_layers: int
    max_hidden_layers: int

    @property
    def activation(self) -> str:
        return self.activate.name

    @activation.setter
    def activation(self, name: str) -> None:
        self.activate = Activation(name)

    @property
    def layers(self) -> list[Dense]:
        return [*self.hidden, self.output]

    @property
    def widths(self) -> list[int]:
        return [len(layer.weight) for layer in self.layers[:-1]]

    @property
    def residual(self) -> list[bool]:
        return [layer.gate is not None for layer in self.layers[:-1]]

    @property
    def norm_eps(self) -> list[float | None] | None:
        return [layer.eps for layer in self.layers[:-1]] if self.layer_norm else None

    @property
    def output_layernorm(self) -> bool:
        return self.output.eps is not None

    @property
    def output_eps(self) -> float | None:
        return self.output.eps

    @mutation("layer")
    def add_layer(self, seed: int | None = None) -> Keywords | None:
        """Append a residual layer that starts as a constant, which the output's bias cancels."""
        if not 0 < len(self.hidden) < self.max_hidden_layers:
            return None
        seed = seed_or_draw(seed)
        rng = np.random.default_rng(seed)
        layer = self._residual(self.widths[-1], rng, EPS if self.layer_norm else None)
        layer.make_constant(rng)
        self.hidden.append(layer.to(self.output.weight).train(self.training))
        self.output.bias.sub_(self._effect(self._at_rest(layer)))
        return {"seed": seed}

    @mutation("layer")
    def remove_layer(self, seed: int | None = None) -> Keywords | None:
        """Drop the last hidden layer, and fold a linear stand-in for it into the output.

        This changes the function, unless the layer has just been added.
        """
        if len(self.hidden) <= max(self.min_hidden_layers, 1):
            return None
        last = self.layers[-2]
        self.output.bias.add_(self._effect(last.bias if last.gate is None else self._at_rest(last)))
        if last.gate is None:
            self._fold(last)
        del self.hidden[-1]
        return {}

    @translated
    @mutation("activation")
    def change_activation(
        self, activation: str = "ReLU", seed: int | None = None
    ) -> Keywords | None:
        """Keep the weights and swap the hidden activation. This changes the function."""
        if activation_name(activation) == self.activation or not self.hidden:
            return None
        self.activation = activation
        return {"activation": self.activation}

    @mutation("consequence")
    def renew_units(self, hidden_layer: int, units: list[int], seed: int | None = None) -> Keywords:
        """Replace these units by new ones, on which nothing depends yet."""
        room, seed = [len(units)] * len(self.hidden), seed_or_draw(seed)
        self.narrow(room, hidden_layer, "units", None, seed, units)
        self.widen(room, hidden_layer, "units", len(units), seed)
        return {"hidden_layer": hidden_layer, "units": units, "seed": seed}

    def _residual(self, width: int, rng: np.random.Generator, eps: float | None) -> Dense:
        return Dense(width, width, rng, eps, residual=True, noise_std=self.output.noise_std)

    def _fold(self, last: Dense) -> None:
        """Make the output read what `last` reads, as if `last` were linear."""
        self.output.replace("weight", self.output.weight @ last.weight)
        if self.output.noise_std is not None:
            variance = self.output.weight_scale.square() @ last.weight.square()
            self.output.replace("weight_scale", variance.sqrt())

    def _activate(self, layer: Dense, x: Tensor) -> Tensor:
        return self.activate(x)

    def _at_rest(self, residual: Dense) -> Tensor:
        """What a residual layer adds to an input of zero."""
        assert residual.gate is not None
        return residual.gate * self._activate(residual, residual.normalise(residual.bias))

    def _effect(self, values: Tensor) -> Tensor:
        """What the output gains when each unit of the last hidden layer gains a constant."""
        weight = self.output.weight
        return weight @ self._as_read(self.output, values, weight.shape[1] // len(values))

    def _as_read(self, reader: Dense, values: Tensor, area: int) -> Tensor:
        """The reader's inputs, `area` for each unit, where the units have these constant values."""
        return values.repeat_interleave(area)

    def widen(
        self, room: list[int], position: int | None, name: str, count: int | None, seed: int | None
    ) -> Keywords | None:
        seed = seed_or_draw(seed)
        if not (choice := self._choose(room, position, name, count, seed)):
            return None
        position, count = choice
        rng = np.random.default_rng([seed, 1])
        (first, *gated, reader), area = self.stage(position)
        first.add_outputs(count, rng)
        for layer in gated:
            layer.add_inputs(count)
            layer.add_outputs(count, rng)
        if first.shift is None:
            reader.add_inputs(count * area)
        else:
            values = self._activate(first, first.shift[-count:])
            reader.add_constant_inputs(self._as_read(reader, values, area), rng)
        return {"hidden_layer": position, name: count, "seed": seed}

    def narrow(
        self,
        room: list[int],
        position: int | None,
        name: str,
        count: int | None,
        seed: int | None,
        units: list[int] | None,
    ) -> Keywords | None:
        seed = seed_or_draw(seed)
        if not (choice := self._choose(room, position, name, len(units) if units else count, seed)):
            return None
        position, count = choice
        (first, *gated, reader), area = self.stage(position)
        if not units:
            written = first.output_strength()
            read = reader.input_strength().view(-1, area).norm(dim=1)
            for layer in gated:
                assert layer.gate is not None
                written = written + layer.gate.abs() * layer.output_strength()
                read = read + layer.input_strength()
            units = weakest_units(written * read, count)
        kept = remaining_units(len(first.weight), units[:count], first.weight.device)
        for layer in (first, *gated):
            layer.keep_outputs(kept)
        for layer in gated:
            layer.keep_inputs(kept)
        reader.keep_inputs(pixels_of(kept, area))
        return {"hidden_layer": position, "units": units[:count], "seed": seed}

    def _choose(
        self, room: list[int], position: int | None, name: str, count: int | None, seed: int
    ) -> tuple[int, int] | None:
        """A layer that has room to change, and by how many units."""
        rng = np.random.default_rng(seed)
        open_layers = [i for i, spare in enumerate(room) if spare > 0]
        if position is None:
            position = int(rng.choice(open_layers)) if open_layers else None
        else:
            position = integer("hidden_layer", position, 0, len(room) - 1)
        if position is None or position not in open_layers:
            return None
        if count is None:
            count = draw_count(self.widths[position], rng)
        return position, min(integer(name, count), room[position])

    def stage(self, position: int) -> tuple[list[Dense], int]:
        """The layer that sets the width at `position`, its residual layers, and their reader.

        Also the reader's inputs for each unit: more than one where it reads a flattened image.
        """
        layers = self.layers
        starts = [i for i, layer in enumerate(layers) if layer.gate is None]
        first = max(i for i in starts if i <= position)
        stage = layers[first : min(i for i in starts if i > position) + 1]
        return stage, stage[-1].weight.shape[1] // len(stage[0].weight)


def at_equal_depth(a: State, b: State, widths: str) -> tuple[State, State]:
    """Two templates' arguments, the shallower first, with residual layers appended to that one.

    `widths` is the key of the hidden sizes. A layer is residual if it is so in either.
    """
    a, b = sorted((a, b), key=lambda args: len(args[widths]))
    lacking = len(b[widths]) - len(a[widths])
    last = a[widths][-1] if a[widths] else a["num_inputs"]
    residual = {"residual": list(map(max, a["residual"] + [True] * lacking, b["residual"]))}
    return a | {widths: a[widths] + [last] * lacking} | residual, b | residual
