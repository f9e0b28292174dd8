"""The spaces of a dataset that comes without a task."""

import json
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from agilerl.data.datasets.arrays import LazyArray, read_values
from agilerl.data.datasets.fields import NamedArrays
from agilerl.envs.spaces import Space, nest
from agilerl.errors import UsageError, integer

_MOST_CHOICES = 1024


class Spaces(NamedTuple):
    observation_space: Space
    action_space: Space


def infer_spaces(fields: Mapping[str, NamedArrays], box_actions: bool) -> Spaces:
    """Actions reach as far as the logged ones. One column of whole numbers is a choice, unless
    the learner needs `box_actions`.
    """
    leaves = {}
    for name, value in fields["observations"].items():
        path, array = name.split("/")[1:], LazyArray(name, value)
        low, high, dtype = (0, 255, np.uint8) if array.dtype == np.uint8 else _ANY_NUMBER
        leaves[json.dumps(path) if path else ""] = spaces.Box(low, high, _row(array), dtype)
    if len(fields["actions"]) != 1:
        raise UsageError("The actions must be one array.")
    actions = LazyArray(*next(iter(fields["actions"].items())))
    if not actions.length:
        raise UsageError("It is empty.")
    return Spaces(_as_space(nest(leaves)), _action_space(actions, box_actions))


_ANY_NUMBER = -np.inf, np.inf, np.float32


def _row(array: LazyArray) -> tuple[int, ...]:
    return array.shape[1:] or (1,)


def _as_space(tree: Space | Mapping[str, Space]) -> Space:
    if isinstance(tree, spaces.Space):
        return tree
    return spaces.Dict({key: _as_space(part) for key, part in tree.items()})


def _action_space(actions: LazyArray, box_actions: bool) -> Space:
    values = read_values(actions, spaces.Box(-np.inf, np.inf, _row(actions)))
    low, high = values.min(0), values.max(0)
    is_choice = low.size == 1 and np.array_equal(values, values.round()) and not box_actions
    if is_choice and (count := int(high.item() - low.item()) + 1) <= _MOST_CHOICES:
        return spaces.Discrete(count, start=int(low.item()))
    return spaces.Box(low, high)


def stated_actions(given: object, inferred: Space) -> Space:
    """`given` is a number of choices, or the lower and the upper bound."""
    if not isinstance(given, list):
        return spaces.Discrete(integer("environment.actions", given))
    try:
        low, high = (np.broadcast_to(np.float32(bound), inferred.shape or (1,)) for bound in given)
        return spaces.Box(low.copy(), high.copy())
    except (TypeError, ValueError):
        raise UsageError(
            "environment.actions is a number of choices, or [low, high] with one number or one for "
            f"each action in both, not {given!r}."
        ) from None
