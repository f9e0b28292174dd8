"""A module with Adam's moments for its weights."""

import torch
from torch import Tensor, nn

from agilerl.modules import EvolvableModule
from agilerl.protocols import State

BETAS, EPSILON = (0.9, 0.999), 1e-8


class Trained(EvolvableModule):
    """The moments are replaced at each step and never written to, so copies need not copy them.

    They are on whichever device the last step left them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.moments: list[tuple[Tensor, Tensor]] = []
        """For each of `parameters()`, from the first step on."""
        self.adam_steps = self.updates = 0
        """Since the moments were started, and in all."""

    def is_finite(self) -> bool:
        return all(bool(parameter.isfinite().all()) for parameter in self.parameters())

    def state(self) -> State:
        moments = [list(pair) for pair in self.moments]
        return {"moments": moments, "adam_steps": self.adam_steps, "updates": self.updates}

    def restore_optimiser(self, state: State) -> None:
        self.moments = [(mean, square) for mean, square in state["moments"]]
        self.adam_steps, self.updates = state["adam_steps"], state["updates"]

    def gradients(self) -> list[Tensor]:
        for parameter in self.parameters():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        return [p.grad for p in self.parameters() if p.grad is not None]

    def count_step(self) -> None:
        if not self.moments:
            zeros = map(torch.zeros_like, self.parameters())
            self.moments, self.adam_steps = [(zero, zero) for zero in zeros], 0
        self.adam_steps, self.updates = self.adam_steps + 1, self.updates + 1

    @torch.no_grad()
    def step(self, lr: float, max_norm: float) -> float:
        """Clip the gradient, take Adam's step and drop the gradient. Returns its norm."""
        parameters, gradients = list(self.parameters()), self.gradients()
        norm = nn.utils.clip_grad_norm_(parameters, max_norm)
        self.count_step()
        first, second = (1 - beta**self.adam_steps for beta in BETAS)
        for i, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
            mean = self.moments[i][0].to(gradient).lerp(gradient, 1 - BETAS[0])
            square = self.moments[i][1].to(gradient).lerp(gradient.square(), 1 - BETAS[1])
            parameter.addcdiv_(mean, (square / second).sqrt_().add_(EPSILON), value=-lr / first)
            self.moments[i], parameter.grad = (mean, square), None
        return float(norm)
