"""Reads a table of steps, in which episodes follow each other and flags mark their ends."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from agilerl.data.datasets import values as _values
from agilerl.data.datasets.arrays import Stored
from agilerl.data.datasets.dataset import TOO_LARGE, Array, Context, Dataset
from agilerl.data.datasets.ends import find_ends
from agilerl.data.datasets.marks import read_marks
from agilerl.data.datasets.masks import masks_among, next_masks
from agilerl.data.datasets.names import find_fields, match_leaves
from agilerl.data.replay import refuse_beyond_memory
from agilerl.envs.spaces import flatten, raw_dtype
from agilerl.errors import UsageError


def read_table(
    source: Mapping[Any, Any],
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
    context: Context,
) -> Dataset:
    fields, others = find_fields(source)
    stored = _headers(fields, observation_space, action_space)
    reward = _values.values(stored["rewards"][""], _values.REWARD)
    action = _values.actions(stored["actions"][""], action_space)
    flagged = {k: own[""] for k, own in stored.items() if k in ("terminals", "timeouts", "dones")}
    others, limit = ({}, None) if context.first_format else (others, context.time_limit)
    marks, outcomes = read_marks(flagged, others, len(reward)), "next_observations" in stored
    done, ended, closing = find_ends(marks, action, reward, outcomes, limit)
    count, rows = len(done), np.arange(len(done))
    # Nothing reads the observation that follows a termination.
    idle = np.r_[False, done] & np.r_[closing, True]
    obs = next_obs = _values.observations(stored["observations"], observation_space, idle)
    _values.point_out_strays(obs, observation_space)

    goes_on = ~ended & (rows < count - 1)
    if outcomes:
        next_obs = _values.observations(stored["next_observations"], observation_space, done)
        for path, leaf in obs.items():  # an end without a flag, or rows in another order
            same = next_obs[path][:-1] == leaf[1:count]
            goes_on[:-1] &= same.all(axis=tuple(range(1, leaf.ndim)))
        kept, after = np.ones(count, bool), rows
    else:
        known = goes_on.copy()
        known[-1] = len(next(iter(obs.values()))) > count
        # A terminal row's next_obs has no value, so its own observation stands in.
        kept, after = (known | done) & ~closing, rows + known
    if not kept.any():
        raise UsageError(
            "No row has a known next observation. Add `next_observations`, or one more row of "
            "`observations`."
        )
    masks = None
    if not context.first_format:
        # A mask is its own row's, so that of what followed is the next row's.
        given = masks_among(others, action_space, count)
        masks = next_masks(
            given, rows[kept] + 1, goes_on[kept], next_obs, after[kept], action_space
        )
    return Dataset(
        next_mask=masks,
        obs=(obs, rows[kept]),
        next_obs=(next_obs, after[kept]),
        action=action[kept],
        reward=reward[kept],
        done=done[kept],
        linked=(goes_on & np.r_[kept[1:], False])[kept],
        returns=_returns(reward, ended, goes_on),
    )


def _headers(
    fields: Mapping[str, Mapping[str, object]],
    observation_space: spaces.Space[Any],
    action_space: spaces.Space[Any],
) -> dict[str, dict[str, Stored]]:
    """The arrays by field and path, once their lengths agree and they are sure to fit."""
    nested = dict.fromkeys(("observations", "next_observations"), observation_space)
    stored, size = {}, 0
    for field, given in fields.items():
        space = (nested | {"actions": action_space}).get(field, _values.REWARD)
        stored[field] = match_leaves(field, given, space)
        size += sum(stored[field][path].cost(raw_dtype(v)) for path, v in flatten(space).items())

    action, first = stored["actions"][""], next(iter(stored["observations"].values()))
    for field, leaves in stored.items():
        longer = field == "observations" and first.length == action.length + 1
        for leaf in leaves.values():
            if leaf.length != (other := first if longer else action).length:
                raise UsageError(
                    f"`{leaf.name}` has {leaf.length:,} rows, but `{other.name}` has "
                    f"{other.length:,}. Every field needs one for each step; only the "
                    "observations may have one more."
                )
    if not action.length:
        raise UsageError("It is empty.")
    refuse_beyond_memory(f"Reading {action.length:,} steps", size, TOO_LARGE)
    return stored


def _returns(reward: Array, ended: Array, goes_on: Array) -> list[float]:
    """After a break without a flag, the next row may lie in the middle of an episode."""
    lasts = (~goes_on).nonzero()[0]
    totals = np.add.reduceat(reward.astype(float), np.r_[0, lasts[:-1] + 1])
    return totals[ended[lasts] & np.r_[True, ended[lasts[:-1]]]].tolist()
