"""A multi-layer perceptron whose growth keeps the function that it computes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from agilerl.errors import UsageError, integer, number
from agilerl.modules.base import Keywords, merge_sizes, mutation
from agilerl.modules.block import MAX_DEPTH, MAX_WIDTH, bounds, by_layer, flag, sizes
from agilerl.modules.init import generator
from agilerl.modules.layers import EPS, Dense, pad_to
from agilerl.modules.sequential import SequentialBlock, at_equal_depth
from agilerl.plugins.translation import translated
from agilerl.protocols import State

__all__ = ["EvolvableMLP"]


class EvolvableMLP(SequentialBlock):
    """Dense layers, each with an optional LayerNorm before its activation.

    With `noisy`, every layer has learned scales for factorised Gaussian noise (Fortunato et al.
    2018). The bounds limit mutations; `hidden_size` may lie outside them. `residual` and `norm_eps`
    describe, layer by layer, what growth has done; they are for `init_dict`.
    """

    padded_sizes = ("num_inputs", "hidden_size", "num_outputs")

    @translated
    def __init__(
        self,
        num_inputs: int,
        num_outputs: int,
        hidden_size: Sequence[int],
        *,
        activation: str = "ReLU",
        output_activation: str | None = None,
        layer_norm: bool = False,
        output_layernorm: bool = False,
        noisy: bool = False,
        noise_std: float = 0.5,
        init_layers: bool = False,
        output_vanish: bool = False,
        min_hidden_layers: int = 1,
        max_hidden_layers: int = 3,
        min_mlp_nodes: int = 16,
        max_mlp_nodes: int = 512,
        residual: Sequence[bool] | None = None,
        norm_eps: Sequence[float] | None = None,
        output_eps: float | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        super().__init__(output_activation)
        widths = [integer("num_inputs", num_inputs), *sizes("hidden_size", hidden_size, "[64, 64]")]
        self.activation = activation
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
        last = (output_eps or EPS) if flag("output_layernorm", output_layernorm) else None
        self.output = Dense(widths[-1], integer("num_outputs", num_outputs), rng, last, False, std)
        self.initialise(rng, init_layers, output_vanish)
        self.to(device)

    @property
    def input_layer(self) -> Dense:
        return self.layers[0]

    @property
    def num_inputs(self) -> int:
        return self.input_layer.weight.shape[1]

    @property
    def hidden_size(self) -> list[int]:
        return self.widths

    @property
    def init_dict(self) -> State:
        return self.attributes(
            "num_outputs output_activation num_inputs hidden_size noisy noise_std min_mlp_nodes "
            "max_mlp_nodes activation layer_norm min_hidden_layers max_hidden_layers residual "
            "norm_eps output_layernorm output_eps"
        )

    def template_args(self) -> State:
        return self.attributes(
            "num_inputs hidden_size num_outputs residual layer_norm noisy output_layernorm"
        )

    def merge_template_args(self, a: State, b: State) -> State | None:
        return merge_sizes(*at_equal_depth(a, b, "hidden_size"), self.padded_sizes)

    def forward(self, x: Tensor, noise: Tensor | None = None) -> Tensor:
        """`noise` is one draw for the whole batch, already put through sign * sqrt.

        It is [layers, 2, width]: the output layer's and then each hidden one's, for the layer's
        inputs and for its outputs. It may be larger than needed.
        """
        *hidden, output = self.layers
        draws = [None] * (len(hidden) + 1) if noise is None else self._noise_by_layer(noise)
        for layer, draw in zip(hidden, draws[1:], strict=False):
            x = layer.activated(x, self.activate, draw)
        return self.activate_output(output(x, draws[0]))

    def _noise_by_layer(self, noise: Tensor) -> list[Tensor | None]:
        if not self.noisy:
            raise UsageError("Only an EvolvableMLP built with noisy=True takes noise.")
        needed = [len(self.layers), 2, max(self.num_inputs, *self.widths, self.num_outputs)]
        if self.is_template:  # it may be larger than any member that the draw was sized for
            noise = pad_to(noise, *needed)
        if noise.ndim != 3 or any(map(int.__lt__, noise.shape, needed)):
            raise UsageError(f"noise must be at least {needed} in shape, not {list(noise.shape)}.")
        return list(noise)

    @mutation("node")
    def add_node(
        self,
        hidden_layer: int | None = None,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
    ) -> Keywords | None:
        """Widen a hidden layer, with the residual layers that share its width."""
        room = [self.max_mlp_nodes - width for width in self.widths]
        return self.widen(room, hidden_layer, "numb_new_nodes", numb_new_nodes, seed)

    @mutation("node")
    def remove_node(
        self,
        hidden_layer: int | None = None,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> Keywords | None:
        """Drop a layer's `units`, by default its least useful ones. This changes the function."""
        room = [width - self.min_mlp_nodes for width in self.widths]
        return self.narrow(room, hidden_layer, "numb_new_nodes", numb_new_nodes, seed, units)
