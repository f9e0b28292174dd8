"""Gymnasium's spaces: nested values as flat tables, batches as arrays, and spaces as data.

A leaf's name is a prefix and its path in JSON: `obs["arm", 0]`. A value that is not nested is
named by the prefix alone. A batch of nested values is a record array with a field for each leaf.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import DTypeLike, NDArray

from agilerl.envs.text import Words
from agilerl.errors import UsageError
from agilerl.protocols import State

Array = NDArray[Any]
Space = spaces.Space[Any]
"""Any Gymnasium space."""
Env = gymnasium.Env[Any, Any]
ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)

_Leaf = TypeVar("_Leaf")
_Leaves = list[tuple[list[str | int], object]]
"""Each leaf with its path."""
_MAX_DEPTH = 32

# Nested values


class HasSpaces(Protocol):
    @property
    def observation_space(self) -> Space: ...
    @property
    def action_space(self) -> Space: ...


def flatten(value: object, prefix: str = "") -> dict[str, Any]:
    """The leaves of a value or a space. A record array's fields are named as leaves already."""
    if isinstance(value, np.ndarray | np.void):
        if names := value.dtype.names:
            return {prefix + name: value[name] for name in names}
        return {prefix: value}
    return {prefix + (json.dumps(path) if path else ""): leaf for path, leaf in _walk(value, [])}


def _walk(value: object, path: list[str | int]) -> _Leaves:
    if len(path) > _MAX_DEPTH:
        raise UsageError(f"Dicts and tuples may be nested up to {_MAX_DEPTH} deep.")
    children: Iterable[tuple[str | int, object]]
    if isinstance(value, Mapping):
        children = value.items()
    elif isinstance(value, tuple | spaces.Tuple):
        children = enumerate(value)
    else:
        return [(path, value)]
    return [found for key, child in children for found in _walk(child, [*path, key])]


def path_of(name: str) -> list[str | int]:
    """The keys that lead to a leaf whose name has no prefix."""
    return json.loads(name) if name else []


def field_of(name: str) -> str:
    """The prefix of a leaf's name."""
    return name.partition("[")[0]


def leaves_of(table: Mapping[str, _Leaf], prefix: str) -> dict[str, _Leaf]:
    """The entries that belong to one field, named by their paths alone."""
    return {name[len(prefix) :]: leaf for name, leaf in table.items() if field_of(name) == prefix}


def nest(table: Mapping[str, object], prefix: str = "") -> Any:
    """The value that `flatten` took apart. Entries under other prefixes are left out."""
    if prefix in table:
        return table[prefix]
    return _grow([(json.loads(path), leaf) for path, leaf in leaves_of(table, prefix).items()])


def _grow(leaves: _Leaves) -> object:
    if not leaves[0][0]:
        return leaves[0][1]
    keys = list(dict.fromkeys(path[0] for path, _ in leaves))
    tree = {key: _grow([(p[1:], leaf) for p, leaf in leaves if p[0] == key]) for key in keys}
    return tuple(tree[i] for i in range(len(keys))) if set(keys) == set(range(len(keys))) else tree


def pick(value: Any, path: str) -> Any:
    """One leaf of a value whose space is known. Here a list may stand for a tuple."""
    if isinstance(value, np.ndarray | np.void) and value.dtype.names:
        return value[path]
    for key in path_of(path):
        value = value[key]
    return value


# Batches


def empty_observations(space: Space, rows: int) -> Array:
    return _zeros("observation", space, rows, raw_dtype)


def empty_actions(space: Space, rows: int) -> Array:
    return _zeros("action", space, rows, lambda leaf: np.dtype(leaf.dtype))


def _zeros(role: str, space: Space, rows: int, dtype_of: Callable[[Space], DTypeLike]) -> Array:
    leaves = flatten(space)
    if not leaves or not all(isinstance(leaf, ARRAY_SPACES) for leaf in leaves.values()):
        raise UsageError(
            f"The {role} space {space} is not supported. Use Box, Discrete, MultiDiscrete, "
            "MultiBinary, or a Dict or Tuple of those."
        )
    if "" in leaves:
        return np.zeros((rows, *leaves[""].shape), dtype_of(space))
    fields = [(name, dtype_of(leaf), leaf.shape) for name, leaf in leaves.items()]
    return np.zeros(rows, np.dtype(fields, align=True))


def env_value(space: Space, row: object) -> Any:
    """A row as the value that an environment takes. It shares no memory with the row."""
    return _assemble(space, iter(flatten(row).values()), batched=False)


def vector_value(space: Space, rows: Array) -> Any:
    """Rows as the value that a vector environment takes, likewise a copy."""
    if not rows.dtype.names:
        return rows.astype(space.dtype)
    return _assemble(space, iter(flatten(rows).values()), batched=True)


def _assemble(space: Space, leaves: Iterator[Array], batched: bool) -> object:
    if isinstance(space, spaces.Discrete) and not batched:
        return int(next(leaves))
    if isinstance(space, spaces.Dict):
        return {key: _assemble(part, leaves, batched) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, leaves, batched) for part in space)
    leaf = np.array(next(leaves), space.dtype)
    return leaf if batched else leaf.reshape(space.shape or ())


def to_state(records: Array) -> Array | dict[str, Array]:
    """A copy that holds only plain arrays."""
    if not records.dtype.names:
        return records.copy()
    return {name: records[name].copy() for name in records.dtype.names}


def from_state(state: Array | Mapping[str, Array], like: Array) -> Array:
    if not isinstance(state, Mapping):
        return np.asarray(state, like.dtype).reshape(len(state), *like.shape[1:])
    records = np.zeros(len(next(iter(state.values()))), like.dtype)
    for name, leaf in state.items():
        records[name] = leaf
    return records


def same_rows(first: Array, second: Array) -> Array:
    """[rows] bools. NaN counts as equal to NaN."""
    same = np.ones(len(first), bool)
    for a, b in zip(flatten(first).values(), flatten(second).values(), strict=True):
        same &= ((a == b) | ((a != a) & (b != b))).all(tuple(range(1, a.ndim)))
    return same


# Properties of spaces

_WIDEST, _FARTHEST = 1e9, 1e6


def raw_dtype(leaf: Space) -> np.dtype[np.generic]:
    """The type in which observations of a space that is not nested are held and stored."""
    if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return np.dtype(np.int64)
    return np.dtype(np.uint8 if leaf.dtype == np.uint8 else np.float32)


def categories(leaf: Space) -> list[tuple[int, int]]:
    """The first value and the number of values of each choice in a Discrete or MultiDiscrete."""
    if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return []
    counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return list(zip(np.ravel(leaf.start).tolist(), np.ravel(counts).tolist(), strict=True))


def signature(space: Space) -> list[tuple[str, tuple[int, ...], int]]:
    """Equal for two spaces if a network for one can take the other's observations."""
    found = []
    for name, leaf in flatten(space).items():
        shape, one_hot = tuple(leaf.shape or ()), sum(count for _, count in categories(leaf))
        found.append((name, shape, one_hot or math.prod(shape)))
    return found


def channels_first(space: Space) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, channels_first(part)) for key, part in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(channels_first, space))
    if isinstance(space, spaces.Box) and len(space.shape) == 3:
        low, high = (np.moveaxis(bound, -1, 0) for bound in (space.low, space.high))
        return spaces.Box(low, high, dtype=low.dtype.type)
    return space


def widest_action(actions: Space, harmless_from: float) -> float:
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


# Spaces as data


def space_state(space: Space) -> State:
    """A space as data that a checkpoint can hold."""
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "parts": [[k, space_state(part)] for k, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "parts": [space_state(part) for part in space]}
    if isinstance(space, Words):
        return {"type": "Words"}
    if isinstance(space, spaces.Box):
        arguments: State = {"low": space.low, "high": space.high}
    elif isinstance(space, spaces.Discrete):
        arguments = {"n": int(space.n), "start": int(space.start)}
        if space.dtype == np.int64:  # the only type that older Gymnasium has for it
            return {"type": "Discrete", **arguments}
    elif isinstance(space, spaces.MultiDiscrete):
        arguments = {"nvec": space.nvec, "start": space.start}
    else:
        assert isinstance(space, spaces.MultiBinary)
        return {"type": "MultiBinary", "n": space.n}
    kind = next(kind for kind in ARRAY_SPACES if isinstance(space, kind))
    return {"type": kind.__name__, "dtype": str(space.dtype), **arguments}


def restore_space(state: State) -> Space:
    """The space that `space_state` has described."""
    if state["type"] == "Dict":
        return spaces.Dict([(key, restore_space(part)) for key, part in state["parts"]])
    if state["type"] == "Tuple":
        return spaces.Tuple(map(restore_space, state["parts"]))
    arguments = dict(state)
    kind = {kind.__name__: kind for kind in (*ARRAY_SPACES, Words)}[arguments.pop("type")]
    return kind(**arguments)
