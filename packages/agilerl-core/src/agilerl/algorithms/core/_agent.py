"""The base of single-agent algorithms: spaces, networks with their targets, and evaluation."""

import copy
import functools
import weakref
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl._errors import UsageError, integer, refuse_unbuilt
from agilerl.algorithms.core._member import EvolvableAlgorithm
from agilerl.engine._acting import infer
from agilerl.engine._learner import Learner, Phase
from agilerl.envs._episodes import episode_seeds, play
from agilerl.envs._lanes import Array, Lanes, as_lanes
from agilerl.envs._spaces import Encoding, restore_space, space_state
from agilerl.modules.base import EvolvableModule, _Change
from agilerl.networks._encoder_head import EncoderHead
from agilerl.networks._state import STORABLE, copies, network_state, restore_network
from agilerl.protocols import State

_CONTAINERS = (list, dict, set, np.ndarray)


class RLAlgorithm(EvolvableAlgorithm):
    """A subclass gives `build_networks`, `phases` and `choose`.

    Its network `actor` is the one that acts. Networks and their targets read as attributes.
    """

    phases: ClassVar[tuple[Phase, ...]]

    def __init__(
        self,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        *,
        index: int = 0,
        hp_config: Mapping[str, Any] | None = None,
        net_config: Mapping[str, Any] | None = None,
        actor_network: nn.Module | None = None,
        device: str | torch.device = "cpu",
        accelerator: None = None,
        seed: int | None = None,
        normalize_images: bool = True,
        mut: str | None = None,
        wrap: bool = True,
        torch_compiler: str | None = None,
        **hyperparameters: Any,
    ) -> None:
        super().__init__(
            index=index,
            hp_config=hp_config,
            device=device,
            accelerator=accelerator,
            seed=seed,
            mut=mut,
            **hyperparameters,
        )
        self.observation_space, self.action_space = observation_space, action_space
        self.normalize_images = normalize_images
        self._encoding = Encoding(observation_space, normalize_images)
        if actor_network is not None and not isinstance(actor_network, nn.Module):
            raise UsageError(f"actor_network must be a torch module, not {actor_network!r}.")
        if actor_network is not None and net_config:
            raise UsageError("Pass net_config or actor_network, not both.")
        self._net_config, self._actor_network = net_config, copy.deepcopy(actor_network)
        networks = {name: net.to(self.device) for name, net in self.build_networks().items()}
        self._trained = list(networks)
        for name in dict.fromkeys(name for phase in self.phases for name in phase.targets):
            networks[f"{name}_target"] = copy.deepcopy(networks[name]).requires_grad_(False).eval()
        self._learner = Learner(networks, self.phases, self._values, self._encoding, self.device)
        self._listen()

    @abstractmethod
    def build_networks(self) -> dict[str, nn.Module]:
        """The trained networks by name. Refuse an unsupported action space here."""

    @abstractmethod
    def choose(self, output: Array, mask: Array) -> Array:
        """Greedy actions from a batch of the actor's outputs. `mask` is true where legal."""

    def make_actor(self, outputs: int) -> nn.Module:
        """The user's `actor_network`, or else an evolvable one as `net_config` describes."""
        seed = int(self.rng.integers(2**31))
        if self._actor_network is None:
            if self._encoding.is_image:
                raise UsageError(
                    f"The observation space {self.observation_space} is an image, and this release "
                    "has no convolutional encoder. Pass an actor_network, or flatten it."
                )
            return EncoderHead.from_config(self._encoding.width, outputs, self._net_config, seed)
        actor = copy.deepcopy(self._actor_network).to(self.device)
        example = self.preprocess_observation(np.zeros((2, *self._encoding.shape)))
        try:
            with torch.no_grad():
                shape: Any = tuple(copy.deepcopy(actor).eval()(example).shape)
        except RuntimeError as error:
            shape = f"an error ({error})"
        if shape != (2, outputs):
            raise UsageError(
                f"actor_network must turn inputs of shape {tuple(example.shape)} into "
                f"{(2, outputs)}, but gave {shape}."
            )
        return actor

    def __getattr__(self, name: str) -> Any:
        if "_learner" in vars(self) and name in self._learner.networks:
            return self._learner.networks[name]
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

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
    def first_action(self) -> int:
        """Where a Discrete action space starts. Networks and losses count actions from 0."""
        return int(getattr(self.action_space, "start", 0))

    def networks(self) -> dict[str, nn.Module]:
        return {name: self._learner.networks[name] for name in self._trained}

    def is_finite(self) -> bool:
        return self._learner.is_finite()

    def preprocess_observation(self, observation: Any) -> Tensor:
        """One observation or several, as the batch that the networks take."""
        return self._encoding(self._encoding.batch(observation).to(self.device))

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        output, mask = self._outputs(observation, action_mask)
        if len(output) != 1:
            raise UsageError("`act` takes one observation. For a batch, use `get_action`.")
        action = self.choose(output, mask)[0]
        return action if action.ndim else action.item()

    def test(
        self, env: Any, swap_channels: bool = False, max_steps: int | None = None, loop: int = 1
    ) -> float:
        """The mean return of `loop` greedy episodes in each sub-environment. Joins `fitness`."""
        lanes = as_lanes(env, swap_channels)
        count = integer("loop", loop) * lanes.count
        seeds = episode_seeds(count, int(self.rng.integers(2**31)))
        self.fitness.append(float(self._play(lanes, seeds, max_steps).mean()))
        return self.fitness[-1]

    def _play(self, lanes: Lanes, seeds: list[int], limit: int | None) -> Array:
        lanes.check_fits(self.observation_space, self.action_space)

        def policy(_: Array, obs: Array, mask: Array, starts: Array) -> Array:
            return self.choose(infer(self._learner, torch.from_numpy(obs)), mask)

        limit = None if limit is None else integer("max_steps", limit)
        return play(lanes, policy, 1, seeds, limit)[0][0]

    def _outputs(self, observation: Any, action_mask: Any) -> tuple[Array, Array]:
        raw = self._encoding.batch(observation)
        self._encoding.refuse_unknown_categories(raw)
        output = infer(self._learner, raw)
        if action_mask is None:
            return output, np.ones(output.shape, bool)
        if isinstance(action_mask, Tensor):
            action_mask = action_mask.cpu().numpy()
        mask = np.array(list(action_mask), bool)
        if mask.shape not in (output.shape, output.shape[1:]):
            raise UsageError(f"action_mask has shape {mask.shape}, not {output.shape}.")
        if not mask.any(axis=-1).all():
            raise UsageError("action_mask leaves no legal action. A 1 marks a legal one.")
        return output, np.broadcast_to(mask, output.shape)

    def _listen(self) -> None:
        for name, network in self.networks().items():
            for path, part in network.named_modules():
                if isinstance(part, EvolvableModule):
                    part._listener = functools.partial(_follow, weakref.ref(self), name, path)

    def state_dict(self) -> State:
        learner = self._learner
        return super().state_dict() | {
            "observation_space": space_state(self.observation_space),
            "action_space": space_state(self.action_space),
            "normalize_images": self.normalize_images,
            "networks": {name: network_state(net) for name, net in learner.networks.items()},
            "moments": {slot: copies(moments) for slot, moments in learner.moments.items()},
            "adam_steps": dict(learner.adam_steps),
            "updates": learner.updates,
        }

    def load_state_dict(self, state: State) -> None:
        self._check_kind(state)
        theirs = restore_space(state["observation_space"]), restore_space(state["action_space"])
        encoding, ours = Encoding(theirs[0], state["normalize_images"]), self._encoding
        if (encoding.shape, encoding.width, theirs[1]) != (
            ours.shape,
            ours.width,
            self.action_space,
        ):
            raise UsageError(
                f"The saved agent has observations {theirs[0]} and actions {theirs[1]}, but this "
                f"one has {self.observation_space} and {self.action_space}."
            )
        learner = self._learner
        networks = {
            name: restore_network(name, saved, learner.networks[name]).to(self.device)
            for name, saved in state["networks"].items()
        }
        super().load_state_dict(state)
        self.normalize_images, self._encoding = state["normalize_images"], encoding
        learner.networks, learner.encode = networks, encoding
        learner.moments = {k: copies(v, self.device) for k, v in state["moments"].items()}
        learner.adam_steps, learner.updates = dict(state["adam_steps"]), state["updates"]
        self._listen()

    def _blank(self) -> Self:
        # Attributes that a subclass or a script added come along.
        twin = object.__new__(type(self))
        own = {k: copy.copy(v) if isinstance(v, _CONTAINERS) else v for k, v in vars(self).items()}
        vars(twin).update(own, _values={}, rng=np.random.default_rng(0))
        twin._learner = copy.copy(self._learner)
        twin._learner.hyperparameters = twin._values
        return twin

    @classmethod
    def _blank_for(cls, state: State, device: str | torch.device, **objects: Any) -> Self:
        refuse_unbuilt(accelerator=objects.pop("accelerator", None))
        kind = state["networks"]["actor"]["type"]
        if kind not in STORABLE and objects.get("actor_network") is None:
            raise UsageError(
                f"This agent has a network of your own ({kind}), which is not stored as data. "
                "Pass it again, as actor_network."
            )
        observed, actions = (restore_space(state[k]) for k in ("observation_space", "action_space"))
        return cls(observed, actions, device=device, seed=0, **objects)


def _follow(owner: "weakref.ref[RLAlgorithm]", name: str, path: str, change: _Change) -> None:
    """Put the target network and Adam's moments through a mutation of the network `name`."""
    if (agent := owner()) is None:
        return
    if (target := agent._learner.networks.get(f"{name}_target")) is not None:
        getattr(target.get_submodule(path), change.method)(**change.arguments)
        target.requires_grad_(False).eval()
    agent._learner.refit_moments(name, change.crops)
    agent._listen()
