"""What one member trains, and the plain path: its update by ordinary autograd."""

import copy
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from agilerl._ranks import Ranks
from agilerl.components._scales import Scales
from agilerl.envs._encoding import Encoding
from agilerl.envs._nested import field_of, leaves_of
from agilerl.envs._players import widened
from agilerl.networks._wiring import Wiring

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
WEIGHT_NOISE = "weight_noise"
"""The one field of a batch that has no batch axis: it is drawn once for the whole update."""
_LARGE_NETWORK = 300_000
"""Parameters from which one member keeps a CPU busy, and torch's own kernels do as well."""


@dataclass(frozen=True)
class Phase:
    """One optimiser step within an update. Each phase has an Adam of its own."""

    name: str
    trains: tuple[str, ...]
    """The networks whose parameters move."""
    loss: Callable[[Any, Any, Any], Any]
    """`loss(networks, batch, hyperparameters)`, each with attributes, to one value per sample.

    It is written for one agent and must be pure: no randomness, no branch on a tensor's value,
    and no statistic over the batch, whose last rows may be padding. The first phase's may return
    a second value per sample, its error, from which replay priorities come. By default that is
    the root of the loss. An agent with `players` may give each a column of its own.
    """
    lr: str = "lr"
    """The hyperparameter that holds the learning rate."""
    every: str | None = None
    """The hyperparameter that says on every how-manieth update this phase is due."""
    targets: tuple[str, ...] = ()
    """The networks whose `<name>_target` then moves toward them, by `tau`."""
    clip: str | None = None
    """The hyperparameter that limits the norm of the whole gradient."""


@dataclass(frozen=True)
class Policy:
    """The part of acting that runs on tensors. It is pure, like a loss."""

    function: Callable[[Any, Any], Tensor]
    """`function(networks, inputs)` to [rows, outputs]."""
    networks: tuple[str, ...] = ("actor",)


def adam(
    gradient: Tensor, mean: Tensor, square: Tensor, rate: Tensor | float, unbias: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """The amount to subtract, and the new moments. `rate` and `unbias` hold Adam's corrections."""
    mean = BETA1 * mean + (1 - BETA1) * gradient
    square = BETA2 * square + (1 - BETA2) * gradient * gradient
    return rate * mean / (square.sqrt() * unbias + EPSILON), mean, square


def corrections(lr: Any, steps: Any) -> tuple[Any, Any]:
    return lr / (1 - BETA1**steps), (1 - BETA2**steps) ** -0.5


def clip_factor(squared_norm: Any, limit: Any) -> Tensor:
    return (limit / (squared_norm.sqrt() + 1e-6)).clamp(max=1)


@dataclass
class Learner:
    """All of a member's learning state. Between generations this is the only copy."""

    networks: dict[str, nn.Module]
    wiring: Wiring
    phases: tuple[Phase, ...]
    policy: Policy
    hyperparameters: dict[str, Any]
    encoding: Encoding
    scales: Scales
    device: torch.device
    own_networks: bool
    """Whether the user gave the actor."""
    span: int = 1
    """Transitions in one row of a batch. A recurrent agent's rows are sequences."""
    ranks: Ranks = field(default_factory=Ranks)
    """The processes whose gradients are averaged."""
    in_step: bool = False
    """Whether it is known to have the main process's weights."""
    updates: int = 0
    adam_steps: dict[str, int] = field(default_factory=dict)
    moments: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """By "phase/network", then by parameter: Adam's mean and square, stacked on the first axis."""

    def __post_init__(self) -> None:
        self._settings: tuple[object, dict[str, Tensor]] = None, {}
        for phase in self.phases:
            self.adam_steps[phase.name] = 0
            for name in phase.trains:
                self.moments[f"{phase.name}/{name}"] = {
                    key: value.new_zeros((2, *value.shape))
                    for key, value in self.networks[name].named_parameters()
                }

    @property
    def rows(self) -> int:
        """In one batch."""
        return -(-self.hyperparameters["batch_size"] // self.span)

    @property
    def rescales(self) -> bool:
        wanted = self.hyperparameters["rescale"]
        return not self.own_networks if wanted is None else wanted

    def statistics(self) -> dict[str, Tensor]:
        return self.scales.tensors(self.rescales, self.device)

    def settings(self) -> dict[str, Tensor]:
        """What a loss reads as `hp`. A hyperparameter that is not set is NaN."""
        if self._settings[0] != (values := self.hyperparameters):
            numbers = {name: math.nan if value is None else value for name, value in values.items()}
            tensors = {name: torch.tensor(v, device=self.device) for name, v in numbers.items()}
            self._settings = copy.deepcopy(values), tensors
        return self._settings[1] | self.statistics()

    def prepare(self, raw: Mapping[str, Tensor], settings: Mapping[str, Tensor]) -> Any:
        """A flat table as a loss or policy reads it: observations encoded, rewards rescaled."""
        fields = {}
        for name in dict.fromkeys(map(field_of, raw)):
            if name.endswith("obs"):
                fields[name] = self.encoding(leaves_of(raw, name), settings["observation_scales"])
            elif name.endswith("reward"):
                fields[name] = raw[name] / settings["reward_scale"]
            else:
                fields[name] = raw[name]
        return SimpleNamespace(**fields)

    def losses(
        self, phase: Phase, networks: Mapping[str, Any], batch: Any, settings: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Each sample's weighted loss, and its error."""
        wired = self.wiring.connect(networks, phase.trains)
        result = phase.loss(wired, batch, SimpleNamespace(**settings))
        loss, error = result if isinstance(result, tuple) else (result, result.abs().sqrt())
        if hasattr(batch, "weight"):
            loss = loss * widened(batch.weight, loss)
        return loss, over_players(error).detach()

    def update(self, raw: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        """One update. Returns each due phase's loss, by any players, and the first's errors."""
        self.updates += 1
        if self.ranks.count > 1 and not self.in_step:
            self._take_the_main_weights()
        values, settings = self.hyperparameters, self.settings()
        batch, losses, errors = self.prepare(raw, settings), {}, []
        for phase in self.phases:
            if phase.every and self.updates % values[phase.every]:
                continue
            with torch.enable_grad():
                by_sample, error = self.losses(phase, self.networks, batch, settings)
                loss = by_sample.mean()
            self._descend(phase, loss)
            losses[phase.name] = by_sample.detach().mean(0)
            errors.append(error)
        return losses, errors[0] if errors else torch.zeros(self.rows)

    @torch.no_grad()
    def _take_the_main_weights(self) -> None:
        own: list[Tensor] = [p for network in self.networks.values() for p in network.parameters()]
        torch._foreach_copy_(own, self.ranks.blend(own, self.ranks.is_main))
        self.in_step = True

    @torch.no_grad()
    def _descend(self, phase: Phase, loss: Tensor) -> None:
        values = self.hyperparameters
        trained = [
            (parameter, self.moments[f"{phase.name}/{name}"][key])
            for name in phase.trains
            for key, parameter in self.networks[name].named_parameters()
            if parameter.requires_grad
        ]
        self.adam_steps[phase.name] += 1
        if trained:
            parameters: list[Tensor] = [parameter for parameter, _ in trained]
            means, squares = ([moments[row] for _, moments in trained] for row in (0, 1))
            gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
            if self.ranks.count > 1:
                gradients = tuple(self.ranks.blend(gradients, 1 / self.ranks.count))
            if phase.clip:
                norms = torch.stack(torch._foreach_norm(gradients))
                factor = clip_factor(norms.square().sum(), values[phase.clip])
                gradients = torch._foreach_mul(gradients, factor)
            rate, unbias = corrections(values[phase.lr], self.adam_steps[phase.name])
            _adam_in_place(parameters, gradients, means, squares, rate, unbias)
        for name in phase.targets:
            _approach(self.networks[f"{name}_target"], self.networks[name], values["tau"])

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

    def is_heavy(self) -> bool:
        """Whether its network or its images are so large that on a CPU stacking gains nothing."""
        large_images = any(leaf.is_large for leaf in self.encoding.leaves.values())
        return large_images or self.size() >= _LARGE_NETWORK


def over_players(by_sample: Tensor) -> Tensor:
    return by_sample.mean(1) if by_sample.ndim > 1 else by_sample


def corner(shape: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(size) for size in shape)


def _adam_in_place(
    parameters: list[Tensor],
    gradients: Sequence[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    rate: float,
    unbias: float,
) -> None:
    """`adam` for many tensors, in few passes over memory."""
    torch._foreach_lerp_(means, list(gradients), 1 - BETA1)
    torch._foreach_mul_(squares, BETA2)
    torch._foreach_addcmul_(squares, list(gradients), list(gradients), 1 - BETA2)
    roots = torch._foreach_sqrt(squares)
    torch._foreach_add_(roots, EPSILON / unbias)
    torch._foreach_addcdiv_(parameters, means, roots, -rate / unbias)


def _approach(target: nn.Module, online: nn.Module, tau: float) -> None:
    for theirs, ours in zip(target.parameters(), online.parameters(), strict=True):
        theirs.lerp_(ours, tau)
    for buffer, source in zip(target.buffers(), online.buffers(), strict=True):
        buffer.copy_(source)
