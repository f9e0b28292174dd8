"""Finds the fields, and the leaves of observations, under the names that people give them."""

import json
import logging
import re
from collections.abc import Mapping
from typing import Any

from gymnasium import spaces

from agilerl.data.datasets.arrays import Stored, reading
from agilerl.envs.spaces import flatten
from agilerl.errors import UsageError, nearest

_log = logging.getLogger("agilerl")
_SPELLINGS = {
    "observations": "observation obs state",
    "next_observations": "nextobservation nextobs obsnext nextstate",
    "actions": "action act",
    "rewards": "reward rew",
    "terminals": "terminal termination terminated isterminal",
    "timeouts": "timeout truncation truncated",
    "dones": "done",
}


def spelled(spellings: Mapping[str, str]) -> dict[str, str]:
    """From each plain spelling, and its plural, to what it names."""
    return {
        spelling + plural: meaning
        for meaning, words in spellings.items()
        for spelling in words.split()
        for plural in ("", "s")
    }


_FIELDS = spelled(_SPELLINGS)


def plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def is_field(name: str) -> bool:
    return plain(name.partition("/")[0]) in _FIELDS


def find_fields(source: Mapping[Any, Any]) -> tuple[dict[str, dict[str, Any]], dict[str, Any]]:
    """By field, its arrays under their full names, such as `Obs/arm`. Then the other arrays."""
    with reading("the list of arrays"):
        keys = {key: str(key).partition("/")[0] for key in source}
    heads: dict[str, str] = {}
    seen = [name for name in map(plain, keys.values()) if _FIELDS.get(name) == "observations"]
    both = len({"state" in name for name in seen}) == 2  # then the states are a simulator's
    for head in keys.values():
        field = None if both and "state" in plain(head) else _FIELDS.get(plain(head))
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

    fields: dict[str, dict[str, Any]] = {field: {} for field in heads}
    rest: dict[str, Any] = {}
    for key, head in keys.items():
        with reading(f"`{key}`"):
            own = rest if head in others else fields[_FIELDS[plain(head)]]
            own |= named_leaves(str(key), source[key])
    return fields, rest


def named_leaves(name: str, value: Any) -> dict[str, Any]:
    return {_slashed(path): leaf for path, leaf in flatten({name: value}).items()}


def _slashed(path: str) -> str:
    return "/".join(map(str, json.loads(path or "[]")))


def match_leaves(
    field: str, given: Mapping[str, Any], space: spaces.Space[Any]
) -> dict[str, Stored]:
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
    return {path: Stored(found[tail], given[found[tail]]) for tail, path in wanted.items()}
