"""Gymnasium spaces as data."""

from typing import Any

import numpy as np
from gymnasium import spaces

from agilerl._errors import UsageError
from agilerl.envs._nested import flatten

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
