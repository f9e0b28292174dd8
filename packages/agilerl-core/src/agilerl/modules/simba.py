"""SimBa (Lee et al. 2024): residual MLP blocks, each behind a LayerNorm."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.errors import integer
from agilerl.modules.base import mutation
from agilerl.modules.block import EPS, MAX_DEPTH, MAX_WIDTH, bounds, by_layer, generator
from agilerl.modules.layers import Dense
from agilerl.modules.padded_towers import PaddedSimBa
from agilerl.modules.tower import Norm, Residual, Tower

__all__ = ["EvolvableSimBa"]


class EvolvableSimBa(Tower):
    """A linear embedding, the blocks, a LayerNorm and a dense layer.

    The paper also normalises observations by running statistics; that is not done here. The bounds
    limit mutations. `norm_eps` describes what growth has done; it is for `init_dict`.
    """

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
        self.blocks = nn.ModuleList(self._new_block(rng, each) for each in eps)
        self.gateway = Norm(width, last)
        self.output = Dense(width, integer("num_outputs", num_outputs), rng)
        self.to(device)

    def _new_block(self, rng: np.random.Generator, eps: float = EPS) -> Residual:
        width, inner = self._width, self._width * self.scale_factor
        return Residual(Norm(width, eps), Dense(width, inner, rng), Dense(inner, width, rng))

    @property
    def num_inputs(self) -> int:
        return self.stem.weight.shape[1]

    @property
    def hidden_size(self) -> int:
        return self._width

    @property
    def init_dict(self) -> dict[str, Any]:
        eps = [norm.eps for norm, *_ in self._readers]
        return self._settings("num_inputs hidden_size min_mlp_nodes max_mlp_nodes") | {
            "norm_eps": eps
        }

    def forward(self, x: Tensor) -> Tensor:
        return self._finish(self._stream(x))

    @mutation("node")
    def add_node(
        self, numb_new_nodes: int | None = None, seed: int | None = None
    ) -> dict[str, Any] | None:
        """Widen the stream, and every block in proportion."""
        return self._widen(self.max_mlp_nodes, "numb_new_nodes", numb_new_nodes, seed)

    @mutation("node")
    def remove_node(
        self,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
        units: list[list[int]] | None = None,
    ) -> dict[str, Any] | None:
        """Drop `units` of the stream and of each block, by default the least useful.

        This changes the function.
        """
        return self._narrow(self.min_mlp_nodes, "numb_new_nodes", numb_new_nodes, seed, units)

    def _padding(self) -> PaddedSimBa | None:
        return PaddedSimBa.around(self) if type(self) is EvolvableSimBa else None
