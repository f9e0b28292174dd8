"""The one padded shape in which a population's networks are stacked."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from agilerl.engine.learner import Learner, corner
from agilerl.modules.base import EvolvableModule, _Padding
from agilerl.modules.padded import bucket as round_up
from agilerl.networks.padded import bind


class Layout:
    """Where each parameter of a padded network lies in one flat vector."""

    def __init__(self, padding: _Padding) -> None:
        self.padding = padding
        self._shapes = padding.shapes()
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self.size = sum(self._sizes)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        parts = zip(self._shapes.items(), flat.split(self._sizes, -1), strict=True)
        return {name: part.view(*flat.shape[:-1], *shape) for (name, shape), part in parts}

    def bind(self, flat: Tensor, constants: Mapping[str, Tensor]) -> Any:
        """One member's network, to be called as its module would be."""
        return bind(self.padding, self.views(flat) | dict(constants))

    @torch.no_grad()
    def pack(self, members: Sequence[Mapping[str, Tensor]]) -> Tensor:
        """[members, size], zero wherever a member has no parameter."""
        flat = next(iter(members[0].values())).new_zeros(len(members), self.size)
        for row, tensors in zip(flat, members, strict=True):
            views = self.views(row)
            for name, tensor in tensors.items():
                views[name][corner(tensor.shape)] = tensor
        return flat

    @torch.no_grad()
    def unpack(self, flat: Tensor, members: Sequence[Mapping[str, Tensor]]) -> None:
        for row, tensors in zip(flat, members, strict=True):
            views = self.views(row)
            for name, tensor in tensors.items():
                tensor.copy_(views[name][corner(tensor.shape)])

    def constants(self, modules: Sequence[nn.Module], device: torch.device) -> dict[str, Tensor]:
        return stack([self.padding.constants(module) for module in modules], device)


class Bucket:
    def __init__(self, paddings: Mapping[str, _Padding], batch_size: int) -> None:
        self.layouts = {name: Layout(padding) for name, padding in paddings.items()}
        self.batch_size = batch_size

    @classmethod
    def around(
        cls, learners: Sequence[Learner], previous: Any = None, waste: float = 1
    ) -> "Bucket | None":
        """A shape that holds every learner, or None if they cannot be stacked.

        `previous` is an earlier bucket's `outline`. It is kept, or grown, unless that takes more
        than `waste` times the work of the tightest one.
        """
        own = {
            name: [_padding_of(learner.networks[name]) for learner in learners]
            for name in learners[0].networks
        }
        sizes = [learner.batch_rows for learner in learners]
        tight = cls._merging(own, sizes)
        if tight is None or previous is None:
            return tight
        for name, layout in tight.layouts.items():
            own[name].append(type(layout.padding)(previous["networks"][name]))
        roomy = cls._merging(own, [*sizes, previous["batch_size"]])
        return roomy if roomy and roomy._work() <= waste * tight._work() else tight

    @classmethod
    def _merging(cls, own: Mapping[str, list[Any]], batch_sizes: list[int]) -> "Bucket | None":
        def merge(a: Any, b: Any) -> Any:
            return a.merge(b) if a is not None and type(a) is type(b) else None

        merged = {name: functools.reduce(merge, paddings) for name, paddings in own.items()}
        return cls(merged, round_up(*batch_sizes)) if all(merged.values()) else None

    @property
    def outline(self) -> dict[str, Any]:
        networks = {name: layout.padding.outline for name, layout in self.layouts.items()}
        return {"networks": networks, "batch_size": self.batch_size}

    def _work(self) -> int:
        return self.batch_size * sum(layout.size for layout in self.layouts.values())


def stack(members: Sequence[Mapping[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    return {key: torch.stack([m[key] for m in members]).to(device) for key in members[0]}


def _padding_of(network: nn.Module) -> _Padding | None:
    return network._padding() if isinstance(network, EvolvableModule) else None
