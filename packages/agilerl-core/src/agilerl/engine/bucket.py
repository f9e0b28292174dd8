"""The padded shapes in which a population's networks are stacked, and who shares which."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from agilerl.engine.learner import Learner
from agilerl.modules.base import round_up
from agilerl.modules.layers import corner
from agilerl.networks.template import Template
from agilerl.protocols import State

_PADDING = 1.15
"""A member's padded update may take this many times the work of its own,"""
_FREE_WORK = 160_000
"""and so many more multiply-adds in each network, which cost less than tracing another shape."""
_REMEMBERED = 16
"""Outlines that a later generation may use again."""


class Layout:
    """Where each parameter of a template lies in one flat vector."""

    def __init__(self, template: Template) -> None:
        self.template = template
        self._shapes = template.shapes
        self._sizes = [math.prod(shape) for shape in self._shapes.values()]
        self.size = sum(self._sizes)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        parts = zip(self._shapes.items(), flat.split(self._sizes, -1), strict=True)
        return {name: part.view(*flat.shape[:-1], *shape) for (name, shape), part in parts}

    def bind(
        self, flat: Tensor, constants: Mapping[str, Tensor], acting: bool = False
    ) -> nn.Module:
        """One member's network, to be called as its module would be."""
        return self.template.bind(self.views(flat) | dict(constants), acting)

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
        return stack([self.template.constants(module) for module in modules], device)


class Bucket:
    def __init__(self, templates: Mapping[str, Template], batch_size: int) -> None:
        self.layouts = {name: Layout(template) for name, template in templates.items()}
        self.batch_size = batch_size
        self.is_custom = any(template.is_custom for template in templates.values())

    @classmethod
    def around(cls, learners: Sequence[Learner], previous: State | None = None) -> "Bucket | None":
        """The smallest shape that holds every learner and an earlier `outline`, if any does."""
        templates = {}
        for name in learners[0].networks:
            members = [learner.networks[name] for learner in learners]
            template = Template.around(members, previous["networks"][name] if previous else None)
            if template is None or not template.shapes:
                return None
            templates[name] = template
        sizes = [learner.batch_rows for learner in learners]
        sizes += [previous["batch_size"]] if previous else []
        bucket = cls(templates, round_up(*sizes))
        if bucket.is_custom and len(set(sizes)) > 1:  # it may take statistics over the batch
            return None
        return bucket

    @property
    def outline(self) -> State:
        networks = {name: layout.template.outline for name, layout in self.layouts.items()}
        return {"networks": networks, "batch_size": self.batch_size}

    def buffers(self, name: str) -> list[str]:
        return self.layouts[name].template.buffers

    def work(self) -> tuple[int, int]:
        """Multiply-adds in one pass through every network; and those of convolutions at a pixel."""
        shapes = [s for layout in self.layouts.values() for s in layout.template.shapes.values()]
        kernels = sum(math.prod(shape) for shape in shapes if len(shape) > 3)
        return self.batch_size * sum(map(math.prod, shapes)), self.batch_size * kernels

    def suits(self, own: "Bucket") -> bool:
        """Whether it pads a member by little, given the member's own shape."""
        (work, kernels), (own_work, own_kernels) = self.work(), own.work()
        allowed = max(_PADDING * own_work, own_work + _FREE_WORK * len(self.layouts))
        return work <= allowed and kernels <= _PADDING * own_kernels


class Group(NamedTuple):
    bucket: Bucket
    members: list[int]
    """Positions in the population."""


def group_members(learners: Sequence[Learner], outlines: Sequence[State]) -> list[Group] | None:
    """Divide the members among buckets, or return None if one cannot be stacked.

    On a CPU they share one only if it suits them all. A GPU has room to spare for padding.
    A bucket of the earlier `outlines` is used again if possible, since it is already traced.
    """
    alone = [Bucket.around([learner]) for learner in learners]
    if len(own := [bucket for bucket in alone if bucket]) < len(learners):
        return None
    slots: list[tuple[State, Group | None]] = [(outline, None) for outline in outlines]
    for i in sorted(range(len(learners)), key=lambda i: own[i].work(), reverse=True):
        options = []
        for position, (outline, group) in enumerate(slots):
            members = [*(group.members if group else ()), i]
            same = outline == own[i].outline
            if (bucket := own[i] if same else Bucket.around([learners[i]], outline)) and (
                learners[i].device.type != "cpu" or all(bucket.suits(own[j]) for j in members)
            ):
                rank = bucket.outline != outline, group is None, bucket.work()
                options.append((rank, position, Group(bucket, sorted(members))))
        _, position, group = min(options, default=(None, len(slots), Group(own[i], [i])))
        slots[position : position + 1] = [(group.bucket.outline, group)]
    return [group for _, group in slots if group]


def remembered(groups: Sequence[Group], earlier: Sequence[State]) -> list[State]:
    """The outlines in use, and then the latest others."""
    used = [group.bucket.outline for group in groups]
    return [*used, *(outline for outline in earlier if outline not in used)][:_REMEMBERED]


def stack(members: Sequence[Mapping[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    return {key: torch.stack([m[key] for m in members]).to(device) for key in members[0]}
