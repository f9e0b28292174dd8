"""Nested values, as Dict and Tuple spaces have them, and one agent's action as a flat vector.

In a flat action a choice is one-hot, and bits and Box values are themselves. `limits` says what the
environment allows, in the same layout. It is [2, ..., width]: first each entry's mask or forced
value, and then whether it is forced by `env_defined_actions`.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar

import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike

from agilerl.plugin_api import Array, Space, UsageError, flat_mask

if TYPE_CHECKING:
    from torch import Tensor

_Value = TypeVar("_Value")
_Rows = TypeVar("_Rows", "Array", "Tensor")
Leaf = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
AgentID = str | int
ByAgent = Mapping[AgentID, _Value]
Info = Mapping[str, object]
Kind = Literal["choice", "bits", "box"]

_NO_BOUND = 1e30
"""Bounds beyond this, such as the largest float32, stand for none."""


def map_leaves(function: Callable[..., object], first: object, *others: Any) -> Any:
    """`function` of each leaf of `first`, a value or a space, and of the others' same leaf."""
    if isinstance(first, np.ndarray):  # the usual case, and a far quicker check than Mapping
        return function(first, *others)
    if isinstance(first, Mapping):
        return {
            key: map_leaves(function, part, *(o[key] for o in others))
            for key, part in first.items()
        }
    if isinstance(first, tuple | spaces.Tuple):
        return tuple(map_leaves(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def leaves(tree: object) -> Iterator[Any]:
    if not isinstance(tree, np.ndarray) and isinstance(tree, Mapping | tuple | spaces.Tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(part)
    else:
        yield tree


def as_array(value: Any, dtype: DTypeLike | None = None) -> Array:
    """It also takes a tensor on any device."""
    return np.asarray(value.numpy(force=True) if hasattr(value, "cpu") else value, dtype)


def expand_like(flags: _Rows, like: _Rows) -> _Rows:
    """`flags` with enough further axes to broadcast over the rows of `like`."""
    return flags.reshape(*flags.shape, *[1] * (like.ndim - flags.ndim))


def blank(leaf: Leaf) -> Array:
    """The value of a space that is nearest to zero."""
    if isinstance(leaf, spaces.Box):
        return np.clip(np.zeros(leaf.shape, leaf.dtype), leaf.low, leaf.high)
    start = 0 if isinstance(leaf, spaces.MultiBinary) else leaf.start
    return np.zeros(leaf.shape or (), leaf.dtype) + start


def is_missing(value: object) -> Array:
    """For each row of a batch, whether it is all NaN in some leaf: the mark of an absent agent."""
    floats = (leaf for leaf in leaves(value) if leaf.dtype.kind == "f")
    return np.asarray(np.any([np.isnan(x).reshape(len(x), -1).all(1) for x in floats], axis=0))


def is_finite(value: object) -> bool:
    return all(np.isfinite(as_array(leaf)).all() for leaf in leaves(value))


class Span(NamedTuple):
    """A part of a flat action: one one-hot choice, or one MultiBinary or Box."""

    kind: Kind
    entries: slice


class FlatActions:
    """Converts between one action space and its flat form."""

    def __init__(self, space: Space) -> None:
        self.space, self.spans, self.width = space, list[Span](), 0
        self.action_dim = 0
        """The numbers in an action, where a choice counts as one."""
        self.leaves, bounds = len(list(leaves(space))), []
        for leaf in leaves(space):
            for kind, size in _spans(leaf):
                self.spans.append(Span(kind, slice(self.width, self.width + size)))
                self.width += size
                low_high = (leaf.low.ravel(), leaf.high.ravel()) if kind == "box" else [[0], [1]]
                bounds.append(np.broadcast_to(low_high, (2, size)))
            self.action_dim += math.prod(leaf.shape)
        if not self.width:
            raise UsageError(f"The action space {space} is empty.")
        self.bounds = np.concatenate(bounds, 1, dtype=np.float32)
        self.discrete = np.ones(self.width, bool)
        for kind, entries in self.spans:
            self.discrete[entries] = kind != "box"

    def flatten(self, actions: object) -> Array:
        """[rows, width] from one action or a batch. NaN stays NaN, over the whole of a choice."""
        parts: list[Array] = []

        def add(leaf: Leaf, value: object) -> None:
            rows = as_array(value, np.float64).reshape(-1, math.prod(leaf.shape or ()))
            if isinstance(leaf, spaces.Box | spaces.MultiBinary):
                parts.append(rows)
                return
            choices = (rows - np.ravel(leaf.start)).T
            for column, (_, size) in zip(choices, _spans(leaf), strict=True):
                hot = column[:, None] == np.arange(size)
                if not (hot.any(1) | np.isnan(column)).all():
                    raise ValueError
                parts.append(np.where(np.isnan(column)[:, None], np.nan, hot))

        try:
            map_leaves(add, self.space, actions)
            return np.concatenate(parts, 1, dtype=np.float32)
        except (LookupError, TypeError, ValueError):
            raise UsageError(f"{actions!r} is not an action of {self.space}.") from None

    def unflatten(self, flat: Array, limits: Array) -> object:
        """The legal action, or batch of them, that is nearest to `flat`."""
        allowed, forced = limits
        flat, spans = np.where(forced, allowed, flat), iter(self.spans)

        def value(leaf: Leaf) -> Array:
            shape = (*flat.shape[:-1], *(leaf.shape or ()))
            if isinstance(leaf, spaces.Box):
                box = flat[..., next(spans).entries].reshape(shape)
                box = box if leaf.low.dtype.kind == "f" else box.round()
                return np.minimum(np.maximum(box, leaf.low), leaf.high).astype(leaf.dtype)
            if isinstance(leaf, spaces.MultiBinary):
                at = next(spans).entries
                return (flat[..., at] * allowed[..., at] > 0.5).astype(leaf.dtype).reshape(shape)
            choices = (next(spans).entries for _ in range(math.prod(leaf.shape or ())))
            best = [np.where(allowed[..., at], flat[..., at], -np.inf).argmax(-1) for at in choices]
            chosen = best[0] if len(best) == 1 else np.stack(best, -1)
            return (chosen.reshape(shape) + leaf.start).astype(leaf.dtype)

        return map_leaves(value, self.space)

    def forbids(self, mask: Array, action: object) -> bool:
        """Whether one action is illegal. A policy's never is, but a probe's may be."""
        if isinstance(self.space, spaces.Discrete):
            return not mask[np.asarray(action) - self.space.start]
        return not mask.all() and bool((self.flatten(action) * self.discrete * (mask == 0)).any())

    def from_uniform(self, uniform: Array) -> Array:
        """Flat actions from draws between 0 and 1. An unbounded Box gets a range of 2."""
        low, high = np.where(np.abs(self.bounds) < _NO_BOUND, self.bounds, np.nan)
        low = np.where(np.isnan(low), np.fmin(high, 1) - 2, low)
        return low + uniform * (np.where(np.isnan(high), low + 2, high) - low)

    def write_limits(self, limits: Array, observation: object, info: Info) -> Array | np.bool_:
        """Write a mask and any `env_defined_actions` into `limits`.

        Returns the rows in which no action is legal. Their masks are set to all ones.
        """
        mask, defined = mask_in(info) if info else None, info.get("env_defined_actions")
        if mask is None and isinstance(observation, Mapping):
            mask = mask_in(observation)
        if mask is None and defined is None:
            return np.False_
        try:
            if mask is not None and self.discrete.any():
                limits[0][..., self.discrete] = flat_mask(self.space, mask)
            if defined is not None:
                values = self._defined(defined)
                values = np.broadcast_to(values[0] if len(values) == 1 else values, limits[0].shape)
                limits[1] = ~np.isnan(values)
                np.copyto(limits[0], values, where=limits[1] > 0)
        except UsageError:
            raise
        except ValueError:
            raise UsageError("A mask or env_defined_actions is for another batch size.") from None
        choices = (entries for kind, entries in self.spans if kind == "choice")
        legal = np.all([limits[0][..., entries].any(-1) for entries in choices], axis=0)
        stuck = np.asarray(~legal)
        np.copyto(limits[0], 1, where=expand_like(stuck, limits[0]))
        return stuck

    def _defined(self, given: object) -> Array:
        """A batch may be a list, or an array of objects, with None where nothing is forced."""
        if (isinstance(given, np.ndarray) and given.dtype == object) or (
            isinstance(given, list) and any(row is None for row in given)
        ):
            free = np.full((1, self.width), np.nan)
            return np.concatenate([free if row is None else self.flatten(row) for row in given])
        return self.flatten(given)


def mask_in(holder: Mapping[str, object]) -> object:
    """From an info, a Dict observation or its space."""
    mask = holder.get("action_mask")
    return holder.get("action_masks") if mask is None else mask


def _spans(leaf: object) -> list[tuple[Kind, int]]:
    if isinstance(leaf, spaces.Box | spaces.MultiBinary):
        return [("box" if isinstance(leaf, spaces.Box) else "bits", math.prod(leaf.shape))]
    if isinstance(leaf, spaces.Discrete):
        return [("choice", int(leaf.n))]
    if isinstance(leaf, spaces.MultiDiscrete):
        return [("choice", int(size)) for size in leaf.nvec.flat]
    raise UsageError(
        f"The action space {leaf} is not supported: it has no fixed size. Use Discrete, "
        "MultiDiscrete, MultiBinary or Box, alone or in a Dict or Tuple."
    )
