"""A multi-layer perceptron whose growth keeps the function that it computes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agilerl._errors import UsageError, integer
from agilerl.modules import _layers
from agilerl.modules._layers import ACTIVATIONS, Dense, activation_name
from agilerl.modules._padded import PaddedMLP
from agilerl.modules.base import EvolvableModule, mutation

__all__ = ["EvolvableMLP"]

_MAX_WIDTH = 16_384
_MAX_DEPTH = 64
_EPS = 1e-5


class EvolvableMLP(EvolvableModule):
    """Dense layers, each with an optional LayerNorm before its activation.

    The bounds limit mutations; `hidden_size` may lie outside them. `residual` and `norm_eps`
    describe, layer by layer, what growth has done; they are for `init_dict`.
    """

    def __init__(
        self,
        num_inputs: int,
        num_outputs: int,
        hidden_size: Sequence[int],
        *,
        activation: str = "ReLU",
        output_activation: str | None = None,
        layer_norm: bool = False,
        min_hidden_layers: int = 1,
        max_hidden_layers: int = 3,
        min_mlp_nodes: int = 16,
        max_mlp_nodes: int = 512,
        residual: Sequence[bool] | None = None,
        norm_eps: Sequence[float] | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(hidden_size, list | tuple) or len(hidden_size) > _MAX_DEPTH:
            raise UsageError(
                f"hidden_size must be a list of up to {_MAX_DEPTH} widths, such as [64, 64], "
                f"not {hidden_size!r}."
            )
        if not isinstance(layer_norm, bool):
            raise UsageError(f"layer_norm must be true or false, not {layer_norm!r}.")
        widths = [integer("hidden_size", width, high=_MAX_WIDTH) for width in hidden_size]
        self.activation = activation_name(activation)
        self.output_activation = activation_name(output_activation)
        self.layer_norm = layer_norm
        self.min_hidden_layers = integer("min_hidden_layers", min_hidden_layers, 0, _MAX_DEPTH)
        self.max_hidden_layers = integer("max_hidden_layers", max_hidden_layers, 0, _MAX_DEPTH)
        self.min_mlp_nodes = integer("min_mlp_nodes", min_mlp_nodes, high=_MAX_WIDTH)
        self.max_mlp_nodes = integer("max_mlp_nodes", max_mlp_nodes, high=_MAX_WIDTH)
        for what in ("hidden_layers", "mlp_nodes"):
            low, high = getattr(self, f"min_{what}"), getattr(self, f"max_{what}")
            if low > high:
                raise UsageError(f"min_{what} ({low}) is above max_{what} ({high}).")

        rng = np.random.default_rng(_torch_seed() if seed is None else seed)
        sizes = [integer("num_inputs", num_inputs), *widths]
        gated = residual or [False] * len(widths)
        eps = norm_eps or [_EPS] * len(widths)
        self.hidden = nn.ModuleList(
            Dense(sizes[i], sizes[i + 1], rng, eps[i] if layer_norm else None, gated[i])
            for i in range(len(widths))
        )
        self.output = Dense(sizes[-1], integer("num_outputs", num_outputs), rng)
        self.to(device)

    @property
    def _layers(self) -> list[Dense]:
        return [*self.hidden, self.output]

    @property
    def num_inputs(self) -> int:
        return self._layers[0].weight.shape[1]

    @property
    def num_outputs(self) -> int:
        return len(self.output.weight)

    @property
    def hidden_size(self) -> list[int]:
        return [len(layer.weight) for layer in self._layers[:-1]]

    @property
    def init_dict(self) -> dict[str, Any]:
        names = (
            "num_inputs num_outputs hidden_size activation output_activation layer_norm "
            "min_hidden_layers max_hidden_layers min_mlp_nodes max_mlp_nodes"
        )
        hidden = self._layers[:-1]
        return {name: getattr(self, name) for name in names.split()} | {
            "residual": [layer.gate is not None for layer in hidden],
            "norm_eps": [layer.eps for layer in hidden] if self.layer_norm else None,
        }

    def forward(self, x: Tensor) -> Tensor:
        for layer in self._layers[:-1]:
            y = ACTIVATIONS[self.activation](layer(x))
            x = y if layer.gate is None else x + layer.gate * y
        return ACTIVATIONS[self.output_activation](self.output(x))

    @mutation("layer")
    def add_layer(self, seed: int | None = None) -> dict[str, Any] | None:
        """Append a residual layer that starts as a constant, which the output's bias cancels."""
        if not 0 < len(self.hidden) < self.max_hidden_layers:
            return None
        seed = _torch_seed() if seed is None else seed
        rng, eps = np.random.default_rng(seed), _EPS if self.layer_norm else None
        layer = Dense.constant(self.hidden_size[-1], rng, eps).to(self.output.weight)
        self.hidden.append(layer)
        self.output.bias.sub_(self.output.weight @ self._at_rest(layer))
        return {"seed": seed}

    @mutation("layer")
    def remove_layer(self, seed: int | None = None) -> dict[str, Any] | None:
        """Drop the last hidden layer, and fold a linear stand-in for it into the output."""
        if len(self.hidden) <= max(self.min_hidden_layers, 1):
            return None
        last, output = self._layers[-2:]
        del self.hidden[-1]
        if last.gate is None:
            output.bias.add_(output.weight @ last.bias)
            output.weight = nn.Parameter(output.weight @ last.weight, output.weight.requires_grad)
        else:
            output.bias.add_(output.weight @ self._at_rest(last))
        return {}

    def _at_rest(self, residual: Dense) -> Tensor:
        """What a residual layer adds to an input of zero."""
        assert residual.gate is not None
        return residual.gate * ACTIVATIONS[self.activation](
            residual(torch.zeros_like(residual.gate))
        )

    @mutation("node")
    def add_node(
        self,
        hidden_layer: int | None = None,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
    ) -> dict[str, Any] | None:
        """Widen a hidden layer, with the residual layers that share its width."""
        seed = _torch_seed() if seed is None else seed
        room = [self.max_mlp_nodes - width for width in self.hidden_size]
        if not (choice := self._choose(room, hidden_layer, numb_new_nodes, seed)):
            return None
        position, count = choice
        rng = np.random.default_rng([seed, 1])
        first, *gated, reader = self._stage(position)
        first.add_outputs(count, rng)
        for layer in gated:
            layer.add_inputs(count)
            layer.add_outputs(count, rng)
        if first.shift is None:
            reader.add_inputs(count)
        else:
            reader.add_constant_inputs(ACTIVATIONS[self.activation](first.shift[-count:]), rng)
        return {"hidden_layer": position, "numb_new_nodes": count, "seed": seed}

    @mutation("node")
    def remove_node(
        self,
        hidden_layer: int | None = None,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> dict[str, Any] | None:
        """Narrow a hidden layer by `units`, which default to its least useful ones."""
        room = [width - self.min_mlp_nodes for width in self.hidden_size]
        count = len(units) if units else numb_new_nodes
        seed = _torch_seed() if seed is None else seed
        if not (choice := self._choose(room, hidden_layer, count, seed)):
            return None
        position, count = choice
        first, *gated, reader = self._stage(position)
        if not units:
            written, read = first.output_strength(), reader.weight.norm(dim=0)
            for layer in gated:
                assert layer.gate is not None
                written = written + layer.gate.abs() * layer.output_strength()
                read = read + (layer.gate[:, None] * layer.weight).norm(dim=0)
            units = _layers.weakest(written * read, count)
        kept = _layers.others(len(first.weight), units[:count], first.weight.device)
        for layer in (first, *gated):
            layer.keep_outputs(kept)
        for layer in (*gated, reader):
            layer.keep_inputs(kept)
        return {"hidden_layer": position, "units": units[:count], "seed": seed}

    @mutation("activation")
    def change_activation(
        self, activation: str = "ReLU", seed: int | None = None
    ) -> dict[str, Any] | None:
        """Keep the weights and swap the hidden activation. This changes the function."""
        if activation_name(activation) == self.activation or not self.hidden:
            return None
        self.activation = activation_name(activation)
        return {"activation": self.activation}

    def _choose(
        self, room: list[int], position: int | None, count: int | None, seed: int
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
            count = _layers.draw_count(self.hidden_size[position], rng)
        return position, min(integer("numb_new_nodes", count), room[position])

    def _stage(self, position: int) -> list[Dense]:
        """The layer that sets the width at `position`, its residual layers, and their reader."""
        layers = self._layers
        starts = [i for i, layer in enumerate(layers) if layer.gate is None]
        first = max(i for i in starts if i <= position)
        return layers[first : min(i for i in starts if i > position) + 1]

    def _padding(self) -> PaddedMLP | None:
        return PaddedMLP.around(self) if type(self) is EvolvableMLP else None


def _torch_seed() -> int:
    """Unseeded calls follow `torch.manual_seed`, as other modules do."""
    return int(torch.randint(2**31, ()))
