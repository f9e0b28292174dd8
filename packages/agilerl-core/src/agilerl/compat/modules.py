"""Modules that are written as AgileRL's are: a mutation sets attributes, and then all is rebuilt.

The functions of `self` are members that `refusals.MEMBERS` lends to every `EvolvableModule`.
"""

import copy
import enum
import functools
import inspect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from agilerl.envs.randomness import own_randomness
from agilerl.errors import UsageError
from agilerl.modules.base import EvolvableModule, Keywords, find_mutations, mutation
from agilerl.modules.init import seed_or_draw
from agilerl.modules.layers import activation_name
from agilerl.plugins.translation import UnsupportedMemberError, translated
from agilerl.protocols import State

_Module = TypeVar("_Module", bound=nn.Module)
_Layer = TypeVar("_Layer", bound=nn.Linear | nn.Conv2d)
_Mutation = Callable[..., Keywords | None]


class MutationType(enum.Enum):
    """`@mutation(MutationType.NODE)` marks a method after which `recreate_network` is called."""

    LAYER = "layer"
    NODE = "node"
    ACTIVATION = "activation"

    def mark(self, method: Callable[..., object], options: Mapping[str, object]) -> _Mutation:
        """Its draws are seeded, so that a target network can repeat it."""
        signature = inspect.signature(method)

        @functools.wraps(method)
        def repeatable(
            module: EvolvableModule, *args: object, seed: int | None = None, **kwargs: object
        ) -> Keywords:
            given = list(signature.bind(module, *args, **kwargs).arguments.items())[1:]
            seed, device = seed_or_draw(seed), _device(module)
            with own_randomness([seed]):
                vars(module)["rng"] = np.random.default_rng(seed)
                method(module, *args, **kwargs)
                recreate = getattr(module, "recreate_network")  # noqa: B009
                wanted = inspect.signature(recreate).parameters
                recreate(**{name: value for name, value in options.items() if name in wanted})
            module.to(device)
            return dict(given, seed=seed)

        return mutation(self.value)(repeatable)


class ModuleDict(EvolvableModule, nn.ModuleDict):
    """Networks by name, each with its own mutations."""

    is_container = True

    def __init__(
        self, modules: Mapping[str, nn.Module] | None = None, device: str | torch.device = "cpu"
    ) -> None:
        super().__init__(device)
        self.update(modules or {})
        self.to(device)


class DummyEvolvable(EvolvableModule):
    """Any module, where an evolvable one is expected."""

    is_container = True

    def __init__(
        self,
        device: str | torch.device,
        module: nn.Module | None = None,
        module_fn: Callable[..., nn.Module] | None = None,
        module_kwargs: Mapping[str, object] | None = None,
    ) -> None:
        super().__init__(device)
        if module is None and module_fn is not None:
            module = module_fn(**module_kwargs or {})
        if not isinstance(module, nn.Module):
            raise UsageError("Give DummyEvolvable a device, and then a module or a module_fn.")
        self.module = module.to(device)

    def forward(self, x: object, *more: object) -> object:
        return self.module(x, *more)


class GumbelSoftmax(nn.Module):
    """A random, differentiable and nearly one-hot choice among the last axis's logits."""

    @staticmethod
    def gumbel_softmax(logits: Tensor, tau: float = 1.0, eps: float = 1e-20) -> Tensor:
        noise = -(eps - (torch.rand_like(logits) + eps).log()).log()
        return functional.softmax((logits + noise) / tau, -1)

    def forward(self, input: Tensor) -> Tensor:
        return self.gumbel_softmax(input)


def get_activation(activation_name: str | None, new_gelu: bool = False) -> nn.Module:
    """The activation of that name. With `new_gelu`, GELU is its approximation by tanh."""
    if activation_name == "GELU" and new_gelu:
        return nn.GELU("tanh")
    others = {"GumbelSoftmax": GumbelSoftmax(), "Softmax": nn.Softmax(-1)}
    return others.get(str(activation_name)) or _torch_activation(activation_name)


def _torch_activation(name: str | None) -> nn.Module:
    return getattr(nn, activation_name(name))()


def layer_init(layer: _Layer, std: float = 2**0.5, bias_const: float = 0.0) -> _Layer:
    """Orthogonal weights with the gain `std`, and a constant bias."""
    nn.init.orthogonal_(layer.weight, std)
    if layer.bias is not None:
        nn.init.constant_(layer.bias, bias_const)
    return layer


@translated
def create_mlp(
    input_size: int,
    output_size: int,
    hidden_size: Sequence[int],
    output_vanish: bool,
    output_activation: str | None = None,
    *,
    init_layers: bool = True,
    layer_norm: bool = False,
    output_layernorm: bool = False,
    activation: str = "ReLU",
    device: str | torch.device = "cpu",
    name: str = "mlp",
) -> nn.Sequential:
    """Of torch's own layers, with the names by which scripts look them up."""
    layers = OrderedDict[str, nn.Module]()
    places = [*map(str, range(1, len(hidden_size) + 1)), "output"]
    sizes = itertools.pairwise([input_size, *hidden_size, output_size])
    for place, (inputs, outputs) in zip(places, sizes, strict=True):
        is_last, linear = place == "output", nn.Linear(inputs, outputs)
        layers[f"{name}_linear_layer_{place}"] = layer_init(linear) if init_layers else linear
        if output_layernorm if is_last else layer_norm:
            norm = nn.LayerNorm(outputs, elementwise_affine=not is_last)
            layers[f"{name}_layer_norm_{place}"] = norm
        chosen = output_activation if is_last else activation
        layers[f"{name}_activation_{place}"] = get_activation(chosen)
    for parameter in linear.parameters() if output_vanish else ():
        parameter.data.mul_(0.1)
    return nn.Sequential(layers).to(device)


def make_safe_deepcopies(*networks: nn.Module | list[nn.Module]) -> object:
    """A copy of each, in a list if there are several."""
    copies = list(map(copy.deepcopy, networks))
    return copies[0] if len(copies) == 1 else copies


# Members


def clone(self: _Module) -> _Module:
    return copy.deepcopy(self)


def get_init_dict(self: EvolvableModule) -> State:
    """A module that gave its base a device has each constructor keyword as an attribute."""
    kind = type(self)
    if inspect.getattr_static(kind, "init_dict") is not vars(EvolvableModule)["init_dict"]:
        return self.init_dict
    if kind.is_container:
        advice = "Each of its blocks has one, and `clone()` copies the whole."
        raise UnsupportedMemberError(f"{kind.__name__}.init_dict is not supported. {advice}")
    names = inspect.signature(kind).parameters
    if "given_device" not in vars(self) or not all(hasattr(self, name) for name in names):
        raise NotImplementedError(f"{kind.__name__} must define `init_dict`.")
    return {name: "cpu" if name == "device" else copy.copy(getattr(self, name)) for name in names}


def get_mutation_methods(self: EvolvableModule) -> dict[str, _Mutation]:
    return find_mutations(self, "layer") | find_mutations(self, "node")


def torch_modules(self: EvolvableModule) -> Iterator[nn.Module]:
    return self.modules()


def _device(self: EvolvableModule) -> torch.device:
    given = torch.device(vars(self).get("given_device", "cpu"))
    return next((parameter.device for parameter in self.parameters()), given)


def _rng(self: EvolvableModule) -> np.random.Generator:
    seed = seed_or_draw(vars(self).get("random_seed"))
    return vars(self).setdefault("rng", np.random.default_rng(seed))


device, rng = property(_device), property(_rng)
mutation_methods = property(lambda self: list(get_mutation_methods(self)))
layer_mutation_methods = property(lambda self: list(find_mutations(self, "layer")))
node_mutation_methods = property(lambda self: list(find_mutations(self, "node")))
head_net = property(lambda self: self.head)
output_activation = property(
    lambda self: None, doc="An agent's actions need no rescaling, whatever its actor ends in."
)
