"""What every member of a population has: an identity, hyperparameters and one explicit state."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import nn

from agilerl import storage
from agilerl.algorithms.hyperparameter import by_own_names, declared, saved_values
from agilerl.data.replay import refuse_beyond_memory
from agilerl.devices import release_memory, resolve_device
from agilerl.errors import UsageError, integer, refuse_unbuilt
from agilerl.hpo.ranges import HyperparameterConfig, range_state, restore_range
from agilerl.plugins.registry import registry
from agilerl.plugins.translation import HasAgileRLMembers, translated
from agilerl.protocols import Range, State
from agilerl.redaction import holds_secrets
from agilerl.reopening import reopening

_RECORDS = ("index", "mut", "lineage", "fitness", "scores", "steps", "training")


class EvolvableAlgorithm(HasAgileRLMembers, ABC):
    """Subclasses declare `Hyperparameter` attributes, and add their networks to the state."""

    algo: ClassVar[str]
    """The name under which a plugin registers the class. Saved agents refer to it."""
    schedule: ClassVar[tuple[int, int]] = (400_000, 2_000)
    """By default, a run's steps in all, and each member's in a generation."""
    init_hp_keywords: ClassVar[Mapping[str, str]] = {}
    """Keys of `INIT_HP`, in lower case, that are not hyperparameters, and the keyword of each.
    `keyword.entry` is one entry of a mapping.
    """
    exploration_hyperparameters: ClassVar[tuple[str, ...]] = ()
    """Those that matter only when collecting experience, and so are not searched offline."""
    try_first: ClassVar[tuple[str, ...]] = ()
    """Those whose best values differ so much by task that a leader's are challenged at once."""
    prefers_halving: ClassVar[bool] = False
    """Whether successive halving reaches a target sooner than a tournament does."""

    def __init__(
        self,
        *,
        index: int = 0,
        hp_config: Mapping[str, object] | None = None,
        device: str | torch.device = "cpu",
        accelerator: None = None,
        seed: int | None = None,
        mut: str | None = None,
        **hyperparameters: object,
    ) -> None:
        refuse_unbuilt(accelerator=accelerator)
        fields, hyperparameters = declared(type(self)), by_own_names(type(self), hyperparameters)
        self._values: dict[str, Any] = {}
        for name, field in fields.items():
            setattr(self, name, hyperparameters.get(name, field.default))
        if hp_config is None:
            hp_config = {name: field.search for name, field in fields.items() if field.search}
        self.hp_config = hp_config
        self.index, self.mut, self.device = index, mut, resolve_device(device)
        seed = int(torch.randint(2**31, ())) if seed is None else integer("seed", seed, low=0)
        self._seed_key = [seed, integer("index", index, low=0)]
        self.rng = np.random.default_rng(self._seed_key)
        self.lineage: dict[str, Any] = {"parent": None, "mutation": None}
        self.fitness: list[float] = []
        self.scores: list[float] = []
        self.steps = [0]
        self.training = True

    @property
    def hp_config(self) -> HyperparameterConfig:
        return self._hp_config

    @hp_config.setter
    def hp_config(self, ranges: Mapping[str, object]) -> None:
        fields, ranges = declared(type(self)), by_own_names(type(self), ranges)
        checked = {name: fields[name].check_range(value) for name, value in ranges.items()}
        self._hp_config = HyperparameterConfig(**checked)

    def hyperparameters(self) -> dict[str, Any]:
        """A copy of their present values, by name."""
        return copy.deepcopy(self._values)

    def search_space(self) -> dict[str, Range]:
        return dict(self.hp_config)

    def effects(self) -> dict[str, tuple[str, bool]]:
        """Each hyperparameter's `Wide.effect`, and whether a larger value means more of it."""
        return {
            name: (spec.wide.effect, spec.wide.rises == ((spec.default or 0) >= 0))
            for name, spec in declared(type(self)).items()
            if spec.wide
        }

    @translated
    def set_training_mode(self, flag: bool) -> None:
        """False stops exploration."""
        self.training = flag

    @abstractmethod
    def act(self, observation: Any) -> Any:
        """The greedy action for one observation, ready for the environment."""

    @abstractmethod
    def networks(self) -> dict[str, nn.Module]:
        """The trained networks, without their targets."""

    @abstractmethod
    def is_finite(self) -> bool:
        """False once training has diverged."""

    @abstractmethod
    def blank(self) -> Self:
        """A new agent into which this one's state can be loaded."""

    @classmethod
    @abstractmethod
    def blank_for(cls, state: State, device: str | torch.device, **objects: object) -> Self:
        """The same for a saved state. `objects` are what could not be stored as data."""

    def state_dict(self) -> State:
        """A copy of everything that makes this agent what it is."""
        return {
            "algo": self.algo,
            "plugin": registry().provider("algorithm", self.algo),
            **({"acts_as": own} if (own := self._custom_actor()) else {}),
            "hyperparameters": self.hyperparameters(),
            "search": {name: range_state(value) for name, value in self.hp_config.items()},
            "rng": self.rng.bit_generator.state,
            **{name: copy.copy(getattr(self, name)) for name in _RECORDS},
        }

    def load_state_dict(self, state: State) -> None:
        """Take back what `state_dict` gave."""
        self._check_kind(state)
        defaults = {name: field.default for name, field in declared(type(self)).items()}
        for name, value in (defaults | saved_values(type(self), state)).items():
            self._values[name] = getattr(type(self), name).check(value)
        self.hp_config = {name: restore_range(value) for name, value in state["search"].items()}
        self.rng.bit_generator.state = state["rng"]
        for name in _RECORDS:
            setattr(self, name, copy.copy(state[name]))

    @translated
    def clone(self, index: int | None = None, wrap: bool = True) -> Self:
        """A copy that shares nothing. Under a new index, it draws other random numbers.

        Without `wrap`, it does not learn with its accelerator's other processes.
        """
        twin = self.blank()
        twin.load_state_dict(self.state_dict())
        if index is not None and index != self.index:
            twin.index, twin.lineage = index, {"parent": self.index, "mutation": None}
            twin.rng = np.random.default_rng([int(twin.rng.integers(2**63)), index])
        if not wrap:
            twin.leave()
        return twin

    def leave(self) -> None:
        """Stop learning together with any other processes."""

    def save_checkpoint(self, path: storage.PathLike) -> None:
        """Write its whole state, for `load` or `load_checkpoint`."""
        self.write_state(self.state_dict(), path)

    @staticmethod
    def write_state(state: State, path: storage.PathLike) -> None:
        # An encoder's settings may have a secret, which loading needs.
        storage.save(path, "agent", state, private=holds_secrets(state.get("net_config")))

    def load_checkpoint(self, path: storage.PathLike) -> None:
        """Replace its state by a saved agent's of the same algorithm."""
        with storage.interpreting(path):
            self.load_state_dict(storage.read(path, "agent"))

    @classmethod
    def load(
        cls, path: storage.PathLike, device: str | torch.device = "cpu", **objects: object
    ) -> Self:
        """Read a saved agent. Your own `actor_network`, `critic_network` or `encoder_cls` is
        passed again.
        """
        state, kind = storage.read(path, "agent"), cls
        with storage.interpreting(path), reopening():
            if not hasattr(cls, "algo"):
                registry().require("algorithm", state["algo"], state.get("plugin"))
                kind = registry().load("algorithm", state["algo"])
            kind._check_kind(state)
            if (own := state.get("acts_as")) and not kind._custom_actor():
                raise UsageError(
                    f"The saved agent is a {own}, which acts in its own way. Read it with "
                    f"{own}.load, or register that class in a plugin."
                )
            agent = kind.blank_for(state, device, **objects)
            agent.load_state_dict(state)
        return agent

    @classmethod
    def _custom_actor(cls) -> str | None:
        """The name of any subclass that changes how it acts, but keeps its base's `algo`."""
        below = itertools.takewhile(lambda kind: "algo" not in vars(kind), cls.__mro__)
        return next((k.__name__ for k in below if {"act", "choose", "policy"} & set(vars(k))), None)

    @classmethod
    def _check_kind(cls, state: State) -> None:
        if state["algo"] != cls.algo:
            raise UsageError(f"The saved agent is a {state['algo']}, not a {cls.algo}.")

    @classmethod
    def population(
        cls,
        size: int,
        *arguments: Any,
        wrapper_cls: Callable[..., Self] | None = None,
        wrapper_kwargs: Mapping[str, object] | None = None,
        **options: Any,
    ) -> list[Self]:
        """`size` agents with the constructor's arguments, each with weights of its own."""
        if wrapper_kwargs and wrapper_cls is None:
            raise UsageError("wrapper_kwargs were given, but no wrapper.")
        size, agents = integer("size", size), [cls(*arguments, index=0, **options)]
        own = sum(p.nbytes for net in agents[0].networks().values() for p in net.parameters())
        what, advice = f"A population of {size:,} such agents", "Use fewer, or smaller networks."
        refuse_beyond_memory(what, 3 * own * size, advice, agents[0].device)  # with Adam's moments
        agents += [cls(*arguments, index=i, **options) for i in range(1, size)]
        return [wrapper_cls(a, **wrapper_kwargs or {}) for a in agents] if wrapper_cls else agents

    def clean_up(self) -> None:
        """Hand cached GPU memory back. An agent holds nothing else that needs releasing."""
        release_memory(self.device)
