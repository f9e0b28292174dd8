"""Knows a vector environment's observations again, when a loop hands on copies of them.

The originals carry the episodes' last observations, truncations and infos. Copies have lost those.
"""

import threading
import warnings
from collections.abc import Mapping
from types import MappingProxyType

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_marl.envs.joint import cuts_of, reached
from agilerl_marl.envs.team import Shown
from agilerl_marl.envs.trees import ByAgent, array, leaves


class _Latest(threading.local):
    before: Shown | None = None
    now: Shown | None = None
    rewards: ByAgent = MappingProxyType({})
    stored = awaited = False
    """Whether the loop has stored this step, and the one before it."""


_latest = _Latest()


def note(shown: Shown, rewards: ByAgent | None = None) -> None:
    """What a step gave or, without `rewards`, a reset."""
    _latest.before, _latest.now = _latest.now if rewards else None, shown
    _latest.rewards, _latest.awaited, _latest.stored = rewards or {}, _latest.stored, False


def original(observations: ByAgent) -> ByAgent:
    """The latest observations, if these are a copy of them."""
    return _known_as(observations, _latest.now)


def original_step(
    obs: ByAgent, next_obs: ByAgent, rewards: ByAgent, dones: ByAgent
) -> tuple[ByAgent, ByAgent]:
    """The same for a step that is about to be stored."""
    first, _latest.stored = not _latest.stored, True
    if isinstance(next_obs, Shown) or _latest.now is None or not _same(rewards, _latest.rewards):
        return obs, next_obs
    if (found := original(next_obs)) is _latest.now:
        return _known_as(obs, _latest.before), found
    if first and _latest.awaited:
        _refuse_if_it_matters(_latest.now, next_obs, dones)
    return obs, next_obs


def point_out_reuse(earlier: object, later: object) -> None:
    """Two steps' observations. An array that is in both has lost its earlier values."""
    arrays = {id(leaf) for leaf in leaves(earlier) if isinstance(leaf, np.ndarray)}
    if any(id(leaf) in arrays for leaf in leaves(later)):
        warnings.warn(
            "Two steps have the very same array as an observation. If the environment writes each "
            "observation over the last, copy them as they come.",
            stacklevel=3,
        )


def _known_as(observations: ByAgent, shown: Shown | None) -> ByAgent:
    if shown is None or isinstance(observations, Shown) or not isinstance(observations, Mapping):
        return observations
    return shown if _same(observations, shown) else observations


def _same(given: ByAgent, own: ByAgent) -> bool:
    if given.keys() != own.keys():
        return False
    theirs, ours = ([array(x) for a in own for x in leaves(each[a])] for each in (given, own))
    return len(theirs) == len(ours) and all(
        (a.shape == b.shape and a.dtype.kind in "biuf")
        and np.array_equal(a, b.astype(a.dtype) if a.dtype.kind == "f" else b, equal_nan=True)
        for a, b in zip(theirs, ours, strict=True)
    )


def _refuse_if_it_matters(shown: Shown, given: ByAgent, dones: ByAgent) -> None:
    kept, finals = cuts_of({a: own for a, own in given.items() if own is not None}), reached(shown)
    for agent, cut in cuts_of(shown).items():
        if cut is None or kept.get(agent, True) is not None:
            continue
        valued = cut & (array(dones.get(agent, 0)).ravel() == 0)
        pairs = zip(leaves(shown[agent]), leaves(finals[agent]), strict=True)
        if not all(np.array_equal(a[valued], b[valued], equal_nan=True) for a, b in pairs):
            raise UsageError(
                "An episode was cut short and its environment was reset, so this next_obs is the "
                "start of the next episode. Prepare observations in a wrapper of the environment, "
                "and pass them on as they come."
            )
