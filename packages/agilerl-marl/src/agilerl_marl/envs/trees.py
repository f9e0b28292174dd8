"""Values that are nested in dicts and tuples, as Dict and Tuple spaces' are."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

Array = NDArray[Any]
Space = spaces.Space[Any]
ByAgent = Mapping[Any, Any]


def mapped(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """`function` of each leaf of `first`, a value or a space, and of the others' same leaf."""
    if isinstance(first, np.ndarray):  # the usual case, and far quicker to tell than the others
        return function(first, *others)
    if isinstance(first, Mapping):
        return {
            key: mapped(function, part, *(o[key] for o in others)) for key, part in first.items()
        }
    if isinstance(first, tuple | spaces.Tuple):
        return tuple(mapped(function, *parts) for parts in zip(first, *others, strict=True))
    return function(first, *others)


def leaves(tree: Any) -> Iterator[Any]:
    if not isinstance(tree, np.ndarray) and isinstance(tree, Mapping | tuple | spaces.Tuple):
        for part in tree.values() if isinstance(tree, Mapping) else tree:
            yield from leaves(part)
    else:
        yield tree


def array(value: Any, dtype: Any = None) -> Array:
    """Also of a tensor, on any device."""
    return np.asarray(value.numpy(force=True) if hasattr(value, "cpu") else value, dtype)


def by_row(flags: Any, like: Any) -> Any:
    """`flags` with enough further axes to broadcast over the rows of `like`."""
    return flags.reshape(*flags.shape, *[1] * (like.ndim - flags.ndim))


def blank(leaf: Any) -> Array:
    """The value of a space that is nearest to zero."""
    if isinstance(leaf, spaces.Box):
        return np.clip(np.zeros(leaf.shape, leaf.dtype), leaf.low, leaf.high)
    return np.zeros(leaf.shape, leaf.dtype) + getattr(leaf, "start", 0)


def missing(value: Any) -> Any:
    """For each row of a batch, whether it is all NaN in some leaf: the mark of an absent agent."""
    floats = (leaf for leaf in leaves(value) if leaf.dtype.kind == "f")
    return np.any([np.isnan(leaf).reshape(len(leaf), -1).all(1) for leaf in floats], axis=0)


def is_finite(value: Any) -> bool:
    return all(np.isfinite(array(leaf)).all() for leaf in leaves(value))


def without_wrecks(observations: ByAgent, done: ByAgent) -> ByAgent:
    """Batches in which a last observation that is not finite counts as missing. It has no value."""

    def hidden(ended: Array, leaf: Any) -> Any:
        rows = array(leaf).reshape(len(ended), -1)
        wrecked = ended & ~np.isfinite(rows).all(1) & ~np.isnan(rows).all(1)
        if not wrecked.any():
            return leaf
        return np.where(wrecked[:, None], np.nan, rows).reshape(np.shape(leaf))

    flags = {a: array(own).ravel() != 0 for a, own in done.items() if own is not None}
    ended = [a for a, own in flags.items() if own.any() and observations.get(a) is not None]
    wrecks = [agent for agent in ended if not is_finite(observations[agent])]
    mended = {a: mapped(functools.partial(hidden, flags[a]), observations[a]) for a in wrecks}
    return {**observations, **mended} if mended else observations
