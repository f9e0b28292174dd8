"""What makes a module evolvable: constructor arguments that it can state, and marked methods."""

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self, TypeVar, cast

import torch
from torch import Tensor, nn

__all__ = ["EvolvableModule", "mutation"]

_Kind = Literal["node", "layer", "activation", "consequence"]
_Method = TypeVar("_Method", bound=Callable[..., dict[str, Any] | None])


@dataclass
class Change:
    """One applied mutation, in enough detail to repeat it on a target network or on moments."""

    method: str
    arguments: dict[str, Any] = field(default_factory=dict)
    crops: list[tuple[nn.Module, str, int, Tensor]] = field(default_factory=list)
    """(owner, parameter name, dimension, indices kept). Anything else kept its leading corner."""


_current: ContextVar[Change | None] = ContextVar("mutation in progress", default=None)


class _Padding(Protocol):
    """A network shape that holds several architectures, as a function of named tensors.

    A member's parameters sit in the leading corner of the tensors of the same name, amid zeros.
    """

    outline: dict[str, Any]
    """JSON, from which `type(self)(outline)` rebuilds this."""

    def __init__(self, outline: dict[str, Any]) -> None: ...

    def merge(self, other: Self) -> Self | None:
        """A shape that holds both, or None if there is none."""

    def shapes(self) -> dict[str, tuple[int, ...]]: ...

    def constants(self, member: Any) -> dict[str, Tensor]:
        """Further tensors that make this compute exactly `member`."""

    def __call__(self, tensors: Mapping[str, Tensor], x: Tensor) -> Tensor: ...


def mutation(kind: _Kind = "node") -> Callable[[_Method], _Method]:
    """Mark a method that changes the module in place: its width, its depth or its activation.

    The method must be callable with no argument but `seed`. It returns the keywords that repeat
    the change on a twin of the module, or None if it changed nothing.
    """

    def mark(method: _Method) -> _Method:
        @functools.wraps(method)
        def apply(self: "EvolvableModule", *args: Any, **kwargs: Any) -> dict[str, Any] | None:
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

        apply._mutation_kind = kind  # type: ignore[attr-defined]
        return cast(_Method, apply)

    return mark


class EvolvableModule(nn.Module):
    """A module with `@mutation()` methods. Subclasses also provide `init_dict`."""

    listener: Callable[[Change], None] | None = None
    """Set by the agent that owns this module, so that its target and optimiser follow."""

    @property
    def init_dict(self) -> dict[str, Any]:
        """JSON keywords that construct a module of the present architecture."""
        raise NotImplementedError(f"{type(self).__name__} must define `init_dict`.")

    def _padding(self) -> _Padding | None:
        """The tightest shape that holds this module. Without one it trains on the plain path."""
        return None

    def __getstate__(self) -> dict[str, Any]:
        # A copy belongs to no agent.
        return {**super().__getstate__(), "listener": None}


def _mutations(module: nn.Module, kind: _Kind) -> dict[str, Callable[..., dict[str, Any] | None]]:
    """The marked methods of `module` and of its parts, by dotted path."""
    return {
        f"{path}.{name}".lstrip("."): getattr(part, name)
        for path, part in module.named_modules()
        if isinstance(part, EvolvableModule)
        for name in dir(type(part))
        if getattr(getattr(type(part), name), "_mutation_kind", None) == kind
    }


def _extend(owner: nn.Module, name: str, dim: int, new: Tensor) -> None:
    old = getattr(owner, name)
    setattr(owner, name, nn.Parameter(torch.cat([old, new.to(old)], dim), old.requires_grad))


def _crop(owner: nn.Module, name: str, dim: int, kept: Tensor) -> None:
    old = getattr(owner, name)
    setattr(owner, name, nn.Parameter(old.index_select(dim, kept), old.requires_grad))
    if change := _current.get():
        change.crops.append((owner, name, dim, kept))
