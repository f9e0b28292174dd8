"""Lets a loss call every critic alike, though some share the actor's encoder or are a user's."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Self

import torch
from torch import Tensor, nn

from agilerl.modules.base import Inputs
from agilerl.networks.encoder_head import EncoderHead, as_vector

_Encode = Callable[[Inputs], Tensor]


@dataclass(frozen=True)
class Wiring:
    encoder_sharers: tuple[str, ...] = ()
    """Networks that read the actor's encoder. It learns only in the phases that train them."""
    custom_critics: tuple[tuple[str, bool], ...] = ()
    """A user's, each with whether it takes one tensor, so that the action is appended."""

    @classmethod
    def of(cls, networks: Mapping[str, nn.Module]) -> Self:
        built_in = {name: net for name, net in networks.items() if isinstance(net, EncoderHead)}
        custom = (name for name in networks if name not in built_in and name.startswith("critic"))
        return cls(
            tuple(name for name, network in built_in.items() if network.encoder is None),
            tuple((name, _required_inputs(networks[name]) == 1) for name in custom),
        )

    def connect(
        self, networks: Mapping[str, object], trains: Sequence[str] = ()
    ) -> SimpleNamespace:
        """The `networks` that a loss or a policy gets, in a phase that `trains` some of them."""
        wired = dict(networks)
        for name, appends_action in self.custom_critics:
            if isinstance(critic := networks.get(name), nn.Module):
                wired[name] = functools.partial(_call_critic, critic, appends_action)
        for owner in ("actor", "actor_target") if self.encoder_sharers else ():
            if not isinstance(actor := networks.get(owner), EncoderHead):
                continue
            encode = _memoized(actor.encode, any(name in self.encoder_sharers for name in trains))
            for name in (owner, *self.encoder_sharers):
                alike = name.endswith("_target") == owner.endswith("_target")
                if alike and isinstance(network := networks.get(name), EncoderHead):
                    wired[name] = functools.partial(_call_head, network, encode)
        return SimpleNamespace(**wired)


class SharedEncoderView(nn.Module):
    """A network that shares the actor's encoder, as the ordinary module that users see."""

    def __init__(self, actor: EncoderHead, network: EncoderHead) -> None:
        super().__init__()
        self.encoder, self.memory, self.head = actor.encoder, network.memory, network.head
        self._call = functools.partial(_call_head, network, actor.encode)

    def forward(
        self, x: Inputs, *action: Tensor, **options: Tensor
    ) -> Tensor | tuple[Tensor, Tensor]:
        return self._call(x, *action, **options)


def _required_inputs(network: nn.Module) -> int:
    parameters = inspect.signature(network.forward).parameters.values()
    return sum(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)


def _call_critic(critic: nn.Module, appends_action: bool, *inputs: Inputs) -> Tensor:
    value = critic(as_vector(inputs)) if appends_action and len(inputs) > 1 else critic(*inputs)
    return value[:, None] if value.ndim == 1 else value


def _call_head(
    network: EncoderHead, encode: _Encode, x: Inputs, *action: Tensor, **options: Tensor
) -> Tensor | tuple[Tensor, Tensor]:
    return network.decode(encode(x), *action, **options)


def _memoized(encode: _Encode, learns: bool) -> _Encode:
    """Encodes each batch once for all heads, with gradients only if the encoder `learns`."""
    known: dict[tuple[int, bool], tuple[Inputs, Tensor]] = {}  # holding `x` keeps its id taken

    def lookup(x: Inputs) -> Tensor:
        key = id(x), learns and torch.is_grad_enabled()
        if key not in known:
            with torch.set_grad_enabled(key[1]):
                known[key] = x, encode(x)
        return known[key][1]

    return lookup
