"""A population's learning state as [members, n] tensors, and one update of all of it.

No operation here reduces across members, so one member's NaN reaches no other.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from agilerl.engine._bucket import Bucket, Layout, stack
from agilerl.engine._learner import Learner, Phase, adam, clip_factor, corrections, over_players

Tensors = dict[str, Tensor]


class Stack:
    """`state` is what updates change, and `fixed` is what they only read.

    The state also keeps the errors of each member's last `remembered` updates.
    """

    def __init__(self, learners: Sequence[Learner], bucket: Bucket, remembered: int) -> None:
        self.learners, self.bucket = learners, bucket
        device = learners[0].device
        self.state = {key: layout.pack(members) for key, layout, members in self._parts()}
        self.state["updates"] = torch.tensor([each.updates for each in learners], device=device)
        for phase in learners[0].phases:
            steps = [each.adam_steps[phase.name] for each in learners]
            self.state[f"steps/{phase.name}"] = torch.tensor(steps, device=device)
            self.state[f"loss/{phase.name}"] = torch.zeros(len(learners), device=device)
        if remembered:
            shape = len(learners), remembered, bucket.batch_size
            self.state["errors"] = torch.zeros(shape, device=device)

        sizes = torch.tensor([[each.rows] for each in learners])
        self.fixed: dict[str, Any] = {
            "weights": ((torch.arange(bucket.batch_size) < sizes) / sizes).to(device),
            "constants": {},
            "trainable": {},
        }
        for name, layout in bucket.layouts.items():
            modules = [each.networks[name] for each in learners]
            self.fixed["constants"][name] = layout.constants(modules, device)
            self.fixed["trainable"][name] = layout.pack(
                [
                    {k: torch.full_like(p, p.requires_grad) for k, p in module.named_parameters()}
                    for module in modules
                ]
            )
        self.read_settings()

    def read_settings(self) -> None:
        settings = [each.settings() for each in self.learners]
        self.fixed["hp"] = stack(settings, self.learners[0].device)

    def _parts(self) -> Iterator[tuple[str, Layout, list[Tensors]]]:
        """Each flat tensor's key, and the members' own tensors that it stands for."""
        layouts, learners = self.bucket.layouts, self.learners
        for name, layout in layouts.items():
            yield name, layout, [dict(each.networks[name].named_parameters()) for each in learners]
        for slot in learners[0].moments:
            for row, moment in enumerate(("mean", "square")):
                members = [{k: v[row] for k, v in each.moments[slot].items()} for each in learners]
                yield f"{moment}/{slot}", layouts[slot.partition("/")[2]], members

    def write_back(self) -> list[dict[str, float]]:
        """Return the state to the learners. Gives each one's mean loss by phase."""
        for key, layout, members in self._parts():
            layout.unpack(self.state[key], members)
        losses: list[dict[str, float]] = [{} for _ in self.learners]
        for i, learner in enumerate(self.learners):
            learner.updates = int(self.state["updates"][i])
            for name, before in learner.adam_steps.items():
                learner.adam_steps[name] = after = int(self.state[f"steps/{name}"][i])
                if after > before:
                    losses[i][name] = float(self.state[f"loss/{name}"][i]) / (after - before)
        return losses

    def step(
        self, phase: Phase, state: Tensors, fixed: Any, batch: Tensors, mapped: bool = False
    ) -> Tensors:
        """One member's phase, whether due or not, as a pure function of its rows."""
        hp, trainable = fixed["hp"], fixed["trainable"]  # zero for padding and frozen parameters
        trained = {name: state[name] for name in phase.trains}
        # Only `torch.func` works under `vmap`, but its first use takes a second of imports.
        differentiate = _by_transform if mapped else _by_autograd
        gradients, (loss, errors) = differentiate(self._loss, trained, phase, state, fixed, batch)
        gradients = {name: gradient * trainable[name] for name, gradient in gradients.items()}
        if phase.clip:
            factor = clip_factor(sum((g * g).sum() for g in gradients.values()), hp[phase.clip])
            gradients = {name: gradient * factor for name, gradient in gradients.items()}
        steps, losses = f"steps/{phase.name}", f"loss/{phase.name}"
        new = {steps: state[steps] + 1, losses: state[losses] + loss}
        rate, unbias = (c.float() for c in corrections(hp[phase.lr], new[steps].double()))
        for name, gradient in gradients.items():
            mean, square = (f"{moment}/{phase.name}/{name}" for moment in ("mean", "square"))
            change, new[mean], new[square] = adam(
                gradient, state[mean], state[square], rate, unbias
            )
            new[name] = state[name] - change * trainable[name]
        for name in phase.targets:
            target, online = state[f"{name}_target"], new.get(name, state[name])
            new[f"{name}_target"] = target + hp["tau"] * (online - target)
        if "errors" in state and phase is self.learners[0].phases[0]:
            new["errors"] = torch.cat([state["errors"][1:], errors[None]])
        return new

    def step_all(self, state: Tensors, fixed: Any, on: Tensor, batch: Tensors) -> Tensors:
        """Every member's update at once. Those that are not `on` stay as they are."""

        def one(state: Tensors, fixed: Any, on: Tensor, batch: Tensors) -> Tensors:
            state = state | {"updates": state["updates"] + on}
            for phase in self.learners[0].phases:
                due = on & (state["updates"] % fixed["hp"][phase.every] == 0) if phase.every else on
                state |= _where(due, self.step(phase, state, fixed, batch, mapped=True), state)
            return state

        return torch.vmap(one)(state, fixed, on, batch)

    def _loss(
        self, trained: Tensors, phase: Phase, state: Tensors, fixed: Any, batch: Tensors
    ) -> tuple[Tensor, Tensor]:
        networks = {
            name: layout.bind((state | trained)[name], fixed["constants"][name])
            for name, layout in self.bucket.layouts.items()
        }
        learner, hp = self.learners[0], fixed["hp"]
        by_sample, errors = learner.losses(phase, networks, learner.prepare(batch, hp), hp)
        return (over_players(by_sample) * fixed["weights"]).sum(), errors


def scales_of(learners: Sequence[Learner]) -> Tensor:
    return torch.stack([each.statistics()["observation_scales"] for each in learners])


def _by_transform(function: Callable[..., Any], trained: Tensors, *rest: Any) -> Any:
    return torch.func.grad_and_value(function, has_aux=True)(trained, *rest)


@torch.enable_grad()
def _by_autograd(function: Callable[..., Any], trained: Tensors, *rest: Any) -> Any:
    trained = {name: value.detach().requires_grad_() for name, value in trained.items()}
    loss, errors = function(trained, *rest)
    gradients = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return dict(zip(trained, gradients, strict=True)), (loss.detach(), errors)


def _where(condition: Tensor, new: Tensors, old: Tensors) -> Tensors:
    return {key: torch.where(condition, value, old[key]) for key, value in new.items()}
