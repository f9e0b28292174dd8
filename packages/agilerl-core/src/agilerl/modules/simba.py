"""SimBa (Lee et al. 2024): residual MLP blocks, each behind a LayerNorm."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.errors import integer
from agilerl.modules.base import Keywords, mutation
from agilerl.modules.block import MAX_DEPTH, MAX_WIDTH, bounds, by_layer
from agilerl.modules.init import generator
from agilerl.modules.layers import EPS, Dense, Norm
from agilerl.modules.residual import Residual, ResidualNetwork
from agilerl.plugins.translation import translated
from agilerl.protocols import State

__all__ = ["EvolvableSimBa"]


class EvolvableSimBa(ResidualNetwork):
    """A linear embedding, the blocks, a LayerNorm and a dense layer.

    The paper also normalises observations by running statistics; that is not done here. The bounds
    limit mutations. `norm_eps` describes what growth has done; it is for `init_dict`.
    """

    padded_sizes = ("num_inputs", "hidden_size", "num_outputs")

    @translated
    def __init__(
        self,
        num_inputs: int,
        num_outputs: int,
        hidden_size: int,
        num_blocks: int,
        *,
        output_activation: str | None = None,
        scale_factor: int = 4,
        min_blocks: int = 1,
        max_blocks: int = 4,
        min_mlp_nodes: int = 16,
        max_mlp_nodes: int = 512,
        norm_eps: Sequence[float] | None = None,
        device: str | torch.device = "cpu",
        seed: int | None = None,
    ) -> None:
        super().__init__(output_activation)
        width = integer("hidden_size", hidden_size, 2, MAX_WIDTH)
        depth = integer("num_blocks", num_blocks, 0, MAX_DEPTH)
        self.scale_factor = integer("scale_factor", scale_factor, high=MAX_WIDTH // width)
        self.min_blocks, self.max_blocks = bounds("blocks", min_blocks, max_blocks, 0, MAX_DEPTH)
        self.min_mlp_nodes, self.max_mlp_nodes = bounds(
            "mlp_nodes", min_mlp_nodes, max_mlp_nodes, 2, MAX_WIDTH
        )

        rng = generator(seed)
        *eps, last = by_layer("norm_eps", norm_eps, [EPS] * (depth + 1))
        self.stem = Dense(integer("num_inputs", num_inputs), width, rng)
        self.blocks = nn.ModuleList(self._new_block(rng, value) for value in eps)
        self.gateway = Norm(width, last)
        self.output = Dense(width, integer("num_outputs", num_outputs), rng)
        self.to(device)

    def _new_block(self, rng: np.random.Generator, eps: float = EPS) -> Residual:
        width, inner = self.width, self.width * self.scale_factor
        return Residual(Norm(width, eps), Dense(width, inner, rng), Dense(inner, width, rng))

    @property
    def num_inputs(self) -> int:
        return self.stem.weight.shape[1]

    @property
    def hidden_size(self) -> int:
        return self.width

    @property
    def init_dict(self) -> State:
        return self.attributes(
            "num_outputs output_activation num_inputs hidden_size min_mlp_nodes max_mlp_nodes "
            "num_blocks scale_factor min_blocks max_blocks"
        ) | {"norm_eps": [norm.eps for norm, *_ in self.readers]}

    def template_args(self) -> State:
        return self.attributes("num_inputs num_outputs hidden_size num_blocks scale_factor")

    def forward(self, x: Tensor) -> Tensor:
        return self.activate_output(self.output(self.stream(x)))

    @mutation("node")
    def add_node(
        self, numb_new_nodes: int | None = None, seed: int | None = None
    ) -> Keywords | None:
        """Widen the stream, and every block in proportion."""
        return self.widen(self.max_mlp_nodes, "numb_new_nodes", numb_new_nodes, seed)

    @mutation("node")
    def remove_node(
        self,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
        units: list[list[int]] | None = None,
    ) -> Keywords | None:
        """Drop `units` of the stream and of each block, by default the least useful.

        This changes the function.
        """
        return self.narrow(self.min_mlp_nodes, "numb_new_nodes", numb_new_nodes, seed, units)
