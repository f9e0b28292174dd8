"""Finds the fields, the leaves of observations and action masks, under their usual names."""

import json
import logging
import re
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from agilerl.data.datasets.arrays import (
    LazyArray,
    read_values,
    reading,
)
from agilerl.data.datasets.dataset import Leaves
from agilerl.envs.masks import NAMES, as_mask
from agilerl.envs.spaces import Array, flatten, path_of
from agilerl.errors import UsageError, nearest

_log = logging.getLogger("agilerl")

NamedArrays = Mapping[str, object]
"""Arrays that are not yet read, under their full names in the source, such as `Obs/arm`."""

_SPELLINGS = {
    "observations": "observation obs state",
    "next_observations": "nextobservation nextobs obsnext nextstate",
    "actions": "action act",
    "rewards": "reward rew",
    "terminals": "terminal termination terminated isterminal",
    "timeouts": "timeout truncation truncated",
    "dones": "done",
}


def by_spelling(spellings: Mapping[str, str]) -> dict[str, str]:
    """From each normalized spelling, and its plural, to what it names."""
    return {
        spelling + plural: meaning
        for meaning, words in spellings.items()
        for spelling in words.split()
        for plural in ("", "s")
    }


_FIELDS = by_spelling(_SPELLINGS)
_MASK_NAMES = by_spelling({"mask": "actionmask availaction legalactionmask legalactionsmask"})


def normalized(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_field(name: str) -> bool:
    return normalized(name.partition("/")[0]) in _FIELDS


def find_fields(source: NamedArrays) -> tuple[dict[str, NamedArrays], NamedArrays]:
    """Each field's arrays, and the arrays that belong to no field."""
    with reading("the list of arrays"):
        keys = {key: str(key).partition("/")[0] for key in source}
    heads: dict[str, str] = {}
    seen = [name for name in map(normalized, keys.values()) if _FIELDS.get(name) == "observations"]
    both = len({"state" in name for name in seen}) == 2  # then the states are a simulator's
    for head in keys.values():
        field = None if both and "state" in normalized(head) else _FIELDS.get(normalized(head))
        if field and heads.setdefault(field, head) != head:
            raise UsageError(f"`{heads[field]}` and `{head}` both name the {field}. Keep only one.")
    others = [head for head in dict.fromkeys(keys.values()) if head not in heads.values()]
    for field in ("observations", "actions", "rewards"):
        if field not in heads:
            names = [*heads.values(), *others]
            found = ", ".join(names[:12]) + ", ..." * (len(names) > 12) or "none"
            hint = " For a Minari dataset, give its folder." * ("episode_0" in others)
            raise UsageError(f"There is no `{field}` among the keys ({found}).{hint}")
    if (field := "next_observations") not in heads and (match := nearest(field, others, 0.8)):
        _log.warning(f"The dataset's `{match}` is not read. If it holds the {field}, rename it.")

    fields: dict[str, dict[str, object]] = {field: {} for field in heads}
    rest: dict[str, object] = {}
    for key, head in keys.items():
        with reading(f"`{key}`"):
            arrays = rest if head in others else fields[_FIELDS[normalized(head)]]
            arrays |= named_leaves(str(key), source[key])
    return dict(fields), rest


def named_leaves(name: str, value: object) -> dict[str, object]:
    return {_slashed(path): leaf for path, leaf in flatten({name: value}).items()}


def _slashed(path: str) -> str:
    return "/".join(map(str, path_of(path)))


def match_leaves(
    field: str, given: NamedArrays, space: spaces.Space[object]
) -> dict[str, LazyArray]:
    """The array for each leaf of `space`, by the leaf's path."""
    wanted = {_slashed(path): path for path in flatten(space)}
    lowered = {tail.lower(): tail for tail in wanted}
    found = {}
    for name in given:
        # Minari's HDF5 files name the parts of a tuple `_index_0`, `_index_1`, ...
        tail = re.sub(r"/_index_(?=\d)", "/", name).partition("/")[2]
        found[tail if tail in wanted else lowered.get(tail.lower(), tail)] = name
    if found.keys() != wanted.keys() or len(found) < len(given):
        expected = ", ".join(f"`{field}/{tail}`" if tail else "one array" for tail in wanted)
        names = ", ".join(f"`{name}`" for name in given) or "nothing"
        raise UsageError(f"For the {field} the task needs {expected}, but the data has {names}.")
    return {path: LazyArray(found[tail], given[found[tail]]) for tail, path in wanted.items()}


def find_masks(others: NamedArrays, space: spaces.Space[object], rows: int) -> Array | None:
    """[rows or more, actions]: the mask that came with each observation, if there is one."""
    name = next(
        (name for name in others if normalized(name.rpartition("/")[2]) in _MASK_NAMES), None
    )
    if name is None or not isinstance(space, spaces.Discrete):
        return None
    array = LazyArray(name, others[name])
    if array.length not in (rows, rows + 1):
        raise UsageError(f"`{name}` has {array.length:,} rows, but needs {rows:,}.")
    return read_values(array, spaces.MultiBinary(int(space.n))) != 0


def next_masks(
    given: Array | None,
    rows: Array,
    known: Array,
    next_obs: Leaves,
    indices: Array,
    space: spaces.Space[object],
) -> Array | None:
    """The legal actions after each step, so that no illegal one gives a target its value.

    They come from `next_obs` at `indices` if that holds masks, or else from the `rows` of the
    `given` masks where `known`. None means that every action is always legal.
    """
    inner = next((next_obs[path] for key in NAMES if (path := json.dumps([key])) in next_obs), None)
    if isinstance(space, spaces.Discrete) and inner is not None and inner.shape[1:] == (space.n,):
        masks = as_mask(inner[indices])
    elif given is not None:
        masks = given.take(rows, axis=0, mode="clip") | ~known[:, None]
    else:
        return None
    masks |= ~masks.any(1, keepdims=True)  # as at the end of a game
    return None if np.all(masks) else masks
