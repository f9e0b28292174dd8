"""What SimBa and the ResNet share: a stream of features to which residual blocks add."""

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.modules.base import Keywords, merge_sizes, mutation
from agilerl.modules.block import Block, pixels_of, remaining_units, unit_count, weakest_units
from agilerl.modules.init import generator, seed_or_draw
from agilerl.modules.layers import Dense, Norm
from agilerl.protocols import State


class Residual(nn.Module):
    def __init__(self, pre_activation: nn.Module, expand: Dense, contract: Dense) -> None:
        super().__init__()
        self.gateway, self.expand, self.contract = pre_activation, expand, contract

    def forward(self, x: Tensor) -> Tensor:
        return x + self.contract(self.expand(self.gateway(x)).relu())


class ResidualNetwork(Block):
    """`stem`, `blocks`, `output`. Inside, a block is `scale_factor` times as wide as the stream.

    Each block and the output read the stream through a pre-activation, a LayerNorm or a ReLU.
    Stored weights have it under the name `gateway`.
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
    def width(self) -> int:
        return len(self.stem.weight)

    @property
    def _writers(self) -> list[Dense]:
        return [self.stem, *(block.contract for block in self._blocks)]

    @property
    def readers(self) -> list[tuple[nn.Module, Dense, int]]:
        """Pre-activation, layer, and its inputs for each feature: several in a flattened image."""
        last = self.gateway, self.output, self.output.weight.shape[1] // self.width
        return [*((block.gateway, block.expand, 1) for block in self._blocks), last]

    def merge_template_args(self, a: State, b: State) -> State | None:
        """A block that a member lacks has zero weights, and so adds zero."""
        larger = {key: max(a[key], b[key]) for key in ("num_blocks", "scale_factor")}
        return merge_sizes(a | larger, b | larger, self.padded_sizes)

    def stream(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.gateway(x)

    @mutation("layer")
    def add_block(self, seed: int | None = None) -> Keywords | None:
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
    def remove_block(self, seed: int | None = None) -> Keywords | None:
        """Drop the last block. This changes the function, unless it has just been added."""
        if self.num_blocks <= self.min_blocks:
            return None
        del self.blocks[-1]
        return {}

    def widen(self, most: int, name: str, wanted: int | None, seed: int | None) -> Keywords | None:
        seed = seed_or_draw(seed)
        if not (count := unit_count(name, wanted, self.width, most - self.width, seed)):
            return None
        rng = np.random.default_rng([seed, 1])
        for pre_activation, reader, area in self.readers:
            if isinstance(pre_activation, Norm):
                pre_activation.add_outputs(count, rng)
                reader.add_constant_inputs(pre_activation.shift[-count:], rng)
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

    def narrow(
        self,
        least: int,
        name: str,
        wanted: int | None,
        seed: int | None,
        units: list[list[int]] | None,
    ) -> Keywords | None:
        seed, width, device = seed_or_draw(seed), self.width, self.output.weight.device
        wanted = len(units[0]) if units else wanted
        if not (count := unit_count(name, wanted, width, width - least, seed)):
            return None
        counts = [count] + [count * self.scale_factor] * self.num_blocks
        units = units or list(map(weakest_units, self._usefulness(), counts))
        stream, *inner = units = [chosen[:n] for chosen, n in zip(units, counts, strict=True)]
        kept = remaining_units(width, stream, device)
        for pre_activation, reader, area in self.readers:
            reader.keep_inputs(pixels_of(kept, area))
            if isinstance(pre_activation, Norm):
                pre_activation.keep_outputs(kept)
        for writer in self._writers:
            writer.keep_outputs(kept)
        for block, removed in zip(self._blocks, inner, strict=True):
            kept = remaining_units(width * self.scale_factor, removed, device)
            block.expand.keep_outputs(kept)
            block.contract.keep_inputs(kept)
        return {"units": units, "seed": seed}

    def _usefulness(self) -> list[Tensor]:
        """Of the stream's features, and then of the units inside each block."""
        inner = [b.expand.output_strength() * b.contract.input_strength() for b in self._blocks]
        written = torch.stack([writer.output_strength() for writer in self._writers])
        read = [
            reader.input_strength().view(-1, area).norm(dim=1)
            * (pre_activation.gain if isinstance(pre_activation, Norm) else 1)
            for pre_activation, reader, area in self.readers
        ]
        return [written.sum(0) * torch.stack(read).abs().sum(0), *inner]
