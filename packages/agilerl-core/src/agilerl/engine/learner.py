"""What one member trains, and the plain path: its update by ordinary autograd."""

import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from agilerl.batch import Batch
from agilerl.data.normalizer import Normalizer
from agilerl.distributed import Ranks
from agilerl.engine.optim import HyperparameterTensors, clip_factor
from agilerl.engine.phase import Phase, Policy
from agilerl.engine.torch_private import foreach
from agilerl.envs.encoding import Encoding
from agilerl.envs.players import widened
from agilerl.envs.spaces import field_of, leaves_of
from agilerl.errors import UsageError, refuse_unknown
from agilerl.modules.base import Change, EvolvableModule
from agilerl.modules.layers import corner
from agilerl.networks.state import copies, network_state
from agilerl.networks.wiring import Wiring
from agilerl.protocols import State

Tensors = dict[str, Tensor]

_LARGE_NETWORK = 300_000
"""Parameters from which one member keeps a CPU busy, and torch's own kernels do as well."""


@dataclass
class Learner:
    """All of a member's learning state. Between generations this is the only copy."""

    networks: dict[str, nn.Module]
    """Any target network that `phases` name and that is missing here is added."""
    phases: tuple[Phase, ...]
    policy: Policy
    batch_type: type[Batch]
    hyperparameters: dict[str, Any]
    """The agent's own dict, so a change takes effect at the next update."""
    encoding: Encoding
    normalizer: Normalizer
    device: torch.device
    own_networks: bool
    """Whether the user gave the actor."""
    sequence_length: int = 1
    """Transitions in one row of a batch. A recurrent agent's rows are sequences."""
    ranks: Ranks = field(default_factory=Ranks)
    """The processes whose gradients are averaged."""

    def __post_init__(self) -> None:
        for phase in self.phases:
            self._check_names(phase)
        self.phases = _with_shared_encoder(self.phases, Wiring.of(self.networks))
        for name in (name for phase in self.phases for name in phase.targets):
            if f"{name}_target" not in self.networks:
                self.networks[f"{name}_target"] = _frozen(copy.deepcopy(self.networks[name]))
        self.wiring = Wiring.of(self.networks)
        self.updates = 0
        self.progress = 0.0
        """The share of the budget that is spent."""
        self.steps = {phase.name: 0 for phase in self.phases}
        """How often each phase has run."""
        self.optimizer_state: dict[tuple[str, str], Tensors] = {
            (phase.name, name): {
                key: value.new_zeros((len(phase.optimizer.slots), *value.shape))
                for key, value in self.networks[name].named_parameters()
            }
            for phase in self.phases
            for name in phase.trains
        }
        """By phase and network, then by parameter, with the optimiser's slots as the first axis."""
        self._settings: tuple[object, Tensors] = None, {}
        self._has_main_weights = self.ranks.count == 1
        self.follow_mutations()

    def _check_names(self, phase: Phase) -> None:
        where = f"in the phase {phase.name!r}:"
        refuse_unknown(f"network {where}", (*phase.trains, *phase.targets), self.networks)
        named = phase.lr, phase.every, phase.clip, phase.optimizer.weight_decay
        wanted = filter(None, (*named, "tau" if phase.targets else None))
        refuse_unknown(f"hyperparameter {where}", wanted, self.hyperparameters)

    def update(self, raw: Mapping[str, Tensor]) -> tuple[Tensors, Tensor]:
        """Run the phases that are due on one batch.

        Returns their mean losses by name, and the first one's error for each sample.
        """
        self.updates += 1
        if not self._has_main_weights:
            self._take_main_weights()
        settings = self.settings()
        batch, losses, errors = self.prepare(raw, settings), {}, []
        for phase in self.phases:
            if phase.every and self.updates % self.hyperparameters[phase.every]:
                continue
            with torch.enable_grad():
                by_sample, error = self.losses(phase, self.networks, batch, settings)
                loss = by_sample.mean()
            with torch.no_grad():
                self._descend(phase, loss, settings)
                self._move_targets(phase)
            losses[phase.name] = by_sample.detach().mean(0)
            errors.append(error)
        return losses, errors[0] if errors else torch.zeros(self.batch_rows)

    def prepare(
        self, raw: Mapping[str, Tensor], settings: Mapping[str, Tensor], traced: bool = False
    ) -> Batch:
        """A flat table as a loss or policy reads it: observations encoded, rewards rescaled."""
        kind, fields = self.batch_type, {}
        for name in dict.fromkeys(map(field_of, raw)):
            if name in kind.observation_fields:
                scales = settings["observation_scales"]
                fields[name] = self.encoding(leaves_of(raw, name), scales, traced)
            elif name in kind.reward_fields:
                fields[name] = raw[name] / settings["reward_scale"]
            else:
                fields[name] = raw[name]
        return kind(**fields)

    def losses(
        self, phase: Phase, networks: Mapping[str, object], batch: Batch, settings: Tensors
    ) -> tuple[Tensor, Tensor]:
        """Each sample's weighted loss, and its error. All three paths call this."""
        wired = self.wiring.connect(networks, phase.trains)
        result = phase.loss(wired, batch, HyperparameterTensors(**settings))
        loss, error = result if isinstance(result, tuple) else (result, result.abs().sqrt())
        if not loss.ndim:
            raise UsageError(
                f"The loss of the phase {phase.name!r} gave one number. Return one for each "
                "sample: the engine takes the mean, and leaves out the rows that pad a batch."
            )
        if batch.weight is not None:
            loss = loss * widened(batch.weight, loss)
        return loss, over_players(error).detach()

    def _descend(self, phase: Phase, loss: Tensor, settings: Tensors) -> None:
        values, optimizer = self.hyperparameters, phase.optimizer
        self.steps[phase.name] = count = self.steps[phase.name] + 1
        trained = [
            (key, parameter, self.optimizer_state[phase.name, name][key])
            for name in phase.trains
            for key, parameter in self.networks[name].named_parameters()
            if parameter.requires_grad
        ]
        if not trained:
            return
        keys, parameters, states = zip(*trained, strict=True)
        gradients: Sequence[Tensor] = torch.autograd.grad(loss, parameters, materialize_grads=True)
        if self.ranks.count > 1:
            gradients = self.ranks.blend(gradients, 1 / self.ranks.count)
        if phase.clip:
            squared_norm = torch.stack(foreach("norm", gradients)).square().sum()
            gradients = foreach("mul", gradients, clip_factor(squared_norm, values[phase.clip]))
        lr = self.step_sizes()[phase.lr]
        if optimizer.schedule:
            lr = float(optimizer.scheduled(settings[phase.lr], torch.tensor(count), settings))
        if optimizer.weight_decay:
            foreach("mul_", parameters, 1 - lr * values[optimizer.weight_decay])
        optimizer.step_in_place(parameters, gradients, states, lr, count)
        if optimizer.project:
            foreach("copy_", parameters, list(map(optimizer.project, keys, parameters)))

    def _move_targets(self, phase: Phase) -> None:
        for name in phase.targets:
            target, online = self.networks[f"{name}_target"], self.networks[name]
            weights = list(target.parameters()), list(online.parameters())
            if weights[0]:
                foreach("lerp_", *weights, weight=self.hyperparameters["tau"])
            if name in self._with_buffers:
                for buffer, source in zip(target.buffers(), online.buffers(), strict=True):
                    buffer.copy_(source)

    @torch.no_grad()
    def _take_main_weights(self) -> None:
        own = self.parameters()
        foreach("copy_", own, self.ranks.blend(own, self.ranks.is_main))
        self._has_main_weights = True

    @property
    def batch_rows(self) -> int:
        return -(-self.hyperparameters["batch_size"] // self.sequence_length)

    @property
    def rescales(self) -> bool:
        wanted = self.hyperparameters["rescale"]
        return not self.own_networks if wanted is None else wanted

    def statistics(self) -> Tensors:
        return self.normalizer.tensors(self.rescales, self.device)

    def settings(self) -> Tensors:
        """The hyperparameters, with NaN for any that is not set, and the `statistics`."""
        if self._settings[0] != (key := (self.hyperparameters, self.progress)):
            values = self.hyperparameters | self.step_sizes()
            numbers = {name: math.nan if value is None else value for name, value in values.items()}
            tensors = {name: torch.tensor(v, device=self.device) for name, v in numbers.items()}
            self._settings = copy.deepcopy(key), tensors
        return self._settings[1] | self.statistics()

    def step_sizes(self) -> dict[str, float]:
        factor = 1 - self.progress * self.hyperparameters["anneal_lr"]
        return {phase.lr: self.hyperparameters[phase.lr] * factor for phase in self.phases}

    def parameters(self) -> list[Tensor]:
        return [p for network in self.networks.values() for p in network.parameters()]

    def gradient_sizes(self) -> dict[str, Tensors]:
        """By network and parameter: the recent root mean square, where the optimiser keeps one."""
        sizes: dict[str, Tensors] = {}
        for phase in (phase for phase in self.phases if "square" in phase.optimizer.slots):
            slot = phase.optimizer.slots.index("square")
            for name in phase.trains:
                own = sizes.setdefault(name, {})
                for key, state in self.optimizer_state[phase.name, name].items():
                    own[key] = state[slot].sqrt() + own.get(key, 0)
        return sizes

    def is_finite(self) -> bool:
        states = [value for state in self.optimizer_state.values() for value in state.values()]
        return all(value.isfinite().all() for value in self.parameters() + states)

    def is_heavy(self) -> bool:
        """Whether a network or the images are so large that on a CPU stacking gains nothing."""
        sizes = (sum(p.numel() for p in net.parameters()) for net in self.networks.values())
        large_images = any(leaf.is_large for leaf in self.encoding.leaves.values())
        return large_images or max(sizes) >= _LARGE_NETWORK

    def follow_mutations(self) -> None:
        """Have each network report its mutations, so that its target and optimiser follow."""
        self._with_buffers = {name for name, net in self.networks.items() if list(net.buffers())}
        for name, network in self.networks.items():
            for path, part in () if name.endswith("_target") else network.named_modules():
                if isinstance(part, EvolvableModule):
                    part.listener = functools.partial(_follow, weakref.ref(self), name, path)

    def follow(self, name: str, path: str, change: Change) -> None:
        """Repeat a change to the part at `path` of the network `name` wherever else it applies."""
        if (target := self.networks.get(f"{name}_target")) is not None:
            getattr(target.get_submodule(path), change.method)(**change.arguments)
            _frozen(target)
        for phase in self.phases:
            if name in phase.trains:
                self._resize_state(phase, name, change)
        self.follow_mutations()
        if (name, path) == ("actor", "") and change.method.endswith("_latent_node"):
            for reader in self.wiring.encoder_sharers:
                if not reader.endswith("_target"):
                    self.networks[reader].follow_latent(**change.arguments)  # type: ignore[operator]

    def _resize_state(self, phase: Phase, name: str, change: Change) -> None:
        network, old = self.networks[name], self.optimizer_state[phase.name, name]
        paths = {module: path for path, module in network.named_modules()}
        for owner, attribute, dim, kept in change.crops:
            key = f"{paths[owner]}.{attribute}".lstrip(".")
            old[key] = old[key].index_select(dim + 1, kept)
        whole = torch.cat([state.unsqueeze(-1).flatten(1) for state in old.values()], 1)
        new = self.optimizer_state[phase.name, name] = {}
        for key, parameter in network.named_parameters():
            new[key] = phase.optimizer.grown_state(parameter, old.get(key, whole))
            if key in old:
                shared = corner(map(min, old[key].shape, new[key].shape))
                new[key][shared] = old[key][shared]

    def state_dict(self) -> State:
        return {
            "networks": {name: network_state(net) for name, net in self.networks.items()},
            "moments": {"/".join(key): copies(own) for key, own in self.optimizer_state.items()},
            "adam_steps": dict(self.steps),
            "updates": self.updates,
            "progress": self.progress,
            "scales": self.normalizer.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        """All but the networks, which it was built with."""
        saved = {tuple(key.split("/", 1)): own for key, own in state["moments"].items()}
        self.optimizer_state = {key: copies(own, self.device) for key, own in saved.items()}
        self.steps, self.updates = dict(state["adam_steps"]), state["updates"]
        self.progress = state.get("progress", 0.0)
        self.normalizer.load_state_dict(state["scales"])


def over_players(by_sample: Tensor) -> Tensor:
    return by_sample.mean(1) if by_sample.ndim > 1 else by_sample


def _frozen(target: nn.Module) -> nn.Module:
    return target.requires_grad_(False).eval()


def _follow(owner: weakref.ref[Learner], name: str, path: str, change: Change) -> None:
    """The reference is weak, so that a network that outlives its agent does not keep it."""
    if (learner := owner()) is not None:
        learner.follow(name, path, change)


def _with_shared_encoder(phases: Sequence[Phase], wiring: Wiring) -> tuple[Phase, ...]:
    """A phase that moves a network which reads the actor's encoder moves that encoder too."""

    def with_actor(names: tuple[str, ...]) -> tuple[str, ...]:
        shares = "actor" not in names and any(name in wiring.encoder_sharers for name in names)
        return (*names, "actor") if shares else names

    return tuple(
        dataclasses.replace(p, trains=with_actor(p.trains), targets=with_actor(p.targets))
        for p in phases
    )
