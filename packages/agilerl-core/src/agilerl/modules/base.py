"""What makes a module evolvable: constructor keywords that it can state, and marked methods."""

import functools
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Concatenate, Literal, ParamSpec, TypeVar, cast

import torch
from torch import Tensor, nn

from agilerl.errors import UsageError
from agilerl.plugins.paths import lazy_attributes
from agilerl.plugins.translation import HasAgileRLMembers, translated
from agilerl.protocols import State

if TYPE_CHECKING:
    from agilerl.compat.modules import ModuleDict as ModuleDict
    from agilerl.compat.modules import MutationType as MutationType
else:
    __getattr__ = lazy_attributes(__name__, from_plugins=False)

__all__ = ["EvolvableModule", "mutation"]

MutationKind = Literal["node", "layer", "activation", "consequence"]
Keywords = dict[str, object]
"""What a mutation returns: the keywords that repeat it."""
Inputs = Tensor | dict[str, "Inputs"] | tuple["Inputs", ...]
"""Batched tensors, nested as an observation space is."""

_Module = TypeVar("_Module", bound="EvolvableModule")
_Result = TypeVar("_Result", bound=Keywords | None)
_Arguments = ParamSpec("_Arguments")


@dataclass
class Change:
    """One applied mutation, in enough detail to repeat it on a target network or an optimiser."""

    method: str
    arguments: Keywords = field(default_factory=dict)
    crops: list[tuple[nn.Module, str, int, Tensor]] = field(default_factory=list)
    """(owner, parameter name, dimension, indices kept). Anything else kept its leading corner."""


_current: ContextVar[Change | None] = ContextVar("mutation in progress", default=None)


class EvolvableModule(HasAgileRLMembers, nn.Module):
    """A module with `@mutation()` methods. Subclasses also provide `init_dict`.

    A population trains stacked or compiled through one *template*: a module of this class that is
    large enough for every member, and is called with each member's weights in the leading corner
    of its own. By default, members share a template only if their `init_dict`s are equal.
    `padded_sizes` widens that, and the three `template` methods allow anything else.
    """

    padded_sizes: ClassVar[tuple[str, ...]] = ()
    """Keys of `init_dict`, each a size or a list of sizes, for which extra units with zero weights
    change no output. A subclass may compute anything, so it inherits neither this nor the
    `template` methods unless it states `padded_sizes` again.
    """
    is_container: ClassVar[bool] = False
    """Whether only its parts change. It then needs no `init_dict`."""
    is_template = False
    listener: Callable[[Change], None] | None = None
    """Set by the agent that owns this module, so that its target and optimiser follow."""

    def __init__(
        self, device: str | torch.device | None = None, random_seed: int | None = None
    ) -> None:
        """With a `device`, as in AgileRL, `init_dict` reads the attributes named like keywords."""
        super().__init__()
        if device is not None:
            self.given_device, self.random_seed = device, random_seed

    def __init_subclass__(cls, **options: object) -> None:
        super().__init_subclass__(**options)
        if "padded_sizes" not in vars(cls):
            for name in ("padded_sizes", "template_args", "merge_template_args", "build_template"):
                setattr(cls, name, vars(cls).get(name, vars(EvolvableModule)[name]))

    @property
    def init_dict(self) -> State:
        """JSON keywords that construct a module of the present architecture."""
        return self.get_init_dict()  # type: ignore[operator]

    def template_args(self) -> State | None:
        """JSON for the smallest template that holds this module, or None if there is none."""
        return None if self.is_container else self.init_dict

    def merge_template_args(self, a: State, b: State) -> State | None:
        """Those of a template that holds both, or None if there is none."""
        return merge_sizes(a, b, self.padded_sizes)

    def build_template(self, args: State) -> "EvolvableModule":
        return type(self)(**args)

    @staticmethod
    @torch.no_grad()
    def preserve_parameters(old_net: nn.Module, new_net: nn.Module) -> nn.Module:
        """`new_net`, with the leading corner of each of `old_net`'s parameters of the same name."""
        old = dict(old_net.named_parameters())
        for name, parameter in new_net.named_parameters():
            if name in old:
                shared = tuple(map(slice, map(min, old[name].shape, parameter.shape)))
                parameter[shared] = old[name][shared]
        return new_net

    def __getstate__(self) -> dict[str, object]:
        # A copy belongs to no agent.
        return {**super().__getstate__(), "listener": None}


def round_up(*sizes: int) -> int:
    """The size itself if all agree, or else the next of 8, 16, 24, 32, 48, 64, 96, 128, ...

    Coarse steps let one compiled shape last through many mutations.
    """
    if min(sizes) == max(sizes):
        return sizes[0]
    step = max(8, 1 << max((max(sizes) - 1).bit_length() - 2, 0))
    return -(-max(sizes) // step) * step


def merge_sizes(a: State, b: State, padded: Collection[str]) -> State | None:
    """The `padded` sizes rounded up to hold both. None if anything else differs."""
    if a.keys() != b.keys():
        return None
    merged = dict(a)
    for key in (key for key in a if a[key] != b[key]):
        match a[key], b[key]:
            case int(x), int(y) if key in padded:
                merged[key] = round_up(x, y)
            case list(xs), list(ys) if key in padded and len(xs) == len(ys):
                merged[key] = list(map(round_up, xs, ys))
            case _:
                return None
    return merged


@translated
def mutation(
    kind: "MutationKind | MutationType" = "node", **recreate_kwargs: object
) -> Callable[
    [Callable[Concatenate[_Module, _Arguments], _Result]],
    Callable[Concatenate[_Module, _Arguments], _Result],
]:
    """Mark a method that changes the module in place: its width, its depth or its activation.

    The method must be callable with no argument but `seed`. It returns the keywords that repeat
    the change on a twin of the module, or None if it changed nothing.
    """
    if not isinstance(kind, str):
        return functools.partial(kind.mark, options=recreate_kwargs)  # type: ignore[return-value]
    if recreate_kwargs:
        raise UsageError(f"`{min(recreate_kwargs)}` is for a mutation that has a MutationType.")

    def mark(
        method: Callable[Concatenate[_Module, _Arguments], _Result],
    ) -> Callable[Concatenate[_Module, _Arguments], _Result]:
        @functools.wraps(method)
        def apply(self: _Module, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            outermost = _current.get() is None
            change = _current.get() or Change(method.__name__)
            token = _current.set(change)
            try:
                with torch.no_grad():
                    arguments = method(self, *args, **kwargs)
            finally:
                _current.reset(token)
            if outermost and arguments is not None and self.listener is not None:
                change.arguments = arguments
                self.listener(change)
            return arguments

        vars(apply)["mutation_kind"] = kind
        return apply

    return mark


def find_mutations(
    module: nn.Module, kind: MutationKind
) -> dict[str, Callable[..., Keywords | None]]:
    """The marked methods of `module` and of its submodules, by dotted path."""
    return {
        f"{path}.{name}".lstrip("."): getattr(part, name)
        for path, part in module.named_modules()
        if isinstance(part, EvolvableModule)
        for name in _marked_methods(cast(type, type(part)), kind)
    }


@functools.lru_cache(256)
def _marked_methods(cls: type, kind: MutationKind) -> list[str]:
    return [name for name in dir(cls) if getattr(getattr(cls, name), "mutation_kind", "") == kind]


def extend_parameter(owner: nn.Module, name: str, dim: int, new: Tensor) -> None:
    old = owner.get_parameter(name)
    setattr(owner, name, nn.Parameter(torch.cat([old, new.to(old)], dim), old.requires_grad))


def crop_parameter(owner: nn.Module, name: str, dim: int, kept: Tensor) -> None:
    """Keep these indices along `dim`, and record them so that the optimiser's state follows."""
    old = owner.get_parameter(name)
    setattr(owner, name, nn.Parameter(old.index_select(dim, kept), old.requires_grad))
    if change := _current.get():
        change.crops.append((owner, name, dim, kept))
