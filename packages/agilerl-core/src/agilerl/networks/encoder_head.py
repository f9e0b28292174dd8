"""An encoder and a head, joined by a latent layer whose width evolves too."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from agilerl.envs.spaces import flatten
from agilerl.errors import UsageError, integer
from agilerl.modules import (
    EvolvableCNN,
    EvolvableLSTM,
    EvolvableMLP,
    EvolvableMultiInput,
    EvolvableResNet,
    EvolvableSimBa,
)
from agilerl.modules.base import EvolvableModule, Inputs, Keywords, mutation
from agilerl.modules.block import MAX_WIDTH, Block, draw_count, remaining_units, weakest_units
from agilerl.modules.converted import MakeEvolvable
from agilerl.modules.init import seed_or_draw
from agilerl.networks.custom import (
    architectures,
    build_template,
    full_name,
    merge_template_args,
    template_args,
)
from agilerl.protocols import State

BLOCKS: dict[str, type[Block]] = {
    block.__name__: block
    for block in (
        EvolvableCNN,
        EvolvableLSTM,
        EvolvableMLP,
        EvolvableMultiInput,
        EvolvableResNet,
        EvolvableSimBa,
        MakeEvolvable,
    )
}
"""The built-in blocks, by the names that stored data uses."""
_PARTS = ("encoder", "memory", "head")


class InputFormat(NamedTuple):
    """How the observation and any action reach the encoder and the head."""

    flat: bool = True
    """Whether the encoder takes the whole observation as one vector."""
    window: int = 0
    """If not 0, it takes that vector as a sequence, with this many numbers in each step."""
    actions: int = 0
    """How many of the head's inputs are an action, ahead of the latent vector."""


def as_vector(x: Inputs) -> Tensor:
    if isinstance(x, Tensor):
        return x.flatten(1)
    parts = [part.flatten(1) for part in flatten(x).values()]
    return parts[0] if len(parts) == 1 else torch.cat(parts, 1)


class EncoderHead(EvolvableModule):
    """`memory` is an LSTM between the two. Without an encoder, it reads the actor's.

    Each part is given as a module, or as a block's keywords with the name of its class as `type`
    unless it is an MLP. `form` holds the fields of an `InputFormat`.
    """

    encoder: nn.Module | None
    memory: EvolvableLSTM | None
    head: EvolvableMLP
    squash_output = False
    """AgileRL's scripts ask this before rescaling an action, which is never needed here."""

    def __init__(
        self,
        encoder: State | nn.Module | None,
        head: State | nn.Module,
        min_latent_dim: int,
        max_latent_dim: int,
        memory: State | nn.Module | None = None,
        form: Sequence[int] = (),
        seed: int = 0,
    ) -> None:
        super().__init__()
        parts = {"encoder": encoder, "head": head, "memory": memory}
        seeds = 2 * seed, 2 * seed + 1, 2**32 + seed
        for (name, part), part_seed in zip(parts.items(), seeds, strict=True):
            if isinstance(part, Mapping):
                options: State = dict(part, seed=part_seed)
                part = BLOCKS[options.pop("type", "EvolvableMLP")](**options)
            setattr(self, name, part)
        self.input_format = InputFormat._make(form) if form else InputFormat()
        self.min_latent_dim = integer("min_latent_dim", min_latent_dim, high=MAX_WIDTH)
        self.max_latent_dim = integer("max_latent_dim", max_latent_dim, high=MAX_WIDTH)
        if self.min_latent_dim > self.max_latent_dim:
            raise UsageError(
                f"min_latent_dim ({min_latent_dim}) is above max_latent_dim ({max_latent_dim})."
            )

    @property
    def _decoder(self) -> EvolvableLSTM | EvolvableMLP:
        """The part that reads the latent vector."""
        return self.head if self.memory is None else self.memory

    @property
    def latent_dim(self) -> int:
        return self._decoder.num_inputs - self.input_format.actions

    @property
    def init_dict(self) -> State:
        bounds = {"min_latent_dim": self.min_latent_dim, "max_latent_dim": self.max_latent_dim}
        parts = {name: _describe(getattr(self, name)) for name in _PARTS}
        return parts | bounds | {"form": list(self.input_format)}

    def forward(
        self, x: Inputs, action: Tensor | None = None, **options: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`options` are those of `decode`."""
        if action is not None and not self.input_format.actions:  # it joins the observation instead
            x, action = (x, action), None
        return self.decode(self.encode(x), action, **options)

    def encode(self, x: Inputs) -> Tensor:
        encoder, (flat, window, _) = self.encoder, self.input_format
        assert encoder is not None
        if not flat:
            return encoder(x)
        vector = as_vector(x)
        return encoder(vector.unflatten(1, (-1, window)) if window else vector)

    def decode(
        self,
        latent: Tensor,
        action: Tensor | None = None,
        *,
        noise: Tensor | None = None,
        state: Tensor | None = None,
        starts: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """With a memory, `latent` is [sequences * steps, n] and `starts` is [sequences, steps].

        Given a `state`, the next one is returned too.
        """
        # With an action beside it, the latent vector is padded differently on its two sides.
        if self.is_template and (lacking := self.latent_dim - latent.shape[1]):
            latent = functional.pad(latent, (0, lacking))
        if action is not None:
            latent = torch.cat([action, latent], 1)
        if self.memory is None:
            return self.head(latent) if noise is None else self.head(latent, noise)
        if state is None:
            return self.head(self.memory(latent))
        assert starts is not None
        latent, state = self.memory.unroll(latent.unflatten(0, starts.shape), state, starts)
        return self.head(latent.flatten(0, 1)), state

    @property
    def _parts(self) -> dict[str, nn.Module]:
        return {name: part for name in _PARTS if (part := getattr(self, name)) is not None}

    def template_args(self) -> State:
        parts = {name: template_args(part) for name, part in self._parts.items()}
        kinds = {name: type(part).__name__ for name, part in self._parts.items()}
        fixed = {"kinds": kinds, "form": list(self.input_format)}
        return parts | fixed

    def merge_template_args(self, a: State, b: State) -> State | None:
        if (a["kinds"], a["form"]) != (b["kinds"], b["form"]):
            return None
        parts = {n: merge_template_args(part, a[n], b[n]) for n, part in self._parts.items()}
        return None if None in parts.values() else a | parts

    def build_template(self, args: State) -> "EncoderHead":
        parts = {name: build_template(part, args[name]) for name, part in self._parts.items()}
        encoder, memory, head = parts.get("encoder"), parts.get("memory"), parts["head"]
        template = EncoderHead(encoder, head, 1, MAX_WIDTH, memory, args["form"])
        # Parameters are stacked in this order, on which the rounding of a gradient's norm depends.
        del template.head
        template.add_module("head", head)
        return template

    @mutation("node")
    def add_latent_node(
        self, numb_new_nodes: int | None = None, seed: int | None = None
    ) -> Keywords | None:
        seed = seed_or_draw(seed)
        count = self._count(numb_new_nodes, self.max_latent_dim - self.latent_dim, seed)
        if count <= 0 or not isinstance(self.encoder, Block):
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
    ) -> Keywords | None:
        seed = seed_or_draw(seed)
        wanted = len(units) if units else numb_new_nodes
        count = self._count(wanted, self.latent_dim - self.min_latent_dim, seed)
        if count <= 0 or not isinstance(self.encoder, Block):
            return None
        writer = self.encoder.output
        read = self._decoder.input_layer.input_strength()[self.input_format.actions :]
        units = (units or weakest_units(writer.output_strength() * read, count))[:count]
        writer.keep_outputs(remaining_units(self.latent_dim, units, writer.weight.device))
        self.follow_latent(units=units)
        return {"units": units, "seed": seed}

    @mutation("consequence")
    def renew_latent_node(
        self, units: list[int], numb_new_nodes: int, seed: int | None = None
    ) -> Keywords | None:
        """Replace these units by new ones, on which nothing depends yet."""
        if not isinstance(self.encoder, Block) or type(self.encoder) not in BLOCKS.values():
            return None
        seed, writer = seed_or_draw(seed), self.encoder.output
        writer.keep_outputs(remaining_units(self.latent_dim, units, writer.weight.device))
        writer.add_outputs(numb_new_nodes, np.random.default_rng([seed, 1]))
        return self.follow_latent(numb_new_nodes, units) | {"seed": seed}

    @mutation("consequence")
    def follow_latent(
        self, numb_new_nodes: int = 0, units: Sequence[int] = (), seed: int | None = None
    ) -> Keywords:
        """Read a latent vector that has lost `units`, and then gained nodes."""
        if units:
            removed = [self.input_format.actions + unit for unit in units]
            kept = remaining_units(
                self._decoder.num_inputs, removed, self.head.output.weight.device
            )
            self._decoder.input_layer.keep_inputs(kept)
        if numb_new_nodes:
            self._decoder.input_layer.add_inputs(numb_new_nodes)
        return {"numb_new_nodes": numb_new_nodes, "units": list(units)}

    def _count(self, wanted: int | None, room: int, seed: int) -> int:
        if type(self.encoder) not in BLOCKS.values():
            return 0
        if wanted is None:
            wanted = draw_count(self.latent_dim, np.random.default_rng(seed))
        return min(integer("numb_new_nodes", wanted), room)

    @torch.no_grad()
    def soften(self, factor: float) -> None:
        """Start with small outputs, as a policy should."""
        self.head.output.weight.mul_(factor)
        self.head.output.bias.zero_()


def _describe(part: nn.Module | None) -> State | None:
    if part is None:
        return None
    if isinstance(part, Block) and type(part) in BLOCKS.values():
        return {"type": type(part).__name__, **part.init_dict}
    return {"foreign": full_name(type(part)), "parts": architectures(part)}


def weight_noise_shape(networks: Sequence[nn.Module]) -> tuple[int, ...]:
    """Room for these networks' heads, whatever they mutate into. Empty if they have no noise."""
    depth = width = 0
    for network in networks:
        if isinstance(network, EncoderHead) and (head := network.head).noisy:
            sizes = [*head.hidden_size, head.num_inputs, head.num_outputs]
            width = max(width, *sizes, head.max_mlp_nodes, network.max_latent_dim)
            depth = max(depth, len(head.hidden), head.max_hidden_layers)
    return (depth + 1, 2, width) if width else ()


def draw_weight_noise(rng: np.random.Generator, *shape: int) -> NDArray[np.float32]:
    """Factorised noise for noisy layers (Fortunato et al., 2018)."""
    normal = rng.standard_normal(shape, np.float32)
    return np.copysign(np.sqrt(np.abs(normal)), normal)
