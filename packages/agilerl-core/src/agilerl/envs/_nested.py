"""Dict and Tuple values as flat tables, so that all other code handles only named arrays.

A leaf's name is a prefix and its path in JSON: `obs["arm", 0]`. A value that is not nested is
named by the prefix alone.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from agilerl._errors import UsageError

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
