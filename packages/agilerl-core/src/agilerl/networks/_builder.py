"""Gives an algorithm its actor and critics: the user's own, once checked, or designed ones."""

import copy
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from agilerl._errors import UsageError
from agilerl.envs._encoding import Encoding
from agilerl.envs._nested import flatten
from agilerl.networks._design import Design
from agilerl.networks._wiring import Wiring


class Builder:
    def __init__(
        self,
        encoding: Encoding,
        net_config: Mapping[str, Any] | None,
        actor: nn.Module | None,
        critics: nn.Module | Sequence[nn.Module] | None,
        rng: np.random.Generator,
    ) -> None:
        many = isinstance(critics, list | tuple)
        self._critics: list[Any] = list(critics) if many else [critics] * (critics is not None)  # type: ignore[arg-type]
        given = [("actor_network", actor)] * (actor is not None)
        for keyword, network in given + [("critic_network", each) for each in self._critics]:
            if not isinstance(network, nn.Module):
                raise UsageError(f"{keyword} must be a torch module, not {network!r}.")
        if net_config is not None and not isinstance(net_config, Mapping):
            raise UsageError(f"net_config must be a mapping of settings, not {net_config!r}.")
        self.encoding, self.config, self._rng = encoding, net_config or {}, rng
        self._own_actor, self._made = actor, 0
        self._design: Design | None = None
        self.remembers = False
        """Set before the first network, for networks that carry an LSTM's state."""

    def _designed(self, outputs: int, **options: Any) -> Any:
        self._design = self._design or Design(self.encoding, self.config, self.remembers)
        return self._design.network(outputs, int(self._rng.integers(2**31)), **options)

    def actor(
        self, outputs: int, meaning: str = "", soft: bool = False, **head_options: Any
    ) -> nn.Module:
        """`meaning` explains the outputs in an error. A `soft` actor's start near zero."""
        if self._own_actor is not None:
            self._actor = self._checked("actor", self._own_actor, outputs, meaning=meaning)
        else:
            self._actor = self._designed(outputs, **head_options)
            if soft:
                self._actor.soften(0.05)
        return self._actor

    def critic(self, actions: int, shared: bool | None) -> nn.Module:
        self._made += 1
        if shared and (self._critics or self._own_actor is not None):
            raise UsageError(
                "Your own networks cannot share an encoder. Leave share_encoders out, or pass an "
                "encoder_cls instead."
            )
        if not self._critics:
            shared = self.encoding.arrange and self.encoding.has_image if shared is None else shared
            lender = self._actor if shared else None
            return self._designed(1, actions=actions, lender=lender, evolve_depth=False)
        critic = self._checked("critic", self._critics[: self._made][-1], 1, actions)
        if self._made > len(self._critics):  # equal twins would stay equal
            with torch.no_grad():
                for matrix in (p for p in critic.parameters() if p.ndim > 1 and p.requires_grad):
                    order = self._rng.permutation(matrix.numel())
                    matrix.copy_(matrix.flatten()[order].view_as(matrix))
        return critic

    def _checked(
        self, role: str, network: nn.Module, outputs: int, actions: int = 0, meaning: str = ""
    ) -> Any:
        if self.remembers:
            raise UsageError(f"A recurrent agent takes an encoder_cls, but no {role}_network.")
        network = copy.deepcopy(network).cpu()
        obs = self.encoding(self.encoding.example(2))
        inputs = (obs, torch.zeros(2, actions)) if actions else (obs,)
        trial = {role: copy.deepcopy(network).eval()}
        try:
            with torch.no_grad():
                shape: Any = tuple(getattr(Wiring.of(trial).connect(trial), role)(*inputs).shape)
        except (AttributeError, LookupError, RuntimeError, TypeError) as error:
            shape = f"an error ({error})"
        if shape != (2, outputs):
            shapes = ", ".join(str(list(x.shape)) for x in flatten(inputs).values())
            raise UsageError(
                f"For a batch of 2, {role}_network must turn inputs of shape {shapes} into "
                f"{(2, outputs)}, but gave {shape}. {meaning}".strip()
            )
        return network

    @torch.no_grad()
    def gives_probabilities(self) -> bool:
        """Whether the user's actor seems to end in a softmax."""
        if self._own_actor is None:
            return False
        output = copy.deepcopy(self._actor).eval()(self.encoding(self.encoding.example(2)))
        return bool((output >= 0).all() and (output.sum(1) - 1).abs().max() < 1e-5)

    def refuse_unused(self, algorithm: str) -> None:
        if self.config and self._design is None:
            raise UsageError("Pass net_config or actor_network, not both.")
        if len(self._critics) > self._made:
            given = len(self._critics)
            raise UsageError(f"{algorithm} has {self._made} critics; critic_network gives {given}.")

    def config_as_data(self) -> Any:
        """What a user's `encoder_cls` is built from again. Objects within it become null."""
        return json.loads(json.dumps(self.config, default=_as_data))


def _as_data(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None
