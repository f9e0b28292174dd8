"""The mutations of a stream of features to which residual blocks add."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agilerl.modules.base import _crop, mutation
from agilerl.modules.block import Block, generator, seed_or_draw, units_to_move
from agilerl.modules.chain import pixels_of
from agilerl.modules.layers import Dense, dilute, others, weakest


class Norm(nn.Module):
    """A LayerNorm that stands before the layer that reads it."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.gain, self.shift = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.layer_norm(x, x.shape[-1:], self.gain, self.shift, self.eps)


class Residual(nn.Module):
    def __init__(self, gateway: nn.Module, expand: Dense, contract: Dense) -> None:
        super().__init__()
        self.gateway, self.expand, self.contract = gateway, expand, contract

    def forward(self, x: Tensor) -> Tensor:
        return x + self.contract(self.expand(self.gateway(x)).relu())


class Tower(Block):
    """`stem`, `blocks`, `output`. Whatever reads the stream does so through a `gateway`.

    Inside, a block is `scale_factor` times as wide as the stream.
    """

    stem: Dense
    blocks: nn.ModuleList
    gateway: nn.Module
    scale_factor: int
    min_blocks: int
    max_blocks: int

    def _new_block(self, rng: np.random.Generator) -> Residual:
        raise NotImplementedError

    @property
    def num_blocks(self) -> int:
        return len(self.blocks)

    @property
    def _blocks(self) -> list[Residual]:
        return [*self.blocks]

    @property
    def _width(self) -> int:
        return len(self.stem.weight)

    @property
    def _writers(self) -> list[Dense]:
        return [self.stem, *(block.contract for block in self._blocks)]

    @property
    def _readers(self) -> list[tuple[nn.Module, Dense, int]]:
        """Each with its inputs for one feature: more than one where it reads a flattened image."""
        last = self.gateway, self.output, self.output.weight.shape[1] // self._width
        return [*((block.gateway, block.expand, 1) for block in self._blocks), last]

    def _settings(self, names: str) -> dict[str, Any]:
        return super()._settings(f"{names} num_blocks scale_factor min_blocks max_blocks")

    def _stream(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.gateway(x)

    @mutation("layer")
    def add_block(self, seed: int | None = None) -> dict[str, Any] | None:
        """Append a block whose last layer is zero."""
        if self.num_blocks >= self.max_blocks:
            return None
        seed = seed_or_draw(seed)
        block = self._new_block(generator(seed))
        for parameter in block.contract.parameters():
            parameter.zero_()
        self.blocks.append(block.to(self.output.weight).train(self.training))
        return {"seed": seed}

    @mutation("layer")
    def remove_block(self, seed: int | None = None) -> dict[str, Any] | None:
        """Drop the last block. This changes the function, unless it has just been added."""
        if self.num_blocks <= self.min_blocks:
            return None
        del self.blocks[-1]
        return {}

    def _widen(
        self, most: int, name: str, wanted: int | None, seed: int | None
    ) -> dict[str, Any] | None:
        seed = seed_or_draw(seed)
        if not (count := units_to_move(name, wanted, self._width, most - self._width, seed)):
            return None
        rng = np.random.default_rng([seed, 1])
        for gateway, reader, area in self._readers:
            if isinstance(gateway, Norm):
                gateway.eps *= dilute(gateway, count, rng)
                reader.add_constant_inputs(gateway.shift[-count:], rng)
            else:
                reader.add_inputs(count * area)
        for block in self._blocks:
            block.expand.add_outputs(count * self.scale_factor, rng)
            block.contract.add_inputs(count * self.scale_factor)
        for writer in self._writers:
            if isinstance(self.gateway, Norm):
                writer.add_mean_outputs(count)
            else:
                writer.add_outputs(count, rng)
        return {name: count, "seed": seed}

    def _narrow(
        self,
        least: int,
        name: str,
        wanted: int | None,
        seed: int | None,
        units: list[list[int]] | None,
    ) -> dict[str, Any] | None:
        seed, width, device = seed_or_draw(seed), self._width, self.output.weight.device
        wanted = len(units[0]) if units else wanted
        if not (count := units_to_move(name, wanted, width, width - least, seed)):
            return None
        counts = [count] + [count * self.scale_factor] * self.num_blocks
        units = units or list(map(weakest, self._usefulness(), counts))
        stream, *inner = units = [each[:n] for each, n in zip(units, counts, strict=True)]
        kept = others(width, stream, device)
        for gateway, reader, area in self._readers:
            reader.keep_inputs(pixels_of(kept, area))
            for key, _ in list(gateway.named_parameters()):
                _crop(gateway, key, 0, kept)
        for writer in self._writers:
            writer.keep_outputs(kept)
        for block, removed in zip(self._blocks, inner, strict=True):
            kept = others(width * self.scale_factor, removed, device)
            block.expand.keep_outputs(kept)
            block.contract.keep_inputs(kept)
        return {"units": units, "seed": seed}

    def _usefulness(self) -> list[Tensor]:
        """Of the stream's features, and then of the units inside each block."""
        inner = [b.expand.output_strength() * b.contract.input_strength() for b in self._blocks]
        written = torch.stack([writer.output_strength() for writer in self._writers])
        read = [
            reader.input_strength().view(-1, area).norm(dim=1) * getattr(gateway, "gain", 1)
            for gateway, reader, area in self._readers
        ]
        return [written.sum(0) * torch.stack(read).abs().sum(0), *inner]
