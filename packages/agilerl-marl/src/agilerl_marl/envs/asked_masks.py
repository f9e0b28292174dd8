"""Action masks that an environment gives only when it is asked, by a method or an attribute."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_marl.envs.forms import layers
from agilerl_marl.envs.trees import ByAgent

_NAMES = ("action_masks", "action_mask", "get_action_mask", "get_avail_actions")

AskedMasks = Callable[[Sequence[Any]], ByAgent]
"""From the agents that are about to act to their masks."""


def asked_masks(env: Any, one_mover: bool) -> AskedMasks | None:
    """A method may take the agent. Or it gives every agent's mask, or that of the `one_mover`."""
    found = ((own, name) for own in layers(env) for name in _NAMES if _has(own, name))
    holder, name = next(found, (None, ""))
    if holder is None:
        return None
    method, ids = getattr(holder, name), list(env.possible_agents)
    if callable(method) and inspect.signature(method).parameters:
        by_place = not hasattr(holder, "possible_agents") and not _has_keys(holder)
        return lambda agents: {a: method(ids.index(a) if by_place else a) for a in agents}

    def masks(agents: Sequence[Any]) -> ByAgent:
        given = method() if callable(method) else getattr(holder, name)
        if given is None or (isinstance(given, Mapping) and not given.keys().isdisjoint(ids)):
            return given or {}
        if not isinstance(given, Mapping) and len(given) == len(ids) and np.ndim(given[0]):
            return dict(zip(ids, given, strict=True))
        if one_mover or len(ids) == 1:
            return dict.fromkeys(agents, given)
        raise UsageError(
            f"The environment's `{name}` does not say whose action_mask it gives. Let it take the "
            "agent, or give a dict by agent."
        )

    return lambda agents: masks(agents) if agents else {}


def _has(layer: object, name: str) -> bool:
    """Itself, rather than by a wrapper's passing on of attributes."""
    own = inspect.getattr_static(layer, name, None)
    return callable(own) or isinstance(own, property | staticmethod | Mapping)


def _has_keys(env: object) -> bool:
    return isinstance(getattr(env, "action_space", None), Mapping)
