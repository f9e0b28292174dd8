"""The one padded shape in which a population's networks are stacked."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from agilerl.engine.learner import Learner, corner
from agilerl.modules.base import round_up
from agilerl.networks.template import Template
from agilerl.protocols import State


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

    def bind(self, flat: Tensor, constants: Mapping[str, Tensor]) -> nn.Module:
        """One member's network, to be called as its module would be."""
        return self.template.bind(self.views(flat) | dict(constants))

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

    @classmethod
    def around(
        cls, learners: Sequence[Learner], previous: State | None = None, waste: float = 1
    ) -> "Bucket | None":
        """A shape that holds every learner, or None if they cannot be stacked.

        `previous` is an earlier bucket's `outline`. It is kept, or grown, unless that takes more
        than `waste` times the work of the tightest one.
        """
        tight = cls._holding(learners, None)
        # Earlier releases stored outlines of another form. One only spares compiling, so it can go.
        if tight is None or previous is None or not _has_templates(previous):
            return tight
        if previous == tight.outline:
            return tight
        roomy = cls._holding(learners, previous)
        return roomy if roomy and roomy._work() <= waste * tight._work() else tight

    @classmethod
    def _holding(cls, learners: Sequence[Learner], previous: State | None) -> "Bucket | None":
        templates = {}
        for name in learners[0].networks:
            members = [learner.networks[name] for learner in learners]
            template = Template.around(members, previous["networks"][name] if previous else None)
            if template is None or not template.shapes:
                return None
            if template.has_buffers and not all(_target_agrees(x, name) for x in learners):
                return None
            templates[name] = template
        sizes = [learner.batch_rows for learner in learners]
        return cls(templates, round_up(*sizes, *([previous["batch_size"]] if previous else [])))

    @property
    def outline(self) -> State:
        networks = {name: layout.template.outline for name, layout in self.layouts.items()}
        return {"networks": networks, "batch_size": self.batch_size}

    def _work(self) -> int:
        return self.batch_size * sum(layout.size for layout in self.layouts.values())


def stack(members: Sequence[Mapping[str, Tensor]], device: torch.device) -> dict[str, Tensor]:
    return {key: torch.stack([m[key] for m in members]).to(device) for key in members[0]}


def _has_templates(outline: State) -> bool:
    return all("args" in network for network in outline["networks"].values())


def _target_agrees(learner: Learner, name: str) -> bool:
    """Whether any target has this network's buffers. Only the plain path copies them there."""
    network = learner.networks[name]
    target = learner.networks.get(f"{name}_target", network)
    return all(map(torch.equal, network.buffers(), target.buffers()))
