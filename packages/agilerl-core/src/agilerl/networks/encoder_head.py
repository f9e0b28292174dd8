"""An encoder and a head, joined by a latent layer whose width evolves too."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from agilerl.errors import UsageError, integer
from agilerl.modules import layers as _layers
from agilerl.modules.base import EvolvableModule, mutation
from agilerl.modules.block import MAX_WIDTH, seed_or_draw
from agilerl.modules.kinds import BLOCKS
from agilerl.networks.foreign import architectures, full_name
from agilerl.networks.joined import Form, Joined
from agilerl.networks.padded import PARTS, PaddedEncoderHead

Block = Mapping[str, Any]
"""A block's keywords, with the name of its class as `type` unless it is an MLP."""


class EncoderHead(Joined, EvolvableModule):
    """`memory` is an LSTM between the two. Without an encoder, it reads another network's."""

    squash_output = False
    """Established scripts ask this before rescaling an action, which is never needed here."""

    def __init__(
        self,
        encoder: Block | nn.Module | None,
        head: Block,
        min_latent_dim: int,
        max_latent_dim: int,
        memory: Block | None = None,
        form: Sequence[Any] = (),
        seed: int = 0,
    ) -> None:
        super().__init__()
        for i, (name, part) in enumerate(
            {"encoder": encoder, "head": head, "memory": memory}.items()
        ):
            if isinstance(part, Mapping):
                options = dict(part)
                kind = BLOCKS[options.pop("type", "EvolvableMLP")]
                part = kind(**options, seed=2 * seed + i if i < 2 else 2**32 + seed)
            setattr(self, name, part)
        self.form = Form(*form)
        self.min_latent_dim = integer("min_latent_dim", min_latent_dim, high=MAX_WIDTH)
        self.max_latent_dim = integer("max_latent_dim", max_latent_dim, high=MAX_WIDTH)
        if self.min_latent_dim > self.max_latent_dim:
            raise UsageError(
                f"min_latent_dim ({min_latent_dim}) is above max_latent_dim ({max_latent_dim})."
            )

    @property
    def _reader(self) -> Any:
        return self.head if self.memory is None else self.memory

    @property
    def latent_dim(self) -> int:
        return self._reader.num_inputs - self.form.actions

    @property
    def init_dict(self) -> dict[str, Any]:
        bounds = {"min_latent_dim": self.min_latent_dim, "max_latent_dim": self.max_latent_dim}
        parts = {name: _describe(getattr(self, name)) for name in PARTS}
        return parts | bounds | {"form": list(self.form)}

    @mutation("node")
    def add_latent_node(
        self, numb_new_nodes: int | None = None, seed: int | None = None
    ) -> dict[str, Any] | None:
        seed = seed_or_draw(seed)
        count = self._count(numb_new_nodes, self.max_latent_dim - self.latent_dim, seed)
        if count <= 0:
            return None
        self.encoder.output.add_outputs(count, np.random.default_rng([seed, 1]))
        self.follow_latent(numb_new_nodes=count)
        return {"numb_new_nodes": count, "seed": seed}

    @mutation("node")
    def remove_latent_node(
        self,
        numb_new_nodes: int | None = None,
        seed: int | None = None,
        units: list[int] | None = None,
    ) -> dict[str, Any] | None:
        seed = seed_or_draw(seed)
        wanted = len(units) if units else numb_new_nodes
        count = self._count(wanted, self.latent_dim - self.min_latent_dim, seed)
        if count <= 0:
            return None
        writer, read = self.encoder.output, self._reader._input_strength()[self.form.actions :]
        units = (units or _layers.weakest(writer.output_strength() * read, count))[:count]
        writer.keep_outputs(_layers.others(self.latent_dim, units, writer.weight.device))
        self.follow_latent(units=units)
        return {"units": units, "seed": seed}

    @mutation("consequence")
    def follow_latent(
        self, numb_new_nodes: int = 0, units: Sequence[int] = (), seed: int | None = None
    ) -> dict[str, Any]:
        """Read a latent vector that has gained nodes or lost `units`."""
        if numb_new_nodes:
            self._reader._add_inputs(numb_new_nodes)
        else:
            gone, device = [self.form.actions + u for u in units], self.head.output.weight.device
            self._reader._keep_inputs(_layers.others(self._reader.num_inputs, gone, device))
        return {"numb_new_nodes": numb_new_nodes, "units": list(units)}

    def _count(self, wanted: int | None, room: int, seed: int) -> int:
        if type(self.encoder) not in BLOCKS.values():
            return 0
        if wanted is None:
            wanted = _layers.draw_count(self.latent_dim, np.random.default_rng(seed))
        return min(integer("numb_new_nodes", wanted), room)

    def _padding(self) -> PaddedEncoderHead | None:
        parts = {name: part for name in PARTS if (part := getattr(self, name)) is not None}
        outline: dict[str, Any] = {"form": list(self.form), "reader": self._reader.num_inputs}
        for name, part in parts.items():
            if type(part) not in BLOCKS.values() or (padding := part._padding()) is None:
                return None
            outline[name] = padding.outline
        kinds = {name: type(part).__name__ for name, part in parts.items()}
        return PaddedEncoderHead(outline | {"kinds": kinds})

    @torch.no_grad()
    def soften(self, factor: float) -> None:
        """Start with small outputs, as a policy should."""
        self.head.output.weight.mul_(factor)
        self.head.output.bias.zero_()


def _describe(part: Any) -> Block | None:
    if part is None:
        return None
    if type(part) in BLOCKS.values():
        return {"type": type(part).__name__, **part.init_dict}
    return {"foreign": full_name(type(part)), "parts": architectures(part)}
