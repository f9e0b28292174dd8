"""An agent's networks: building them, following their mutations, and storing them."""

import copy
import dataclasses
import functools
import logging
import math
import weakref
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import nn

from agilerl import _storage
from agilerl._errors import UsageError
from agilerl._ranks import Ranks
from agilerl._reopening import is_reopening
from agilerl.algorithms.core._hyperparameter import Hyperparameter, declared
from agilerl.algorithms.core._member import EvolvableAlgorithm, resolve_device
from agilerl.algorithms.core._origin import Origin, origin_of
from agilerl.components._scales import Scales
from agilerl.engine._learner import Learner, Phase, Policy
from agilerl.envs._encoding import Encoding
from agilerl.envs._randomness import own_randomness
from agilerl.envs._spaces import restore_space, space_state, widest_action
from agilerl.modules._allowance import allowing
from agilerl.modules.base import EvolvableModule, _Change
from agilerl.networks._builder import Builder, Part
from agilerl.networks._state import copies, network_state, objects_for, restore_network
from agilerl.networks._wiring import Borrower, Wiring
from agilerl.protocols import State

_log = logging.getLogger("agilerl")
_WIDE = 2000
_CONTAINERS = (list, dict, set, np.ndarray)


def _actor_output(networks: Any, inputs: Any) -> torch.Tensor:
    return networks.actor(inputs.obs)


class Networked(EvolvableAlgorithm):
    """Networks and their targets read as attributes."""

    phases: tuple[Phase, ...]
    policy = Policy(_actor_output)
    players: tuple[str, ...] = ()
    """If it stands for several, their names. Its observations then hold `Players`, and rewards,
    discounts, values and advantages have a last axis for them.
    """

    _no_bounds_from = math.inf
    """The width of a Box action from which it is taken to have no bounds."""

    rescale = Hyperparameter[bool | None](
        None,
        "Whether to rescale observations and rewards that are far from 1. Unset: yes, but for "
        "your own actor_network.",
        kind=bool,
    )

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        index: int = 0,
        hp_config: Mapping[str, Any] | None = None,
        net_config: Mapping[str, Any] | None = None,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | Sequence[nn.Module] | None = None,
        device: str | torch.device = "cpu",
        accelerator: Any = None,
        seed: int | None = None,
        normalize_images: bool = True,
        mut: str | None = None,
        wrap: bool = True,
        torch_compiler: str | None = None,
        **hyperparameters: Any,
    ) -> None:
        self._ranks = Ranks(accelerator)
        super().__init__(
            index=index,
            hp_config=hp_config,
            device=device if accelerator is None else _device_of(accelerator),
            seed=seed,
            mut=mut,
            **hyperparameters,
        )
        self.observation_space, self.action_space = observation_space, action_space
        encoding = Encoding(observation_space, normalize_images, arrange=actor_network is None)
        if origin := origin_of(actor_network, encoding):
            theirs = origin.encoding
            encoding = Encoding(observation_space, theirs.normalize_images, theirs.arrange)
            if self.rescale is None:
                self._values["rescale"] = origin.hyperparameters["rescale"]
        self.normalize_images, own = encoding.normalize_images, not encoding.arrange
        if not is_reopening():
            if (width := widest_action(action_space, self._no_bounds_from)) >= _WIDE and not index:
                _log.warning(
                    "An action's bounds are %.3g apart, and it is explored at that scale. If far "
                    "smaller actions matter, narrow them.",
                    width,
                )
            if not index:
                encoding.note_costs()
        self._builder = Builder(encoding, net_config, actor_network, critic_network, self.rng)
        with allowing(), own_randomness(self._seeded_with):
            networks = {name: net.to(self.device) for name, net in self.build_networks().items()}
        self._builder.refuse_unused(self.algo)
        self._net_config = self._builder.config_as_data()
        del self._builder
        self._trained = list(networks)
        for phase in _with_lender(self.phases, Wiring.of(networks)):
            for name in phase.targets:
                target = copy.deepcopy(networks[name]).requires_grad_(False).eval()
                networks[f"{name}_target"] = target
        self._install(networks, encoding, own)
        if origin:
            self._learner.scales.load_state_dict(origin.scales.state_dict())
        self._draw_apart()

    def learn_by(self, owner: type, phases: tuple[Phase, ...], policy: Policy) -> None:
        """For the `build_networks` of the class `owner`, where these depend on the spaces.

        Any that a subclass of `owner` declares take their place.
        """
        kinds = type(self).__mro__
        below = kinds[: kinds.index(owner)]
        for name, value in (("phases", phases), ("policy", policy)):
            if not any(name in vars(kind) for kind in below):
                setattr(self, name, value)

    @property
    def accelerator(self) -> Any:
        """With one, each update averages the gradients of all its processes."""
        return self._ranks.accelerator

    def _join(self, ranks: Ranks) -> None:
        """As if it had been built with their accelerator."""
        self._ranks, self.device = ranks, resolve_device(_device_of(ranks.accelerator))
        self.load_state_dict(self.state_dict())

    def _draw_apart(self) -> None:
        if not self._ranks.is_main:
            self.rng = np.random.default_rng([int(self.rng.integers(2**63)), self._ranks.index])

    def _install(self, networks: dict[str, nn.Module], encoding: Encoding, own: bool) -> None:
        wiring = Wiring.of(networks)
        self._learner = Learner(
            networks,
            wiring,
            _with_lender(self.phases, wiring),
            self.policy,
            self._values,
            encoding,
            Scales(encoding.features),
            self.device,
            own,
            self._span(),
            self._ranks,
        )
        self._listen()

    def _span(self) -> int:
        return 1

    @abstractmethod
    def build_networks(self) -> dict[str, nn.Module]:
        """The trained networks by name. Refuse an unsupported action space here."""

    def make_actor(
        self, outputs: int, *, soft: bool = False, part: Part | None = None
    ) -> nn.Module:
        """For `build_networks`: the user's `actor_network`, or else one as `net_config` says.

        A `soft` one's outputs start near zero.
        """
        return self._builder.of(part).actor(outputs, soft=soft)

    def make_critic(
        self, actions: int = 0, *, outputs: int = 1, part: Part | None = None
    ) -> nn.Module:
        """The same, after the actor, for `critic(obs)` or `critic(obs, action)`.

        It reads the actor's encoder if the algorithm has `share_encoders` and that says so.
        """
        shared = self._values.get("share_encoders", False)
        if shared and part:
            raise UsageError(
                f"{self.algo}'s critics cannot share an encoder. Leave share_encoders out."
            )
        return self._builder.of(part).critic(actions, False if part else shared, outputs)

    def __getattr__(self, name: str) -> Any:
        if "_learner" not in vars(self) or name not in (networks := self._learner.networks):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name not in self._learner.wiring.borrowers:
            return networks[name]
        lender = networks["actor_target" if name.endswith("_target") else "actor"]
        return Borrower(lender, networks[name])  # type: ignore[arg-type]

    def __setattr__(self, name: str, value: Any) -> None:
        if "_learner" in vars(self) and name in self._learner.networks:
            raise UsageError(
                f"`{name}` cannot be replaced. Load weights into it, or pass actor_network."
            )
        super().__setattr__(name, value)

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self._listen()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self.clone()

    @property
    def updates(self) -> int:
        """Gradient steps so far."""
        return self._learner.updates

    @property
    def _by_player(self) -> tuple[int, ...]:
        """The shape of one step's reward."""
        return (len(self.players),) if self.players else ()

    def _reported(self, loss: torch.Tensor) -> Any:
        return loss.tolist() if self.players else float(loss)

    @property
    def _encoding(self) -> Encoding:
        return self._learner.encoding

    def networks(self) -> dict[str, nn.Module]:
        return {name: self._learner.networks[name] for name in self._trained}

    def is_finite(self) -> bool:
        return self._learner.is_finite()

    def _structure(self) -> dict[str, Any]:
        """What members must have in common to run one program."""
        learner = self._learner
        return {
            "algorithm": type(self),
            "device": self.device,
            "kind of actor_network": learner.own_networks,
            "normalize_images": self.normalize_images,
            "set of networks": self._trained,
            "sharing of encoders": learner.wiring,
            "max_seq_len": learner.span,
        }

    def _listen(self) -> None:
        origin = Origin(self._encoding, self._learner.scales, self._values)
        for name, network in self.networks().items():
            origin.mark(network)
            for path, part in network.named_modules():
                if isinstance(part, EvolvableModule):
                    part._listener = functools.partial(_follow, weakref.ref(self), name, path)

    def state_dict(self) -> State:
        learner = self._learner
        return super().state_dict() | {
            "observation_space": space_state(self.observation_space),
            "action_space": space_state(self.action_space),
            "normalize_images": self.normalize_images,
            "strict": learner.encoding.strict,
            "net_config": copy.deepcopy(self._net_config),
            "own_networks": learner.own_networks,
            "networks": {name: network_state(net) for name, net in learner.networks.items()},
            "moments": {slot: copies(moments) for slot, moments in learner.moments.items()},
            "adam_steps": dict(learner.adam_steps),
            "updates": learner.updates,
            "scales": learner.scales.state_dict(),
        }

    def load_state_dict(self, state: State) -> None:
        self._check_kind(state)
        theirs = restore_space(state["observation_space"]), restore_space(state["action_space"])
        encoding = Encoding(theirs[0], state["normalize_images"], not state["own_networks"])
        encoding.strict = state.get("strict", False)
        if (encoding.signature, theirs[1]) != (self._encoding.signature, self.action_space):
            raise UsageError(
                f"The saved agent has observations {theirs[0]} and actions {theirs[1]}, but this "
                f"one has {self.observation_space} and {self.action_space}."
            )
        networks = {
            name: restore_network(name, saved, self._learner.networks.get(name)).to(self.device)
            for name, saved in state["networks"].items()
        }
        super().load_state_dict(state)
        self.normalize_images, self._net_config = state["normalize_images"], state["net_config"]
        self._install(networks, encoding, state["own_networks"])
        learner = self._learner
        learner.moments = {k: copies(v, self.device) for k, v in state["moments"].items()}
        learner.adam_steps, learner.updates = dict(state["adam_steps"]), state["updates"]
        learner.scales.load_state_dict(state["scales"])

    def blank(self) -> Self:
        # Attributes that a subclass or a script added come along.
        twin = object.__new__(type(self))
        own = {k: copy.copy(v) if isinstance(v, _CONTAINERS) else v for k, v in vars(self).items()}
        vars(twin).update(own, rng=np.random.default_rng(0))
        return twin

    @classmethod
    def blank_for(cls, state: State, device: str | torch.device, **objects: Any) -> Self:
        observed, actions = (restore_space(state[k]) for k in ("observation_space", "action_space"))
        fixed = {k: state["hyperparameters"][k] for k, v in declared(cls).items() if v._fixed}
        options = objects_for(state["networks"], state["net_config"], objects)
        return cls(observed, actions, device=device, seed=0, **fixed, **options)


def agree(members: Sequence[Any]) -> None:
    """Make every process's members what the main one's are, but for their random numbers."""
    if members and isinstance(members[0], Networked) and (ranks := members[0]._ranks).count > 1:
        sent = ranks.on_main(lambda: _storage.dumps([member.state_dict() for member in members]))
        for member, state in zip(members, _storage.loads(sent), strict=True):
            member.load_state_dict(state)
            member._draw_apart()


def _device_of(accelerator: Any) -> str | torch.device:
    return "cpu" if accelerator.device.type == "cpu" else accelerator.device


def _with_lender(phases: Sequence[Phase], wiring: Wiring) -> tuple[Phase, ...]:
    """A phase that moves a network which borrows the actor's encoder moves that encoder too."""

    def widened(names: tuple[str, ...]) -> tuple[str, ...]:
        lend = "actor" not in names and any(name in wiring.borrowers for name in names)
        return (*names, "actor") if lend else names

    return tuple(
        dataclasses.replace(p, trains=widened(p.trains), targets=widened(p.targets)) for p in phases
    )


def _follow(owner: "weakref.ref[Networked]", name: str, path: str, change: _Change) -> None:
    """Put the target network and Adam's moments through a mutation of the network `name`."""
    if (agent := owner()) is None:
        return
    learner = agent._learner
    if (target := learner.networks.get(f"{name}_target")) is not None:
        getattr(target.get_submodule(path), change.method)(**change.arguments)
        target.requires_grad_(False).eval()
    learner.refit_moments(name, change.crops)
    agent._listen()
    if (name, path) == ("actor", "") and change.method.endswith("_latent_node"):
        for borrower in set(learner.wiring.borrowers) & set(agent._trained):
            learner.networks[borrower]._follow_latent(**change.arguments)  # type: ignore[operator]
