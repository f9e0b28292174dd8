"""Which actions were legal after each step, so that no other one gives a target its value."""

import json
from collections.abc import Mapping

import numpy as np
from gymnasium import spaces

from agilerl.data.datasets import values as _values
from agilerl.data.datasets.arrays import Stored
from agilerl.data.datasets.dataset import Array, Leaves
from agilerl.data.datasets.names import plain, spelled
from agilerl.envs.masks import NAMES, as_mask
from agilerl.errors import UsageError

_NAMES = spelled({"mask": "actionmask availaction legalactionmask legalactionsmask"})


def masks_among(
    others: Mapping[str, object], space: spaces.Space[object], rows: int
) -> Array | None:
    """[rows or more, actions]: the mask that came with each observation, if there is one."""
    name = next((name for name in others if plain(name.rpartition("/")[2]) in _NAMES), None)
    if name is None or not isinstance(space, spaces.Discrete):
        return None
    stored = Stored(name, others[name])
    if stored.length not in (rows, rows + 1):
        raise UsageError(f"`{name}` has {stored.length:,} rows, but needs {rows:,}.")
    return _values.values(stored, spaces.MultiBinary(int(space.n))) != 0


def next_masks(
    given: Array | None,
    rows: Array,
    known: Array,
    next_obs: Leaves,
    places: Array,
    space: spaces.Space[object],
) -> Array | None:
    """From the `rows` of the `given` masks where `known`, or the `places` of `next_obs`."""
    inner = next((next_obs[path] for key in NAMES if (path := json.dumps([key])) in next_obs), None)
    if isinstance(space, spaces.Discrete) and inner is not None and inner.shape[1:] == (space.n,):
        masks = as_mask(inner[places])
    elif given is not None:
        masks = given.take(rows, axis=0, mode="clip") | ~known[:, None]
    else:
        return None
    masks |= ~masks.any(1, keepdims=True)  # as at the end of a game
    return None if np.all(masks) else masks
