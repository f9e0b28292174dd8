"""One agent's action as a flat vector: a choice is one-hot, and bits and numbers are themselves.

What the environment allows is laid out alike. `limits` is [2, ..., width]: first each entry's mask
or its dictated value, and then whether it is dictated.
"""

import math
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces

from agilerl.plugin_api import UsageError, flat_mask
from agilerl_marl.envs.trees import Array, Space, array, by_row, leaves, mapped

_NO_BOUND = 1e30
"""Bounds beyond this, such as the largest float32, stand for none."""


class Span(NamedTuple):
    kind: Literal["choice", "bits", "box"]
    entries: slice


class Actions:
    def __init__(self, space: Space) -> None:
        self.space, self.spans, self.width = space, list[Span](), 0
        self.numbers = 0
        """How many an action has, if a choice counts as one."""
        bounds = []
        for leaf in leaves(space):
            for kind, size in _spans(leaf):
                self.spans.append(Span(kind, slice(self.width, self.width + size)))
                self.width += size
                own = (leaf.low.ravel(), leaf.high.ravel()) if kind == "box" else [[0], [1]]
                bounds.append(np.broadcast_to(own, (2, size)))
            self.numbers += math.prod(leaf.shape)
        if not self.width:
            raise UsageError(f"The action space {space} is empty.")
        self.bounds = np.concatenate(bounds, 1, dtype=np.float32)
        self.discrete = np.ones(self.width, bool)
        for kind, entries in self.spans:
            self.discrete[entries] = kind != "box"

    def flatten(self, actions: Any) -> Array:
        """[rows, width] from one action or a batch. NaN stays NaN, over the whole of a choice."""
        parts: list[Array] = []

        def add(leaf: Any, value: Any) -> None:
            rows = array(value, np.float64).reshape(-1, math.prod(leaf.shape))
            if isinstance(leaf, spaces.Box | spaces.MultiBinary):
                parts.append(rows)
                return
            for column, (_, size) in zip(
                (rows - np.ravel(leaf.start)).T, _spans(leaf), strict=True
            ):
                hot = column[:, None] == np.arange(size)
                if not (hot.any(1) | np.isnan(column)).all():
                    raise ValueError
                parts.append(np.where(np.isnan(column)[:, None], np.nan, hot))

        try:
            mapped(add, self.space, actions)
            return np.concatenate(parts, 1, dtype=np.float32)
        except (LookupError, TypeError, ValueError):
            raise UsageError(f"{actions!r} is not an action of {self.space}.") from None

    def unflatten(self, flat: Array, limits: Array) -> Any:
        """The legal action, or batch of them, that is nearest to `flat`."""
        allowed, dictated = limits
        flat, spans = np.where(dictated, allowed, flat), iter(self.spans)

        def value(leaf: Any) -> Any:
            shape = (*flat.shape[:-1], *leaf.shape)
            if isinstance(leaf, spaces.Box):
                own = flat[..., next(spans).entries].reshape(shape)
                own = own if leaf.low.dtype.kind == "f" else own.round()
                return np.minimum(np.maximum(own, leaf.low), leaf.high).astype(leaf.dtype)
            if isinstance(leaf, spaces.MultiBinary):
                at = next(spans).entries
                return (flat[..., at] * allowed[..., at] > 0.5).astype(leaf.dtype).reshape(shape)
            own_spans = (next(spans).entries for _ in range(math.prod(leaf.shape)))
            best = [
                np.where(allowed[..., at], flat[..., at], -np.inf).argmax(-1) for at in own_spans
            ]
            chosen = best[0] if len(best) == 1 else np.stack(best, -1)
            return (chosen.reshape(shape) + leaf.start).astype(leaf.dtype)

        return mapped(value, self.space)

    def forbids(self, mask: Array, action: Any) -> bool:
        """For one action. No policy takes such a one, but the core's trial of a task may."""
        if isinstance(self.space, spaces.Discrete):
            return not mask[action - self.space.start]
        return not mask.all() and bool((self.flatten(action) * self.discrete * (mask == 0)).any())

    def spread(self, uniform: Array) -> Array:
        """Flat actions from draws between 0 and 1. Where a bound is lacking, they span 2."""
        low, high = np.where(np.abs(self.bounds) < _NO_BOUND, self.bounds, np.nan)
        low = np.where(np.isnan(low), np.fmin(high, 1) - 2, low)
        return low + uniform * (np.where(np.isnan(high), low + 2, high) - low)

    def restrict(self, limits: Array, observation: Any, info: Mapping[str, Any]) -> Any:
        """Write a mask and any `env_defined_actions` into `limits`.

        Returns where no action is legal. There the mask is lifted.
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
        stuck = ~np.all([limits[0][..., entries].any(-1) for entries in choices], axis=0)
        np.copyto(limits[0], 1, where=by_row(stuck, limits[0]))
        return stuck

    def _defined(self, given: Any) -> Array:
        """A batch may be a list, or an array of objects, with None where nothing is dictated."""
        holds_objects = getattr(given, "dtype", None) == np.dtype(object)
        if not (holds_objects or (isinstance(given, list) and any(row is None for row in given))):
            return self.flatten(given)
        free = np.full((1, self.width), np.nan)
        return np.concatenate([free if row is None else self.flatten(row) for row in given])


def mask_in(holder: Mapping[str, object]) -> object:
    """From an info, a Dict observation or its space."""
    mask = holder.get("action_mask")
    return holder.get("action_masks") if mask is None else mask


def _spans(leaf: Any) -> list[tuple[Any, int]]:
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
