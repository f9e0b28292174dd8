"""Gymnasium's spaces: nested values as flat tables, and spaces as data.

A leaf's name is a prefix and its path in JSON: `obs["arm", 0]`. A value that is not nested is
named by the prefix alone.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from agilerl.errors import UsageError

_MAX_DEPTH = 32


def flatten(value: Any, prefix: str = "") -> dict[str, Any]:
    """The leaves of a value or a space. A record array's fields are named as leaves already."""
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return {prefix + name: value[name] for name in value.dtype.names}
    return {prefix + (json.dumps(path) if path else ""): leaf for path, leaf in _walk(value, [])}


def _walk(value: Any, path: list[Any]) -> list[tuple[list[Any], Any]]:
    if len(path) > _MAX_DEPTH:
        raise UsageError(f"Dicts and tuples may be nested up to {_MAX_DEPTH} deep.")
    if isinstance(value, Mapping):
        children: Any = value.items()
    elif isinstance(value, tuple | spaces.Tuple):
        children = enumerate(value)
    else:
        return [(path, value)]
    return [found for key, child in children for found in _walk(child, [*path, key])]


def field_of(name: str) -> str:
    """The prefix of a leaf's name."""
    return name.partition("[")[0]


def leaves_of(table: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries that belong to one field, named by their paths alone."""
    return {name[len(prefix) :]: leaf for name, leaf in table.items() if field_of(name) == prefix}


def nest(table: Mapping[str, Any], prefix: str = "") -> Any:
    """The value that `flatten` took apart. Entries under other prefixes are left out."""
    if prefix in table:
        return table[prefix]
    return _grow([(json.loads(path), leaf) for path, leaf in leaves_of(table, prefix).items()])


def _grow(leaves: list[tuple[list[Any], Any]]) -> Any:
    if not leaves[0][0]:
        return leaves[0][1]
    keys = list(dict.fromkeys(path[0] for path, _ in leaves))
    tree = {key: _grow([(p[1:], leaf) for p, leaf in leaves if p[0] == key]) for key in keys}
    return tuple(tree[i] for i in range(len(keys))) if set(keys) == set(range(len(keys))) else tree


def pick(value: Any, path: str) -> Any:
    """One leaf of a value whose space is known. Here a list may stand for a tuple."""
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return value[path]
    for key in json.loads(path) if path else []:
        value = value[key]
    return value


_WIDEST, _FARTHEST = 1e9, 1e6
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def raw_dtype(leaf: spaces.Space[Any]) -> np.dtype[Any]:
    """The type in which observations of a space that is not nested are held and stored."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return np.dtype(np.int64)
    return np.dtype(np.uint8 if leaf.dtype == np.uint8 else np.float32)


def widest_action(actions: spaces.Space[Any], harmless_from: float) -> float:
    """Policies are scaled to the bounds, so bounds that stand for none are refused."""
    widest = 0.0
    for leaf in flatten(actions).values():
        if isinstance(leaf, spaces.Box):
            low, high = (
                np.clip(x.astype(np.float64), -1e300, 1e300) for x in (leaf.low, leaf.high)
            )
            scaled = leaf.bounded_below & leaf.bounded_above & (high - low < harmless_from)
            if (scaled & ((high - low >= _WIDEST) | (np.minimum(-low, high) >= _FARTHEST))).any():
                raise UsageError(
                    f"The bounds of the action space {leaf} seem to stand for none, and actions "
                    "are explored at the scale of their bounds. Declare the range that actions "
                    "really need, or -1 to 1 and scale them in the environment."
                )
            widest = max(widest, float((high - low)[scaled].max(initial=0)))
    return widest


def space_state(space: spaces.Space[Any]) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[k, space_state(part)] for k, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [space_state(part) for part in space]}
    if isinstance(space, spaces.Box):
        arguments: dict[str, Any] = {"low": space.low, "high": space.high}
    elif isinstance(space, spaces.Discrete):
        arguments = {"n": int(space.n), "start": int(space.start)}
        if space.dtype == np.int64:  # the only type that Gymnasium 1.1 has for it
            return {"type": "Discrete", **arguments}
    elif isinstance(space, spaces.MultiDiscrete):
        arguments = {"nvec": space.nvec, "start": space.start}
    else:
        assert isinstance(space, spaces.MultiBinary)
        return {"type": "MultiBinary", "n": space.n}
    kind = next(kind for kind in ARRAY_SPACES if isinstance(space, kind))
    return {"type": kind.__name__, "dtype": str(space.dtype), **arguments}


def restore_space(state: dict[str, Any]) -> spaces.Space[Any]:
    if state["type"] == "Dict":
        return spaces.Dict([(key, restore_space(part)) for key, part in state["parts"]])
    if state["type"] == "Tuple":
        return spaces.Tuple(map(restore_space, state["parts"]))
    arguments = dict(state)
    kind = {kind.__name__: kind for kind in ARRAY_SPACES}[arguments.pop("type")]
    return kind(**arguments)


def channels_first(space: spaces.Space[Any]) -> spaces.Space[Any]:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, channels_first(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(channels_first, space))
    if isinstance(space, spaces.Box) and len(space.shape) == 3:
        low, high = (np.moveaxis(bound, -1, 0) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=low.dtype.type)
    return space
