"""Lets a loss call every critic alike, though some share the actor's encoder or are a user's."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Self

import torch
from torch import Tensor, nn

from agilerl.networks.encoder_head import EncoderHead
from agilerl.networks.joined import as_vector


@dataclass(frozen=True)
class Wiring:
    borrowers: tuple[str, ...] = ()
    """Networks that read the actor's encoder. It learns only in the phases that train them."""
    own_critics: tuple[tuple[str, bool], ...] = ()
    """A user's, each with whether it takes one tensor, so that the action is appended."""

    @classmethod
    def of(cls, networks: Mapping[str, nn.Module]) -> Self:
        ours = {name: net for name, net in networks.items() if isinstance(net, EncoderHead)}
        theirs = (name for name in networks if name not in ours and name.startswith("critic"))
        return cls(
            tuple(name for name, network in ours.items() if network.encoder is None),
            tuple((name, _inputs(networks[name]) == 1) for name in theirs),
        )

    def connect(self, networks: Mapping[str, Any], trains: Sequence[str] = ()) -> Any:
        wired = dict(networks)
        for name, appending in self.own_critics:
            if name in networks:
                wired[name] = functools.partial(_own_critic, networks[name], appending)
        learns = any(name in self.borrowers for name in trains)
        for lender in networks.keys() & {"actor", "actor_target"} if self.borrowers else ():
            encode = _once(networks[lender].encode, learns)
            for name in networks.keys() & {lender, *self.borrowers}:
                if name.endswith("_target") == lender.endswith("_target"):
                    wired[name] = functools.partial(_decoding, networks[name], encode)
        return SimpleNamespace(**wired)


class SharedEncoderView(nn.Module):
    """A network that shares the actor's encoder, as the ordinary module that users see."""

    def __init__(self, lender: EncoderHead, own: EncoderHead) -> None:
        super().__init__()
        self.encoder, self.memory, self.head = lender.encoder, own.memory, own.head
        self._call = functools.partial(_decoding, own, lender.encode)

    def forward(self, *inputs: Any, **more: Any) -> Any:
        return self._call(*inputs, **more)


def _inputs(network: nn.Module) -> int:
    parameters = inspect.signature(network.forward).parameters.values()
    return sum(p.default is p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)


def _own_critic(network: Any, appending: bool, *inputs: Any) -> Tensor:
    value = network(as_vector(inputs)) if appending and len(inputs) > 1 else network(*inputs)
    return value[:, None] if value.ndim == 1 else value


def _decoding(
    network: Any, encode: Callable[[Any], Tensor], x: Any, *action: Any, **more: Any
) -> Any:
    return network.decode(encode(x), *action, **more)


def _once(encode: Callable[[Any], Tensor], learns: bool) -> Callable[[Any], Tensor]:
    known: dict[tuple[int, bool], tuple[Any, Tensor]] = {}  # holding `x` keeps its id taken

    def remembering(x: Any) -> Tensor:
        key = id(x), learns and torch.is_grad_enabled()
        if key not in known:
            with torch.set_grad_enabled(key[1]):
                known[key] = x, encode(x)
        return known[key][1]

    return remembering
