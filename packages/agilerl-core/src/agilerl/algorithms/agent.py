"""The base of algorithms whose networks run on the engine: building, acting and storing."""

import copy
import logging
import math
import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from agilerl.algorithms.base import EvolvableAlgorithm
from agilerl.algorithms.hyperparameter import Hyperparameter, declared, saved_values
from agilerl.algorithms.net_config import block_name, load_block, with_defaults
from agilerl.algorithms.recipes import Problem, Recipe
from agilerl.algorithms.transfer import usable_networks
from agilerl.batch import Batch, Observation
from agilerl.data.normalizer import Normalizer
from agilerl.devices import resolve_device
from agilerl.distributed import Ranks
from agilerl.engine.inference import ActionFunction, Forward, infer
from agilerl.engine.learner import Learner, Tensors
from agilerl.engine.phase import Network, Phase, Policy
from agilerl.envs.encoding import Encoding
from agilerl.envs.masks import flat_mask, in_observation, key_in_space, mask_width
from agilerl.envs.randomness import own_randomness
from agilerl.envs.spaces import (
    Array,
    Space,
    env_value,
    restore_space,
    signature,
    space_state,
    widest_action,
)
from agilerl.envs.text import with_words
from agilerl.errors import UsageError, number, refuse_unknown, truth
from agilerl.modules.init import weight_limit
from agilerl.networks.builder import Builder, Part
from agilerl.networks.distributions import Distribution, Draws
from agilerl.networks.state import objects_for, restore_network
from agilerl.networks.wiring import SharedEncoderView
from agilerl.plugins.translation import translated
from agilerl.protocols import State
from agilerl.reopening import is_reopening

_log = logging.getLogger("agilerl")
_WIDE_ACTION = 2000
_COMPILER_MODES = "default", "reduce-overhead", "max-autotune"
NEEDS_A_MASK = (
    "This agent has learned with action masks, so it knows nothing of illegal actions. Give "
    'the mask too, as in `act(obs, action_mask=info["action_mask"])`.'
)


class ActorNetworks:
    actor: Network


def _actor_output(networks: ActorNetworks, batch: Batch) -> Tensor:
    return networks.actor(batch.obs)


class _LoopMethod:
    """A method for hand-written loops, as AgileRL has it. Its code is in `compat/agents.py`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, agent: object, owner: type) -> Callable[..., Any]:
        method = pkgutil.resolve_name("agilerl.compat.agents:find_method")(owner, self._name)
        return method.__get__(agent, owner)


class _Origin(NamedTuple):
    """How a network's inputs were prepared while it learned. It goes along to another agent."""

    encoding: Encoding
    normalizer: Normalizer
    hyperparameters: Mapping[str, object]


class RLAlgorithm(EvolvableAlgorithm):
    """A subclass gives `build_networks`, `phases` and `choose`.

    Its networks and their targets read as attributes. Unless it has a `policy`, `actor` acts.
    """

    phases: tuple[Phase, ...]
    """The optimiser steps of one update, in order."""
    policy = Policy(_actor_output)
    batch_type: ClassVar[type[Batch]] = Batch
    recipe: Callable[[Problem], Recipe]
    """Gives a run's defaults, where they should follow the problem. It is not inherited, since
    what suits one loss may not suit a subclass's.
    """
    players: tuple[str, ...] = ()
    """If it stands for several, their names. Its observations then hold `Players`, and rewards,
    discounts, values and advantages have a last axis for them.
    """
    needs_mask = False
    """Whether it has learned with masks that its observations do not hold."""
    unbounded_from: ClassVar[float] = math.inf
    """The width of a Box action from which it is taken to have no bounds."""

    rescale = Hyperparameter[bool | None](
        None,
        "Whether to rescale observations and rewards that are far from 1. Unset: yes, but for "
        "your own actor_network.",
        kind=bool,
    )
    standardise = Hyperparameter(
        False, "Whether to bring every observed number to mean 0 and deviation 1.", fixed=True
    )
    anneal_lr = Hyperparameter(False, "Whether step sizes fall linearly to 0 over the budget.")

    if TYPE_CHECKING:
        get_action: Callable[..., Any]
        """For a hand-written loop: actions for a batch of observations."""
        learn: Callable[..., Any]
        """For a hand-written loop: update on a batch or a rollout, and return the loss."""
        test: Callable[..., Any]
        """For a hand-written loop: play greedy episodes, and return their mean score."""
        reset_action_noise: Callable[..., None]
    else:
        get_action, learn, test, reset_action_noise = (_LoopMethod() for _ in range(4))

    @translated
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        *,
        index: int = 0,
        hp_config: Mapping[str, object] | None = None,
        net_config: Mapping[str, object] | None = None,
        actor_network: nn.Module | None = None,
        critic_network: nn.Module | Sequence[nn.Module] | None = None,
        device: str | torch.device = "cpu",
        accelerator: object = None,
        seed: int | None = None,
        normalize_images: bool = True,
        mut: str | None = None,
        wrap: bool = True,
        torch_compiler: str | None = None,
        cudagraphs: bool = False,
        **hyperparameters: object,
    ) -> None:
        refuse_unknown(
            "torch_compiler", [torch_compiler] if torch_compiler else [], _COMPILER_MODES
        )
        self.always_compiles = truth("cudagraphs", cudagraphs) or bool(torch_compiler)
        """Whether `engine="auto"` compiles however short the run: on a GPU, to a CUDA graph."""
        self.ranks = Ranks(accelerator)
        device = device if accelerator is None else _device_of(self.ranks)
        super().__init__(
            index=index,
            hp_config=hp_config,
            device=device,
            accelerator=None,
            seed=seed,
            mut=mut,
            **hyperparameters,
        )
        observation_space = with_words(observation_space)
        self.observation_space, self.action_space = observation_space, action_space
        encoding = Encoding(observation_space, normalize_images, arrange=actor_network is None)
        if origin := _origin_of(actor_network, encoding):
            theirs = origin.encoding
            encoding = Encoding(observation_space, theirs.normalize_images, theirs.arrange)
            if self.rescale is None:
                self._values["rescale"] = origin.hyperparameters["rescale"]
        self.normalize_images = encoding.normalize_images
        if not is_reopening() and not index:
            self._warn_of_costs(encoding)

        if actor_network is None:
            net_config = with_defaults(net_config, self.default_network())
        if block := block_name(net_config):
            net_config = {**(net_config or {}), "encoder_cls": load_block(block)}
        self._builder = Builder(encoding, net_config, actor_network, critic_network, self.rng)
        with weight_limit(), own_randomness(self._seed_key):
            networks = {name: net.to(self.device) for name, net in self.build_networks().items()}
        self._builder.refuse_unused(self.algo)
        self._net_config = self._builder.config_as_data() | (
            {"encoder_cls": block} if block else {}
        )
        del self._builder

        self._make_learner(networks, encoding, own_networks=not encoding.arrange)
        if origin:
            self.learner.normalizer.load_state_dict(origin.normalizer.state_dict())
        self.learner.normalizer.standardise |= self.standardise
        self.reseed_for_rank()
        if not truth("wrap", wrap):
            self.leave()

    def _warn_of_costs(self, encoding: Encoding) -> None:
        if (width := widest_action(self.action_space, self.unbounded_from)) >= _WIDE_ACTION:
            _log.warning(
                "An action's bounds are %.3g apart, and it is explored at that scale. If far "
                "smaller actions matter, narrow them.",
                width,
            )
        encoding.note_costs()

    def _make_learner(
        self, networks: dict[str, nn.Module], encoding: Encoding, own_networks: bool
    ) -> None:
        self._trained = [name for name in networks if not name.endswith("_target")]
        self.learner = learner = Learner(
            networks,
            self.active_phases(),
            self.policy,
            self.batch_type,
            self._values,
            encoding,
            Normalizer(encoding.features),
            self.device,
            own_networks,
            self.sequence_length,
            self.ranks,
        )
        self.scratch: dict[str, object] = {}
        """What a hand-written loop leaves between its calls. It is neither saved nor cloned."""
        for network in self.networks().values():
            vars(network)["_agilerl_origin"] = _Origin(encoding, learner.normalizer, self._values)

    # What a subclass defines, and what it calls in doing so

    @abstractmethod
    def build_networks(self) -> dict[str, nn.Module]:
        """The trained networks by name. Refuse an unsupported action space here."""

    @abstractmethod
    def choose(self, output: Array, mask: Array) -> Array:
        """Greedy actions from a batch of the policy's outputs. `mask` is true where legal."""

    def default_network(self) -> Mapping[str, object]:
        """Settings that lie beneath the user's `net_config`, key by key. It may read the spaces."""
        return {}

    def make_actor(
        self,
        outputs: int,
        *,
        soft: bool = False,
        part: Part | None = None,
        noise_std: float | None = None,
        meaning: str = "",
    ) -> nn.Module:
        """The user's `actor_network`, or else one as `net_config` says.

        A `soft` one's outputs start near zero, and with `noise_std` its head has noisy layers.
        `meaning` explains the outputs to a user whose own network has the wrong number.
        """
        noisy = {} if noise_std is None else {"noisy": True, "noise_std": noise_std}
        return self._builder.of(part).actor(outputs, meaning, soft, **noisy)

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

    def build_with_memory(self) -> None:
        """Before the first network: they get LSTMs if `recurrent` is true here or in net_config."""
        self._values["recurrent"] |= self._builder.config.get("recurrent") is True
        self._builder.remembers = self._values["recurrent"]

    def active_phases(self) -> tuple[Phase, ...]:
        """Override it where a fixed hyperparameter chooses between losses."""
        return self.phases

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
    def first_action(self) -> int:
        """Where a Discrete action space starts. Networks and losses count actions from 0."""
        return int(self.action_space.start) if isinstance(self.action_space, spaces.Discrete) else 0

    @property
    def sequence_length(self) -> int:
        """Transitions in one row of a batch."""
        return 1

    @property
    def reward_shape(self) -> tuple[int, ...]:
        """Empty also for `players` who learn from one reward, the environment's."""
        return (len(self.players),) if self.players else ()

    def structure(self) -> dict[str, object]:
        """What members must have in common to run one program, each under its name for users."""
        return {
            "algorithm": type(self),
            "device": self.device,
            "kind of actor_network": self.learner.own_networks,
            "normalize_images": self.normalize_images,
            "set of networks": self._trained,
            "sharing of encoders": self.learner.wiring,
            "max_seq_len": self.sequence_length,
            "size of memory": self.state_size,
        }

    # Acting

    def act(
        self, observation: Any, action_mask: object = ..., *, deterministic: bool = True
    ) -> Any:
        """One that has learned with masks needs one. `action_mask=None` allows every action.

        Unless it is `deterministic`, the action is drawn with `rng`.
        """
        if action_mask is ...:
            action_mask = in_observation(observation, mask_width(self.action_space))
            if action_mask is None and self.needs_mask:
                raise UsageError(NEEDS_A_MASK)
        inputs, mask = self.read_inputs(observation, action_mask)
        if not all_finite(inputs):
            raise UsageError("The observation holds NaN or infinity, so no action follows from it.")
        if len(mask) != 1:
            raise UsageError("`act` takes one observation. For a batch, use `get_action`.")
        choose = self._act if truth("deterministic", deterministic) else self._sample
        return env_value(self.action_space, choose(inputs, mask)[0])

    def _sample(self, inputs: Tensors, mask: Array) -> Array:
        def policy(**more: Tensor) -> Tensor:
            return torch.from_numpy(infer(self.learner, inputs | more))

        draws = Draws.of(self.rng, len(mask))
        flat, _ = self.sampled_step(
            policy, torch.from_numpy(mask), torch.zeros(len(mask), 0), draws
        )
        return Distribution(self.action_space).to_env(flat.numpy())

    def _act(self, inputs: Tensors, mask: Array) -> Array:
        return self.choose(infer(self.learner, inputs), mask)

    def greedy_policy(self, forward: Forward) -> ActionFunction:
        """Acts in a `VecEnv` for any members like this one."""
        return lambda owners, obs, mask, starts: self.choose(forward(owners, obs), mask)

    @property
    def state_size(self) -> int:
        """Of the recurrent state that acting carries from step to step."""
        return 0

    def greedy_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """`act` on tensors alone, for export. `policy` takes any inputs beside the observation.

        Returns flat actions, with choices counted from 0 and Boxes not yet cut at their bounds,
        and the next state.
        """
        if not isinstance(self.action_space, spaces.Discrete):
            raise UsageError("only its own `choose` knows how outputs become actions")
        if (values := policy()).shape[1:] != mask.shape[1:]:
            raise UsageError(
                "its policy does not give one value for each action. Give it a `policy` that does"
            )
        values = torch.where(values.isnan(), -torch.inf, values).clamp(min=-1e38)
        return torch.where(mask, values, -torch.inf).argmax(1, keepdim=True), state

    def sampled_step(
        self, policy: Callable[..., Tensor], mask: Tensor, state: Tensor, draws: Draws
    ) -> tuple[Tensor, Tensor]:
        """The same for `act(deterministic=False)`."""
        raise UsageError(f"{self.algo} has no way to draw an action. Leave deterministic out.")

    def preprocess_observation(self, observation: object) -> Observation:
        """One observation or several, as the batch that the networks take."""
        raw = {path: x.to(self.device) for path, x in self.encoding.batch(observation).items()}
        return self.encoding(raw, self.learner.statistics()["observation_scales"])

    def read_inputs(self, observation: object, action_mask: object) -> tuple[Tensors, Array]:
        """A user's observations as a flat table, and their masks."""
        raw = self.encoding.batch(observation)
        self.encoding.refuse_unknown_categories(raw)
        inputs = {f"obs{path}": value for path, value in raw.items()}
        shape = len(next(iter(raw.values()))), mask_width(self.action_space)
        if action_mask is None:
            action_mask = in_observation(observation, shape[1])
        if action_mask is None:
            return inputs, np.ones(shape, bool)
        if not shape[1]:
            raise UsageError(f"The action space {self.action_space} has nothing to mask.")
        if isinstance(action_mask, Tensor):
            action_mask = action_mask.cpu().numpy()
        mask = flat_mask(self.action_space, action_mask)
        if mask.shape not in (shape, shape[1:]):
            raise UsageError(f"action_mask has shape {mask.shape}, not {shape}.")
        mask = np.broadcast_to(mask, shape).copy()
        if not self.leaves_a_choice(mask):
            raise UsageError("action_mask leaves no legal action. A 1 marks a legal one.")
        return inputs, mask

    def leaves_a_choice(self, mask: Array) -> bool:
        return bool(mask.any(axis=-1).all())

    def note_masks(self, restricted: bool) -> None:
        """Tell it whether masks have forbidden any action. A team's are in its observations."""
        if restricted and not self.players:
            self.needs_mask = not key_in_space(self.observation_space, self.action_space)

    # Networks and state

    @property
    def updates(self) -> int:
        """Gradient steps so far."""
        return self.learner.updates

    @property
    def progress(self) -> float:
        """The share of the budget that is spent, for `anneal_lr`. A run sets it."""
        return self.learner.progress

    @progress.setter
    def progress(self, share: float) -> None:
        self.learner.progress = number("progress", share, 0, 1)

    def annealed(self) -> dict[str, float]:
        """The step sizes in force, if they are annealed."""
        return self.learner.step_sizes() if self.anneal_lr else {}

    @property
    def encoding(self) -> Encoding:
        return self.learner.encoding

    def networks(self) -> dict[str, nn.Module]:
        return {name: self.learner.networks[name] for name in self._trained}

    def is_finite(self) -> bool:
        return self.learner.is_finite()

    def gradient_sizes(self) -> dict[str, Tensors]:
        return self.learner.gradient_sizes()

    def network(self, name: str) -> nn.Module:
        """A trained network or a target, as a module that can be called on its own."""
        networks = self.learner.networks
        if name not in self.learner.wiring.encoder_sharers:
            return networks[name]
        actor = networks["actor_target" if name.endswith("_target") else "actor"]
        return SharedEncoderView(actor, networks[name])  # type: ignore[arg-type]

    if not TYPE_CHECKING:  # so that a type checker still reports a misspelt attribute

        def __getattr__(self, name: str) -> nn.Module:
            if "learner" not in vars(self) or name not in self.learner.networks:
                return super().__getattr__(name)
            return self.network(name)

        def __setattr__(self, name: str, value: object) -> None:
            if "learner" in vars(self) and name in self.learner.networks:
                raise UsageError(
                    f"`{name}` cannot be replaced. Load weights into it, or pass actor_network."
                )
            super().__setattr__(name, value)

    def __setstate__(self, attributes: dict[str, object]) -> None:
        vars(self).update(attributes)
        self.learner.follow_mutations()

    def __deepcopy__(self, memo: object) -> Self:
        return self.clone()

    @property
    def accelerator(self) -> Any:
        """With one, each update averages the gradients of all its processes."""
        return self.ranks.accelerator

    def join(self, ranks: Ranks) -> None:
        """As if it had been built with their accelerator."""
        self.ranks, self.device = ranks, resolve_device(_device_of(ranks))
        self.load_state_dict(self.state_dict())

    def leave(self) -> None:
        self.ranks = self.learner.ranks = copy.copy(self.ranks)
        self.ranks.index, self.ranks.count = 0, 1

    def reseed_for_rank(self) -> None:
        """Make each process's copy draw other random numbers than the main one's."""
        if not self.ranks.is_main:
            self.rng = np.random.default_rng([int(self.rng.integers(2**63)), self.ranks.index])

    def state_dict(self) -> State:
        own = {
            "observation_space": space_state(self.observation_space),
            "action_space": space_state(self.action_space),
            "normalize_images": self.normalize_images,
            "strict": self.encoding.strict,
            "net_config": copy.deepcopy(self._net_config),
            "own_networks": self.learner.own_networks,
            "masked": self.needs_mask,
        }
        return super().state_dict() | own | self.learner.state_dict()

    def load_state_dict(self, state: State) -> None:
        self._check_kind(state)
        observed, actions = (restore_space(state[k]) for k in ("observation_space", "action_space"))
        encoding = Encoding(observed, state["normalize_images"], not state["own_networks"])
        encoding.strict = state.get("strict", False)
        if (encoding.signature, actions) != (signature(self.observation_space), self.action_space):
            raise UsageError(
                f"The saved agent has observations {observed} and actions {actions}, but this "
                f"one has {self.observation_space} and {self.action_space}."
            )
        networks = {
            name: restore_network(name, saved, self.learner.networks.get(name)).to(self.device)
            for name, saved in state["networks"].items()
        }
        super().load_state_dict(state)
        self.normalize_images, self._net_config = state["normalize_images"], state["net_config"]
        self.needs_mask = bool(state.get("masked"))
        self._make_learner(networks, encoding, state["own_networks"])
        self.learner.load_state_dict(state)

    @classmethod
    def network_roles(cls, hyperparameters: Mapping[str, object]) -> dict[str, str]:
        """What each network gives. Another algorithm may start from those that it has alike."""
        return {}

    @staticmethod
    def role_of(network: str) -> str:
        """Its key in `network_roles`."""
        return network.removesuffix("_target")

    def start_from(self, state: State, source: type["RLAlgorithm"]) -> None:
        """Take the networks and statistics of a saved `source`. All else stays its own."""
        names, present = usable_networks(self, state, source), self.learner.networks
        others = {} if source.algo == self.algo else present
        networks = {k: v for k, v in others.items() if k.removesuffix("_target") not in names}
        for name in (name for name in names if name in present):
            restored = restore_network(name, state["networks"][name], present[name])
            networks[name] = restored.to(self.device)
        self.normalize_images, self._net_config = state["normalize_images"], state["net_config"]
        encoding = Encoding(self.observation_space, self.normalize_images, self.encoding.arrange)
        ordered = {name: networks[name] for name in present if name in networks}
        self._make_learner(ordered, encoding, state["own_networks"])
        if source.algo == self.algo:
            self.learner.load_state_dict(state | {"progress": 0.0})
        self.learner.normalizer.load_state_dict(state["scales"])
        self.needs_mask = bool(state.get("masked"))

    def take_from(self, other: Self, networks: Collection[str], leaves: Collection[str]) -> None:
        """Copy some networks of a member like it, and the statistics of the leaves they read."""
        own, theirs = self.state_dict(), other.state_dict()
        for part in ("networks", "moments"):
            for key, value in theirs[part].items():
                name = key.partition("/")[2] if part == "moments" else key.removesuffix("_target")
                own[part][key] = value if name in networks else own[part][key]
        self.load_state_dict(own)
        widths = {path: leaf.features for path, leaf in self.encoding.leaves.items()}
        features = np.repeat([path in leaves for path in widths], list(widths.values()))
        self.learner.normalizer.take_features(other.learner.normalizer, features)

    def blank(self) -> Self:
        """Attributes that a subclass or a script has added come along."""
        twin, containers = object.__new__(type(self)), (list, dict, set, np.ndarray)
        own = {k: copy.copy(v) if isinstance(v, containers) else v for k, v in vars(self).items()}
        vars(twin).update(own, rng=np.random.default_rng(0))
        return twin

    @classmethod
    def blank_for(cls, state: State, device: str | torch.device, **objects: object) -> Self:
        observed, actions = (restore_space(state[k]) for k in ("observation_space", "action_space"))
        specs = declared(cls)
        fixed = {k: v for k, v in saved_values(cls, state).items() if specs[k].fixed}
        if block := block_name(state["net_config"]):
            objects["encoder_cls"] = block
        options = objects_for(state["networks"], state["net_config"], objects)
        return cls(observed, actions, device=device, seed=0, **fixed, **options)


def all_finite(inputs: Tensors) -> bool:
    return all(np.isfinite(x.numpy(force=True)).all() for x in inputs.values())


def _origin_of(network: object, encoding: Encoding) -> _Origin | None:
    """If it comes from an agent whose observations are like these."""
    origin = vars(network).get("_agilerl_origin") if isinstance(network, nn.Module) else None
    return origin if origin and origin.encoding.signature == encoding.signature else None


def _device_of(ranks: Ranks) -> str | torch.device:
    return "cpu" if ranks.accelerator.device.type == "cpu" else ranks.accelerator.device
