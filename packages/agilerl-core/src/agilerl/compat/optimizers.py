"""What an algorithm of one's own registers: its groups of networks, and its optimisers."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import nn

from agilerl.errors import UsageError, number
from agilerl.plugins.translation import find_member, translated
from agilerl.protocols import State

Networks = nn.Module | Sequence[nn.Module]


def _listed(keyword: str, given: Networks) -> list[nn.Module]:
    networks = list(given) if isinstance(given, list | tuple) else [given]
    if not all(isinstance(network, nn.Module) for network in networks):
        raise UsageError(f"{keyword} must be a torch module or a list of them, not {given!r}.")
    return networks  # type: ignore[return-value]


class NetworkGroup:
    """A trained network, and any others, such as its target, that keep its architecture."""

    @translated
    def __init__(
        self,
        eval_network: nn.Module,
        shared_networks: Networks | None = None,
        policy: bool = False,
    ) -> None:
        (self.eval_network,) = _listed("eval_network", [eval_network])
        shared = [] if shared_networks is None else shared_networks
        self.shared_networks, self.policy = _listed("shared_networks", shared), policy


class OptimizerWrapper:
    """A torch optimiser that follows its networks' mutations and its agent's learning rate.

    Once it is an agent's attribute, the agent finds any `network_names` and `lr_name` left out.
    """

    @translated
    def __init__(
        self,
        optimizer_cls: Callable[..., torch.optim.Optimizer],
        networks: Networks,
        lr: float,
        optimizer_kwargs: Mapping[str, object] | None = None,
        network_names: Sequence[str] | None = None,
        lr_name: str | None = None,
    ) -> None:
        number("lr", lr, low=0)
        self.optimizer_cls, self.optimizer_kwargs = optimizer_cls, dict(optimizer_kwargs or {})
        self.networks, self.lr = _listed("networks", networks), lr
        self.network_names, self.lr_name = list(network_names or ()), lr_name
        self.optimizer = optimizer_cls(self._parameters(), lr=lr, **self.optimizer_kwargs)
        self.steps = 0

    def _parameters(self) -> list[nn.Parameter]:
        return list(nn.ModuleList(self.networks).parameters())

    def follow(self, networks: list[nn.Module]) -> None:
        """Train these from now on. Parameters that have stayed keep their state."""
        self.networks, state = networks, self.optimizer.state
        self.optimizer.param_groups[0]["params"] = parameters = self._parameters()
        for gone in state.keys() - set(parameters):
            del state[gone]

    def set_lr(self, lr: float) -> None:
        self.lr = self.optimizer.param_groups[0]["lr"] = lr

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def step(self) -> None:
        self.optimizer.step()
        self.steps += 1

    def state_dict(self) -> State:
        return self.optimizer.state_dict()

    def load_state_dict(self, state_dict: State) -> None:
        self.optimizer.load_state_dict(state_dict)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name in ("param_groups", "state", "defaults"):
                return getattr(self.optimizer, name)
            return find_member(self, name)
