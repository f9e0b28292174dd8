"""Gives an algorithm its actor and critics: the user's own, once checked, or built-in ones."""

import copy
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from agilerl.envs.encoding import Encoding
from agilerl.envs.spaces import flatten
from agilerl.errors import UsageError
from agilerl.networks.custom import note_inputs
from agilerl.networks.encoder_head import EncoderHead
from agilerl.networks.factory import NetworkFactory
from agilerl.networks.wiring import Wiring
from agilerl.protocols import State


@dataclass(frozen=True, eq=False)
class Part:
    """What some of an agent's networks read, where that is not its whole observation.

    The loss picks such a value out of the encoded observation, and calls them with it.
    """

    observation_space: spaces.Space[object]
    net_config: Mapping[str, object] | None = None
    actor_network: nn.Module | None = None
    critic_network: nn.Module | Sequence[nn.Module] | None = None
    extra_inputs: int = 0
    """Numbers that a built-in network takes as a second argument, after any action's."""
    has_memory: bool = True
    """Whether its networks have an LSTM where the agent is recurrent."""


class Builder:
    def __init__(
        self,
        encoding: Encoding,
        net_config: Mapping[str, object] | None,
        actor: nn.Module | None,
        critics: nn.Module | Sequence[nn.Module] | None,
        rng: np.random.Generator,
    ) -> None:
        self._given_actor = None if actor is None else _module("actor_network", actor)
        listed = critics if isinstance(critics, list | tuple) else [critics] * (critics is not None)
        self._given_critics = [_module("critic_network", critic) for critic in listed]
        if net_config is not None and not isinstance(net_config, Mapping):
            raise UsageError(f"net_config must be a mapping of settings, not {net_config!r}.")
        self.encoding, self.config, self._rng = encoding, net_config or {}, rng
        self._critics_made = 0
        self._factory: NetworkFactory | None = None
        self.remembers = False
        """Set before the first network, for networks that carry an LSTM's state."""
        self.squashes = False
        """Set by an algorithm whose actions go through a tanh, as `squash_output` may ask."""
        self._extra_inputs = 0
        self._parts: dict[Part, Builder] = {}

    def of(self, part: Part | None) -> "Builder":
        if part is None:
            return self
        if part not in self._parts:
            whole = self.encoding
            encoding = Encoding(part.observation_space, whole.normalize_images, whole.arrange)
            given = part.net_config, part.actor_network, part.critic_network
            self._parts[part] = builder = Builder(encoding, *given, self._rng)
            builder.remembers = self.remembers and part.has_memory
            builder._extra_inputs = part.extra_inputs
        return self._parts[part]

    @property
    def factory(self) -> NetworkFactory:
        if self._factory is None:
            self._factory = NetworkFactory(self.encoding, self.config, self.remembers)
        return self._factory

    def _seed(self) -> int:
        return int(self._rng.integers(2**31))

    def actor(
        self, outputs: int, meaning: str = "", soft: bool = False, **head_options: object
    ) -> nn.Module:
        """`meaning` explains the outputs in an error. A `soft` actor's outputs start near 0."""
        if self._given_actor is not None:
            self._actor = self._checked("actor", self._given_actor, outputs, meaning=meaning)
        else:
            self._actor = self.factory.network(
                outputs, self._seed(), actions=self._extra_inputs, head=head_options, soft=soft
            )
        return self._actor

    def critic(self, actions: int, shared: bool | None, outputs: int = 1) -> nn.Module:
        self._critics_made += 1
        if shared and (self._given_critics or self._given_actor is not None):
            raise UsageError(
                "Your own networks cannot share an encoder. Leave share_encoders out, or pass an "
                "encoder_cls instead."
            )
        if not self._given_critics:
            if shared is None:
                built_in = self.encoding.arrange and self._given_actor is None
                shared = built_in and self.encoding.has_image
            actor = self._actor if shared and isinstance(self._actor, EncoderHead) else None
            actions += self._extra_inputs
            return self.factory.network(
                outputs, self._seed(), actions=actions, encoder_of=actor, is_critic=True
            )
        critic = self._checked(
            "critic", self._given_critics[: self._critics_made][-1], outputs, actions
        )
        if self._critics_made > len(self._given_critics):  # equal twins would stay equal
            with torch.no_grad():
                for matrix in (p for p in critic.parameters() if p.ndim > 1 and p.requires_grad):
                    order = self._rng.permutation(matrix.numel())
                    matrix.copy_(matrix.flatten()[order].view_as(matrix))
        return critic

    def _checked(
        self, role: str, network: nn.Module, outputs: int, actions: int = 0, meaning: str = ""
    ) -> nn.Module:
        """A copy of the user's network, after a trial call."""
        if self.remembers:
            raise UsageError(f"A recurrent agent takes an encoder_cls, but no {role}_network.")
        network = copy.deepcopy(network).cpu()
        obs = self.encoding(self.encoding.example(2))
        inputs = (obs, torch.zeros(2, actions)) if actions else (obs,)
        trial = {role: copy.deepcopy(network).eval()}
        trial[role].register_forward_pre_hook(lambda _, args: note_inputs(network, args))
        shape: tuple[int, ...] | str
        try:
            with torch.no_grad():
                shape = tuple(getattr(Wiring.of(trial).connect(trial), role)(*inputs).shape)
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
        if self._given_actor is None:
            return False
        output = copy.deepcopy(self._actor).eval()(self.encoding(self.encoding.example(2)))
        return bool((output >= 0).all() and (output.sum(1) - 1).abs().max() < 1e-5)

    def refuse_unused(self, algorithm: str) -> None:
        for builder in self._parts.values():
            builder.squashes = self.squashes
            builder.refuse_unused(algorithm)
        if self.config.get("squash_output", self.squashes) != self.squashes:
            raise UsageError(
                f"This {algorithm} has squash_output={self.squashes}. Only PPO, IPPO and MAPPO "
                "have the choice, and a team makes it for all its agents."
            )
        if self.config.keys() - {"squash_output"} and self._factory is None and not self._parts:
            raise UsageError("Pass net_config or actor_network, not both.")
        if len(self._given_critics) > self._critics_made:
            given = len(self._given_critics)
            raise UsageError(
                f"{algorithm} has {self._critics_made} critics; critic_network gives {given}."
            )

    def config_as_data(self) -> State:
        """What a user's `encoder_cls` is built from again. Objects within it become null."""
        return json.loads(json.dumps(self.config, default=_as_data))


def _module(keyword: str, network: object) -> nn.Module:
    if not isinstance(network, nn.Module):
        raise UsageError(f"{keyword} must be a torch module, not {network!r}.")
    return network


def _as_data(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None
