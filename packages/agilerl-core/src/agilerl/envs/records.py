"""Rows of observations or actions as one array: plain, or with a field for each leaf of a space."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from agilerl.envs.checks import WholeNumbers
from agilerl.envs.masks import flat_mask as flat_mask
from agilerl.envs.masks import mask_width as mask_width
from agilerl.envs.spaces import flatten, raw_dtype
from agilerl.errors import UsageError
from agilerl.reopening import is_reopening

Array = NDArray[Any]
Space = spaces.Space[Any]
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def empty(space: Space, rows: int) -> Array:
    """Zeros for `rows` observations."""
    return _zeros("observation", space, rows, raw_dtype)


def empty_actions(space: Space, rows: int) -> Array:
    return _zeros("action", space, rows, lambda leaf: leaf.dtype)


def _zeros(role: str, space: Space, rows: int, dtype_of: Callable[[Space], Any]) -> Array:
    leaves = flatten(space)
    if not leaves or not all(isinstance(leaf, _LEAVES) for leaf in leaves.values()):
        raise UsageError(
            f"The {role} space {space} is not supported. Use Box, Discrete, MultiDiscrete, "
            "MultiBinary, or a Dict or Tuple of those."
        )
    if "" in leaves:
        return np.zeros((rows, *leaves[""].shape), dtype_of(space))
    fields = [(name, dtype_of(leaf), leaf.shape) for name, leaf in leaves.items()]
    return np.zeros(rows, np.dtype(fields, align=True))


def one(space: Space, row: Any) -> Any:
    """A row as the value that an environment takes. It shares no memory with the row."""
    return _assemble(space, iter(flatten(row).values()), batched=False)


def several(space: Space, rows: Array) -> Any:
    """Rows as the value that a vector environment takes, likewise a copy."""
    if not rows.dtype.names:
        return rows.astype(space.dtype)
    return _assemble(space, iter(flatten(rows).values()), batched=True)


def _assemble(space: Space, leaves: Iterator[Any], batched: bool) -> Any:
    if isinstance(space, spaces.Discrete) and not batched:
        return int(next(leaves))
    if isinstance(space, spaces.Dict):
        return {key: _assemble(part, leaves, batched) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_assemble(part, leaves, batched) for part in space)
    leaf = np.array(next(leaves), space.dtype)
    return leaf if batched else leaf.reshape(space.shape or ())


def writer(space: Space, swap_channels: bool) -> Callable[[Array, Any, Any], None]:
    """`write(records, rows, observation)`, for what an environment with this space returns."""
    leaves = [
        (name, json.loads(name or "[]"), swap_channels and _is_image(leaf), _check_for(name, leaf))
        for name, leaf in flatten(space).items()
    ]
    if leaves == [("", [], False, None)]:
        return np.ndarray.__setitem__
    if leaves[0][:3] == ("", [], False) and (whole := leaves[0][3]):
        return lambda records, rows, observation: records.__setitem__(rows, whole(observation))

    def write(records: Array, rows: Any, observation: Any) -> None:
        for name, path, swap, check in leaves:
            leaf = observation
            try:
                for key in path:
                    leaf = leaf[key]
            except (LookupError, TypeError):
                raise UsageError(f"An observation lacks {name}, which its space has.") from None
            leaf = np.asarray(check(leaf)) if check else leaf
            (records[name] if name else records)[rows] = np.moveaxis(leaf, -1, -3) if swap else leaf

    return write


def _check_for(name: str, leaf: Space) -> WholeNumbers | None:
    held_whole = isinstance(leaf, _LEAVES) and raw_dtype(leaf).kind != "f"
    return WholeNumbers(leaf, name) if held_whole and not is_reopening() else None


def _is_image(leaf: Space) -> bool:
    return isinstance(leaf, spaces.Box) and len(leaf.shape) == 3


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


def same_rows(ours: Array, theirs: Array) -> Array:
    """[rows] bools. NaN counts as equal to NaN."""
    same = np.ones(len(ours), bool)
    for a, b in zip(flatten(ours).values(), flatten(theirs).values(), strict=True):
        same &= ((a == b) | ((a != a) & (b != b))).all(tuple(range(1, a.ndim)))
    return same
