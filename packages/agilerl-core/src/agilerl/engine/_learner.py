"""What one member trains, and the plain path: its update by ordinary autograd."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
OBSERVATIONS = ("obs", "next_obs")


@dataclass(frozen=True)
class Phase:
    """One optimiser step within an update. Each phase has an Adam of its own."""

    name: str
    trains: tuple[str, ...]
    """The networks whose parameters move."""
    loss: Callable[[Any, Any, Any], Tensor]
    """`loss(networks, batch, hyperparameters)`, each with attributes, to one value per sample.

    It is written for one agent and must be pure: no randomness, no branch on a tensor's value,
    and no statistic over the batch, whose last rows may be padding.
    """
    lr: str = "lr"
    """The hyperparameter that holds the learning rate."""
    every: str | None = None
    """The hyperparameter that says on every how-manieth update this phase is due."""
    targets: tuple[str, ...] = ()
    """The networks whose `<name>_target` then moves toward them, by `tau`."""


def adam(
    gradient: Tensor, mean: Tensor, square: Tensor, rate: Tensor | float, unbias: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """The amount to subtract, and the new moments. `rate` and `unbias` hold Adam's corrections."""
    mean = BETA1 * mean + (1 - BETA1) * gradient
    square = BETA2 * square + (1 - BETA2) * gradient * gradient
    return rate * mean / (square.sqrt() * unbias + EPSILON), mean, square


def corrections(lr: Any, steps: Any) -> tuple[Any, Any]:
    return lr / (1 - BETA1**steps), (1 - BETA2**steps) ** -0.5


def prepare(batch: Mapping[str, Tensor], encode: Callable[[Tensor], Tensor]) -> SimpleNamespace:
    return SimpleNamespace(**{k: encode(v) if k in OBSERVATIONS else v for k, v in batch.items()})


@dataclass
class Learner:
    """All of a member's learning state. Between generations this is the only copy."""

    networks: dict[str, nn.Module]
    phases: tuple[Phase, ...]
    hyperparameters: dict[str, Any]
    encode: Callable[[Tensor], Tensor]
    device: torch.device
    updates: int = 0
    adam_steps: dict[str, int] = field(default_factory=dict)
    moments: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """By "phase/network", then by parameter: Adam's mean and square, stacked on the first axis."""

    def __post_init__(self) -> None:
        for phase in self.phases:
            self.adam_steps[phase.name] = 0
            for name in phase.trains:
                self.moments[f"{phase.name}/{name}"] = {
                    key: value.new_zeros((2, *value.shape))
                    for key, value in self.networks[name].named_parameters()
                }

    def numeric_hyperparameters(self) -> dict[str, Tensor]:
        return {
            name: torch.tensor(value, device=self.device)
            for name, value in self.hyperparameters.items()
            if isinstance(value, bool | int | float | list)
        }

    def update(self, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Take one update, and return the loss of each phase that was due."""
        self.updates += 1
        values = self.hyperparameters
        arguments = (
            SimpleNamespace(**self.networks),
            prepare(batch, self.encode),
            SimpleNamespace(**self.numeric_hyperparameters()),
        )
        losses = {}
        for phase in self.phases:
            if phase.every and self.updates % values[phase.every]:
                continue
            trained = [
                (parameter, self.moments[f"{phase.name}/{name}"][key])
                for name in phase.trains
                for key, parameter in self.networks[name].named_parameters()
                if parameter.requires_grad
            ]
            with torch.enable_grad():
                loss = phase.loss(*arguments).mean()
            gradients = torch.autograd.grad(loss, [p for p, _ in trained], materialize_grads=True)
            self.adam_steps[phase.name] += 1
            rate, unbias = corrections(values[phase.lr], self.adam_steps[phase.name])
            with torch.no_grad():
                for (parameter, moments), gradient in zip(trained, gradients, strict=True):
                    step, moments[0], moments[1] = adam(
                        gradient, moments[0], moments[1], rate, unbias
                    )
                    parameter.sub_(step)
                for name in phase.targets:
                    _approach(self.networks[f"{name}_target"], self.networks[name], values["tau"])
            losses[phase.name] = loss.detach()
        return losses

    def refit_moments(self, name: str, crops: Iterable[tuple[nn.Module, str, int, Tensor]]) -> None:
        """Give Adam's moments the shape that a mutation has given the network `name`."""
        network = self.networks[name]
        paths = {module: path for path, module in network.named_modules()}
        for slot, old in self.moments.items():
            if slot.partition("/")[2] != name:
                continue
            for owner, attribute, dim, kept in crops:
                key = f"{paths[owner]}.{attribute}".lstrip(".")
                old[key] = old[key].index_select(dim + 1, kept)
            squares = torch.cat([moments[1].flatten() for moments in old.values()])
            new = {}
            for key, parameter in network.named_parameters():
                # With a square of zero, a late newcomer's first steps would be several times lr.
                new[key] = parameter.new_zeros((2, *parameter.shape))
                new[key][1] = (old[key][1] if key in old else squares).mean()
                if key in old:
                    shared = corner(map(min, old[key].shape, new[key].shape))
                    new[key][shared] = old[key][shared]
            self.moments[slot] = new

    def is_finite(self) -> bool:
        tensors: list[Tensor] = [
            p for network in self.networks.values() for p in network.parameters()
        ]
        tensors += [value for moments in self.moments.values() for value in moments.values()]
        return all(value.isfinite().all() for value in tensors)

    def size(self) -> int:
        """Parameters in the largest network."""
        return max(sum(p.numel() for p in net.parameters()) for net in self.networks.values())


def corner(shape: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(size) for size in shape)


def _approach(target: nn.Module, online: nn.Module, tau: float) -> None:
    for theirs, ours in zip(target.parameters(), online.parameters(), strict=True):
        theirs.lerp_(ours, tau)
    for buffer, source in zip(target.buffers(), online.buffers(), strict=True):
        buffer.copy_(source)
