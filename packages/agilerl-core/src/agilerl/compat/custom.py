"""The base of an algorithm that is written as AgileRL's are, with its own `learn` and optimisers.

It is cloned, mutated, saved and loaded like any other, but it does not run on the engine.
"""

import copy
import dataclasses
import functools
import inspect
import numbers
import weakref
from abc import abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Self, TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from agilerl.algorithms import agent
from agilerl.algorithms.base import EvolvableAlgorithm
from agilerl.compat.optimizers import NetworkGroup, OptimizerWrapper
from agilerl.compat.spaces import encoded, get_output_size_from_space
from agilerl.envs.encoding import Encoding
from agilerl.envs.spaces import Space, env_value, restore_space, space_state
from agilerl.errors import UsageError
from agilerl.hpo.ranges import HyperparameterConfig, RLParameter
from agilerl.modules.base import Change, EvolvableModule, Inputs
from agilerl.networks.custom import architectures
from agilerl.networks.state import copies, network_state, restore_network
from agilerl.plugins.translation import translate, translated
from agilerl.protocols import Range, State

_Kind = TypeVar("_Kind")
_NOT_SAVED = {"algo", "accelerator", "torch_compiler"}


class _Group(NamedTuple):
    """By the names of the agent's attributes."""

    shared: list[str]
    is_policy: bool


class CustomAlgorithm(EvolvableAlgorithm):
    """A subclass's constructor sets its hyperparameters, networks and `OptimizerWrapper`s as
    attributes, and calls `register_network_group` for each trained network.

    A checkpoint holds those, and every other attribute that is made of numbers, text, arrays,
    tensors, lists and dicts.
    """

    accelerator = torch_compiler = None
    _arguments: tuple[State, list[str]]
    """What the constructor was given, as far as that is data, and the names of the rest."""

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        cls.algo = vars(cls).get("algo", cls.__name__)

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        self = super().__new__(cls)
        signature = inspect.signature(cls.__init__)
        given = dict(zip(list(signature.parameters)[1:], args, strict=False)) | kwargs
        for name in ("observation_space", "action_space", "hp_config", "device"):
            given.pop(name, None)
        data = {name: copy.deepcopy(value) for name, value in given.items() if _is_data(value)}
        self._arguments = data, sorted(given.keys() - data.keys())
        return self

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        index: int = 0,
        hp_config: Mapping[str, object] | None = None,
        device: str | torch.device = "cpu",
        accelerator: None = None,
        torch_compiler: None = None,
        normalize_images: bool = True,
        name: str | None = None,
    ) -> None:
        given = {"accelerator": accelerator, "torch_compiler": torch_compiler}
        translate(CustomAlgorithm, "__init__", given)
        self._groups: dict[str, _Group] = {}
        self._hooks: list[Callable[[], object]] = []
        super().__init__(index=index, hp_config=hp_config, device=device)
        vars(self)["algo"] = name or self.algo
        self.observation_space, self.action_space = observation_space, action_space
        self.normalize_images = normalize_images
        self.action_dim = get_output_size_from_space(action_space)
        self._encoding = Encoding(observation_space, normalize_images)

    # What a subclass defines, and what it calls in doing so

    if TYPE_CHECKING:
        get_action: Callable[..., object]
        learn: Callable[..., object]
        test: Callable[..., float]
    else:

        @abstractmethod
        def get_action(self, obs: object) -> object:
            """An action for each of a batch of observations."""

        @abstractmethod
        def learn(self, experiences: object) -> object:
            """Take one update, and return its loss."""

        @abstractmethod
        def test(self, env: object, swap_channels: bool, max_steps: int | None, loop: int) -> float:
            """Append the mean return of `loop` episodes to `fitness`, and return it."""

    def register_network_group(self, group: NetworkGroup) -> None:
        shared = list(map(self._name_of, group.shared_networks))
        self._groups[self._name_of(group.eval_network)] = _Group(shared, group.policy)
        self._connect()

    def register_mutation_hook(self, hook: Callable[[], object]) -> None:
        """`hook` is a method, which is called whenever the networks have been changed or copied."""
        self._hooks.append(hook)

    def mutation_hook(self) -> None:
        for hook in self._hooks:
            hook()

    def preprocess_observation(self, observation: object) -> Inputs:
        """A batch of floats on its device, with choices one-hot and images from 0 to 1."""
        return encoded(self._encoding, observation, self.device)

    def get_policy(self) -> nn.Module:
        for name, group in self._groups.items():
            if group.is_policy:
                return getattr(self, name)
        raise UsageError(f"{self.algo} has registered no NetworkGroup with policy=True.")

    def get_lr_names(self) -> list[str]:
        return [own.lr_name for own in self._of_type(OptimizerWrapper).values() if own.lr_name]

    @translated
    def reinit_optimizers(self) -> None:
        self._connect()
        for wrapper in self._of_type(OptimizerWrapper).values():
            wrapper.optimizer.state.clear()

    def wrap_models(self) -> None:
        """It has no accelerator, so there is nothing to wrap."""

    unwrap_models = wrap_models

    # Keeping networks, targets and optimisers together

    def __setattr__(self, name: str, value: object) -> None:
        if isinstance(value, OptimizerWrapper):
            value.network_names = value.network_names or list(map(self._name_of, value.networks))
            value.lr_name = value.lr_name or self._lr_name(value)
        elif isinstance(value, float):
            for wrapper in self._of_type(OptimizerWrapper).values():
                if wrapper.lr_name == name:
                    wrapper.set_lr(value)
        super().__setattr__(name, value)

    def _of_type(self, kind: type[_Kind]) -> dict[str, _Kind]:
        return {name: value for name, value in vars(self).items() if isinstance(value, kind)}

    def _name_of(self, network: nn.Module) -> str:
        for name, value in vars(self).items():
            if value is network:
                return name
        raise UsageError(f"Make the {type(network).__name__} an attribute of the agent first.")

    def _lr_name(self, wrapper: OptimizerWrapper) -> str | None:
        """The attribute that holds its rate. Among equal ones, that named after its network."""
        rates = (name for name in vars(self) if "lr" in name.split("_") or "learning_rate" in name)
        names = [name for name in rates if getattr(self, name) == wrapper.lr]
        if len(names) > 1:
            words = {word for network in wrapper.network_names for word in network.split("_")}
            if len(own := [name for name in names if words & set(name.split("_"))]) != 1:
                raise UsageError(f"Give the OptimizerWrapper an lr_name: one of {names}.")
            return own[0]
        return names[0] if names else None

    def _connect(self) -> None:
        for wrapper in self._of_type(OptimizerWrapper).values():
            wrapper.follow([getattr(self, name) for name in wrapper.network_names])
        for name in self._groups:
            for path, part in getattr(self, name).named_modules():
                if isinstance(part, EvolvableModule):
                    part.listener = functools.partial(_follow, weakref.ref(self), name, path)

    def _follow(self, name: str, path: str, change: Change) -> None:
        for shared in self._groups[name].shared:
            getattr(getattr(self, shared).get_submodule(path), change.method)(**change.arguments)
        self._connect()
        self.mutation_hook()

    # As a member of a population

    @property
    def hp_config(self) -> HyperparameterConfig:
        return self._hp_config

    @hp_config.setter
    def hp_config(self, ranges: Mapping[str, object]) -> None:
        self._hp_config = HyperparameterConfig(**ranges)  # type: ignore[arg-type]

    def hyperparameters(self) -> dict[str, object]:
        """Those that are searched, and the constructor's numbers that it has kept."""
        names = [*self.search_space(), *inspect.signature(type(self).__init__).parameters]
        values = {name: vars(self).get(name) for name in names if name != "index"}
        return {k: v for k, v in values.items() if k in self.hp_config or _is_number(v)}

    def search_space(self) -> dict[str, Range]:
        """An attribute that is a whole number stays one."""
        if missing := sorted(self.hp_config.keys() - vars(self).keys()):
            raise UsageError(f"hp_config has {missing[0]}, which is no attribute of {self.algo}.")
        return {
            name: dataclasses.replace(values, dtype=int)
            if isinstance(values, RLParameter) and isinstance(getattr(self, name), int)
            else values
            for name, values in self.hp_config.items()
        }

    def networks(self) -> dict[str, nn.Module]:
        self.get_policy()
        self._connect()  # in case the script has replaced one
        return {name: getattr(self, name) for name in self._groups}

    @property
    def updates(self) -> int:
        return max((own.steps for own in self._of_type(OptimizerWrapper).values()), default=0)

    def is_finite(self) -> bool:
        return all(p.isfinite().all() for net in self.networks().values() for p in net.parameters())

    @translated
    def set_training_mode(self, flag: bool) -> None:
        self.training = flag
        self.get_policy().train(flag)

    def act(self, observation: object) -> object:
        was_training = self.training
        self.set_training_mode(False)
        try:
            with torch.no_grad():
                result = self.get_action(observation)
        finally:
            self.set_training_mode(was_training)
        actions = np.asarray(result[0] if isinstance(result, tuple) else result)
        return env_value(self.action_space, actions.reshape(self.action_space.shape or ()))

    def blank(self) -> Self:
        # A tensor that belongs to a graph, such as the latest loss, cannot be copied with it.
        results = (x for x in self._of_type(Tensor).values() if not x.is_leaf)
        return copy.deepcopy(self, {id(x): x.detach().clone() for x in results})

    def __setstate__(self, attributes: dict[str, object]) -> None:
        vars(self).update(attributes)
        self._connect()

    # Saving

    def state_dict(self) -> State:
        state = super().state_dict() | {"algo": type(self).algo, "hyperparameters": {}}
        public = {k: v for k, v in vars(self).items() if k[0] != "_" and k not in _NOT_SAVED}
        optimizers = self._of_type(OptimizerWrapper) | self._of_type(torch.optim.Optimizer)
        return state | {
            "observation_space": space_state(self.observation_space),
            "action_space": space_state(self.action_space),
            "arguments": copy.deepcopy(list(self._arguments)),
            "attributes": {
                k: _copied(v) for k, v in public.items() if k not in state and _is_data(v)
            },
            "networks": {name: network_state(getattr(self, name)) for name in self._registered()},
            "modules": {
                name: copies(module.state_dict())
                for name, module in self._of_type(nn.Module).items()
                if name not in self._registered()
            },
            "optimizers": {name: _optimizer_state(own) for name, own in optimizers.items()},
        }

    def _registered(self) -> list[str]:
        return [name for own, group in self._groups.items() for name in (own, *group.shared)]

    def load_state_dict(self, state: State) -> None:
        super().load_state_dict(state)
        for name, saved in state["networks"].items():
            if architectures(present := getattr(self, name)) == saved["init"]:
                present.load_state_dict(saved["tensors"])  # so that shared parts stay shared
            else:
                setattr(self, name, restore_network(name, saved, present).to(self.device))
        self._connect()
        for name, tensors in state["modules"].items():
            getattr(self, name).load_state_dict(tensors)
        for name, value in state["attributes"].items():
            self._restore(name, _copied(value))
        for name, saved in state["optimizers"].items():
            optimizer = getattr(self, name)
            by_index = {int(index): own for index, own in copy.deepcopy(saved["state"]).items()}
            optimizer.load_state_dict({"state": by_index, "param_groups": saved["param_groups"]})
            if isinstance(optimizer, OptimizerWrapper):
                optimizer.steps = saved["steps"]
        self.mutation_hook()

    def _restore(self, name: str, value: object) -> None:
        present = vars(self).get(name)
        if isinstance(value, Tensor) and isinstance(present, Tensor) and present.requires_grad:
            present.data = value.to(present.device)  # an optimiser may hold it
        elif isinstance(value, Tensor):
            setattr(self, name, value.to(present.device if isinstance(present, Tensor) else "cpu"))
        elif isinstance(value, list) and isinstance(present, tuple):
            setattr(self, name, tuple(value))
        else:
            setattr(self, name, value)

    @classmethod
    def blank_for(cls, state: State, device: str | torch.device, **objects: object) -> Self:
        data, others = state["arguments"]
        if missing := [name for name in others if name not in objects]:
            raise UsageError(f"This agent's {missing[0]} is not stored as data. Pass it again.")
        options = {
            name: restore_space(state[name]) for name in ("observation_space", "action_space")
        }
        takes_device = "device" in inspect.signature(cls.__init__).parameters
        return cls(**options | data | objects | ({"device": device} if takes_device else {}))

    @classmethod
    def _custom_actor(cls) -> str:
        return cls.__name__


RLAlgorithm = CustomAlgorithm
# Scripts ask whether a built-in agent is one.
RLAlgorithm.register(agent.RLAlgorithm)  # type: ignore[type-abstract]


def is_custom(member: object) -> TypeGuard[CustomAlgorithm]:
    return CustomAlgorithm in type(member).__mro__


def _follow(owner: weakref.ref[CustomAlgorithm], name: str, path: str, change: Change) -> None:
    if (member := owner()) is not None:
        member._follow(name, path, change)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_data(value: object) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_data, value))
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_data(entry) for key, entry in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return isinstance(value, bool | int | float | str | Tensor | None)


def _copied(value: object) -> object:
    if isinstance(value, dict):
        return {key: _copied(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_copied, value))
    return value.detach().clone() if isinstance(value, Tensor) else copy.copy(value)


def _optimizer_state(optimizer: OptimizerWrapper | torch.optim.Optimizer) -> State:
    steps = optimizer.steps if isinstance(optimizer, OptimizerWrapper) else 0
    return copy.deepcopy(optimizer.state_dict()) | {"steps": steps}
