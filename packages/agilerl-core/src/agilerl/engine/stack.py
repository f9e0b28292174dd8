"""A population's learning state as [members, n] tensors, and one update of all of it.

No operation here reduces across members, so one member's NaN reaches no other.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TypedDict

import torch
from torch import Tensor

from agilerl.engine.bucket import Group, Layout, stack
from agilerl.engine.learner import Learner, Tensors, over_players
from agilerl.engine.optim import clip_factor
from agilerl.engine.phase import Phase
from agilerl.modules.layers import corner
from agilerl.networks.traceable import TraceableLayers


class Fixed(TypedDict):
    """What updates only read."""

    weights: Tensor
    """Of each sample in the mean loss: 0 for the rows that pad a member's batch."""
    constants: dict[str, Tensors]
    trainable: Tensors
    """0 for padding and for frozen parameters, in the networks that have any."""
    hp: Tensors


class Stack:
    """`state` is what updates change. It keeps the errors of each member's last `kept` updates."""

    def __init__(self, population: Sequence[Learner], group: Group, kept: int) -> None:
        self.bucket, self.members = bucket, members = group
        self.learners = learners = [population[i] for i in members]
        device = learners[0].device
        self.state = {key: layout.pack(members) for key, layout, members in self._parts()}
        self.state["updates"] = torch.tensor([each.updates for each in learners], device=device)
        for phase in learners[0].phases:
            steps = [each.steps[phase.name] for each in learners]
            self.state[f"steps/{phase.name}"] = torch.tensor(steps, device=device)
            self.state[f"loss/{phase.name}"] = torch.zeros(len(learners), device=device)
        if kept:
            shape = len(learners), kept, bucket.batch_size
            self.state["errors"] = torch.zeros(shape, device=device)

        sizes = torch.tensor([[each.batch_rows] for each in learners])
        weights = ((torch.arange(bucket.batch_size) < sizes) / sizes).to(device)
        self.fixed = Fixed(weights=weights, constants={}, trainable={}, hp={})
        for name, layout in bucket.layouts.items():
            modules = [each.networks[name] for each in learners]
            constants = self.fixed["constants"][name] = layout.constants(modules, device)
            self.state |= {f"{name}:{key}": constants.pop(key) for key in bucket.buffers(name)}
            flags = [
                {k: torch.full_like(p, p.requires_grad) for k, p in module.named_parameters()}
                for module in modules
            ]
            if not (trainable := layout.pack(flags)).all():
                self.fixed["trainable"][name] = trainable
        self.read_settings()

    def read_settings(self) -> None:
        settings = [each.settings() for each in self.learners]
        self.fixed["hp"] = stack(settings, self.learners[0].device)

    def constants(self, name: str, state: Tensors, fixed: Fixed) -> Tensors:
        """What a network needs beside its parameters, with copies of its buffers."""
        buffers = {key: state[f"{name}:{key}"].clone() for key in self.bucket.buffers(name)}
        return fixed["constants"][name] | buffers

    def _parts(self) -> Iterator[tuple[str, Layout, list[Tensors]]]:
        """Each flat tensor's key, and the members' own tensors that it stands for."""
        layouts, learners = self.bucket.layouts, self.learners
        for name, layout in layouts.items():
            yield name, layout, [dict(each.networks[name].named_parameters()) for each in learners]
        for phase in learners[0].phases:
            for name in phase.trains:
                states = [each.optimizer_state[phase.name, name] for each in learners]
                for slot, key in enumerate(_slot_keys(phase, name)):
                    yield key, layouts[name], [{k: v[slot] for k, v in s.items()} for s in states]

    def write_back(self) -> list[dict[str, float]]:
        """Return the state to the learners. Gives each one's mean loss by phase."""
        for key, layout, members in self._parts():
            layout.unpack(self.state[key], members)
        losses: list[dict[str, float]] = [{} for _ in self.learners]
        for i, learner in enumerate(self.learners):
            for name, network in learner.networks.items():
                for key in self.bucket.buffers(name):
                    buffer = network.get_buffer(key)
                    buffer.copy_(self.state[f"{name}:{key}"][i][corner(buffer.shape)])
            learner.updates = int(self.state["updates"][i])
            for name, before in learner.steps.items():
                learner.steps[name] = after = int(self.state[f"steps/{name}"][i])
                if after > before:
                    losses[i][name] = float(self.state[f"loss/{name}"][i]) / (after - before)
        return losses

    def step(
        self, phase: Phase, state: Tensors, fixed: Fixed, batch: Tensors, mapped: bool = False
    ) -> Tensors:
        """One member's phase, whether due or not, as a pure function of its rows.

        This is what `Learner.update` does in place. It returns the entries of `state` that change.
        """
        hp, trainable = fixed["hp"], fixed["trainable"]

        def loss_of(trained: Tensors) -> tuple[Tensor, Tensors]:
            networks = {
                name: layout.bind((state | trained)[name], self.constants(name, state, fixed))
                for name, layout in self.bucket.layouts.items()
            }
            learner = self.learners[0]
            with TraceableLayers() if self.bucket.is_custom else contextlib.nullcontext():
                encoded = learner.prepare(batch, hp, traced=True)
                by_sample, errors = learner.losses(phase, networks, encoded, hp)
            buffers = {
                f"{name}:{key}": network.get_buffer(key).detach()
                for name, network in networks.items()
                for key in self.bucket.buffers(name)
            }
            return (over_players(by_sample) * fixed["weights"]).sum(), buffers | {"errors": errors}

        # Only `torch.func` works under `vmap`, but its first use takes a second of imports.
        differentiate = _by_transform if mapped else _by_autograd
        gradients, (loss, new) = differentiate(loss_of, {n: state[n] for n in phase.trains})
        errors = new.pop("errors")
        gradients = {n: g * trainable[n] if n in trainable else g for n, g in gradients.items()}
        if phase.clip:
            first, *rest = ((g * g).sum() for g in gradients.values())
            factor = clip_factor(sum(rest, first), hp[phase.clip])
            gradients = {name: gradient * factor for name, gradient in gradients.items()}

        steps, losses = f"steps/{phase.name}", f"loss/{phase.name}"
        new |= {steps: state[steps] + 1, losses: state[losses] + loss}
        for name, gradient in gradients.items():
            new |= self._descend(phase, name, gradient, new[steps], state, fixed)
        for name in phase.targets:
            target, online = state[f"{name}_target"], new.get(name, state[name])
            new[f"{name}_target"] = target + hp["tau"] * (online - target)
            new |= {f"{name}_target:{k}": new[f"{name}:{k}"] for k in self.bucket.buffers(name)}
        if "errors" in state and phase is self.learners[0].phases[0]:
            new["errors"] = torch.cat([state["errors"][1:], errors[None]])
        return new

    def _descend(
        self, phase: Phase, name: str, gradient: Tensor, count: Tensor, state: Tensors, fixed: Fixed
    ) -> Tensors:
        """The network `name` and its optimiser's state, after a step."""
        optimizer, hp, trainable = phase.optimizer, fixed["hp"], fixed["trainable"].get(name)
        lr, keys = optimizer.scheduled(hp[phase.lr], count, hp), _slot_keys(phase, name)
        change, slots = optimizer.step(gradient, [state[key] for key in keys], lr, count)
        if optimizer.weight_decay:
            change = change + lr * hp[optimizer.weight_decay] * state[name]
        weights = state[name] - (change if trainable is None else change * trainable)
        if optimizer.project:
            views = self.bucket.layouts[name].views(weights)
            projected = torch.cat([optimizer.project(*view).flatten() for view in views.items()])
            weights = projected if trainable is None else projected.where(trainable > 0, weights)
        return dict(zip(keys, slots, strict=True)) | {name: weights}

    def step_all(self, state: Tensors, fixed: Fixed, on: Tensor, batch: Tensors) -> Tensors:
        """Every member's update at once. Those that are not `on` stay as they are."""

        def one(state: Tensors, fixed: Fixed, on: Tensor, batch: Tensors) -> Tensors:
            state = state | {"updates": state["updates"] + on}
            for phase in self.learners[0].phases:
                due = on & (state["updates"] % fixed["hp"][phase.every] == 0) if phase.every else on
                new = self.step(phase, state, fixed, batch, mapped=True)
                state |= {key: torch.where(due, value, state[key]) for key, value in new.items()}
            return state

        return torch.vmap(one)(state, fixed, on, batch)


def _slot_keys(phase: Phase, network: str) -> list[str]:
    return [f"{slot}/{phase.name}/{network}" for slot in phase.optimizer.slots]


_Outcome = tuple[Tensor, Tensors]
_Objective = Callable[[Tensors], _Outcome]


def _by_transform(loss_of: _Objective, trained: Tensors) -> tuple[Tensors, _Outcome]:
    return torch.func.grad_and_value(loss_of, has_aux=True)(trained)


@torch.enable_grad()
def _by_autograd(loss_of: _Objective, trained: Tensors) -> tuple[Tensors, _Outcome]:
    trained = {name: value.detach().requires_grad_() for name, value in trained.items()}
    loss, others = loss_of(trained)
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip(trained, gradients, strict=True)), (loss.detach(), others)
