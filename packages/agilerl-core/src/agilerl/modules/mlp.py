"""A multi-layer perceptron whose growth keeps the function that it computes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from agilerl.errors import UsageError, integer, number
from agilerl.modules.base import mutation
from agilerl.modules.block import (
    EPS,
    MAX_DEPTH,
    MAX_WIDTH,
    bounds,
    by_layer,
    flag,
    generator,
    sizes,
)
from agilerl.modules.chain import Chain
from agilerl.modules.layers import ACTIVATIONS, Dense, activation_name
from agilerl.modules.padded import PaddedMLP

__all__ = ["EvolvableMLP"]


class EvolvableMLP(Chain):
    """Dense layers, each with an optional LayerNorm before its activation.

    With `noisy`, every layer has learned scales for factorised Gaussian noise (Fortunato et al.
    2018). The bounds limit mutations; `hidden_size` may lie outside them. `residual` and `norm_eps`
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
        noisy: bool = False,
        noise_std: float = 0.5,
        min_hidden_layers: int = 1,
        max_hidden_layers: int = 3,
        min_mlp_nodes: int = 16,
        max_mlp_nodes: int = 512,
        residual: Sequence[bool] | None = None,
        norm_eps: Sequence[float] | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        super().__init__(output_activation)
        widths = [integer("num_inputs", num_inputs), *sizes("hidden_size", hidden_size, "[64, 64]")]
        self.activation = activation_name(activation)
        self.layer_norm, self.noisy = flag("layer_norm", layer_norm), flag("noisy", noisy)
        self.noise_std = number("noise_std", noise_std, 0)
        self.min_hidden_layers, self.max_hidden_layers = bounds(
            "hidden_layers", min_hidden_layers, max_hidden_layers, 0, MAX_DEPTH
        )
        self.min_mlp_nodes, self.max_mlp_nodes = bounds(
            "mlp_nodes", min_mlp_nodes, max_mlp_nodes, 1, MAX_WIDTH
        )

        rng, std = generator(seed), self.noise_std if noisy else None
        gated = by_layer("residual", residual, [False] * len(hidden_size))
        eps = by_layer("norm_eps", norm_eps, [EPS] * len(hidden_size))
        self.hidden = nn.ModuleList(
            Dense(widths[i], widths[i + 1], rng, eps[i] if layer_norm else None, gated[i], std)
            for i in range(len(hidden_size))
        )
        self.output = Dense(widths[-1], integer("num_outputs", num_outputs), rng, noise_std=std)
        self.to(device)

    @property
    def num_inputs(self) -> int:
        return self._layers[0].weight.shape[1]

    @property
    def hidden_size(self) -> list[int]:
        return self._widths

    @property
    def init_dict(self) -> dict[str, Any]:
        return self._settings("num_inputs hidden_size noisy noise_std min_mlp_nodes max_mlp_nodes")

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """`noise` is one draw for the whole batch, already put through sign * sqrt.

        It is [layers, 2, width]: the output layer's and then each hidden one's, for the layer's
        inputs and for its outputs. It may be larger than needed.
        """
        *hidden, output = self._layers
        last, *draws = [None] * (len(hidden) + 1) if noise is None else self._checked(noise)
        for layer, draw in zip(hidden, draws, strict=False):
            y = ACTIVATIONS[self.activation](layer(x, draw))
            x = y if layer.gate is None else x + layer.gate * y
        return ACTIVATIONS[self.output_activation](output(x, last))

    def _checked(self, noise: Tensor) -> list[Any]:
        if not self.noisy:
            raise UsageError("Only an EvolvableMLP built with noisy=True takes noise.")
        needed = [len(self._layers), 2, max(self.num_inputs, *self._widths, self.num_outputs)]
        if noise.ndim != 3 or any(map(int.__lt__, noise.shape, needed)):
            raise UsageError(f"noise must be at least {needed} in shape, not {list(noise.shape)}.")
        return list(noise)

    @mutation("node")
    def add_node(
        self,
        hidden_layer: int | None = None,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
    ) -> dict[str, Any] | None:
        """Widen a hidden layer, with the residual layers that share its width."""
        room = [self.max_mlp_nodes - width for width in self._widths]
        return self._widen(room, hidden_layer, "numb_new_nodes", numb_new_nodes, seed)

    @mutation("node")
    def remove_node(
        self,
        hidden_layer: int | None = None,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> dict[str, Any] | None:
        """Drop a layer's `units`, by default its least useful ones. This changes the function."""
        room = [width - self.min_mlp_nodes for width in self._widths]
        return self._narrow(room, hidden_layer, "numb_new_nodes", numb_new_nodes, seed, units)

    def _add_inputs(self, count: int) -> None:
        self._layers[0].add_inputs(count)

    def _keep_inputs(self, kept: Tensor) -> None:
        self._layers[0].keep_inputs(kept)

    def _input_strength(self) -> Tensor:
        return self._layers[0].input_strength()

    def _padding(self) -> PaddedMLP | None:
        return PaddedMLP.around(self) if type(self) is EvolvableMLP else None
