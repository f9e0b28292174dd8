"""Which rows train, which rank the members, and which score the champion."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from agilerl.plugin_api import UsageError, integer, number
from agilerl_bandits.form import Array
from agilerl_bandits.tables.cells import Column
from agilerl_bandits.tables.columns import Values
from agilerl_bandits.tables.identifiers import is_named_id
from agilerl_bandits.tables.near import linked, near_pairs
from agilerl_bandits.tables.reading import Reading
from agilerl_bandits.tables.spelling import is_gap

_log = logging.getLogger("agilerl")
_HELD_OUT, _MOST_HELD_OUT = 0.3, 20_000
_LARGEST = 1 / 25
"""The share of a table beyond which equal rows are a usual case, which training must meet."""
_BEYOND_CHANCE = 20
"""Equal rows are copies if there are so many times more of them than chance would give."""


class Split(NamedTuple):
    train: Array
    select: Array
    score: Array


def split(reading: Reading, held_out: object, seed: int) -> Split:
    """Each arm has nearly its share of each part, and a training row if there is room.

    Rows that belong together stay in one part, and of copies that are held out, one counts.
    """
    rows = np.arange(len(reading.arms))
    first = rows if reading.format == 1 else _first_copies(reading)
    counted = first == rows
    groups = pd.factorize(_owners(reading.ids, len(rows))[first])[0]
    if reading.format > 1:
        groups = _with_near_copies(reading, groups, rows[counted])
    arms = reading.arms[np.unique(groups, return_index=True)[1]]
    held = _count(held_out, int(counted.sum()))

    rng = np.random.default_rng([seed])
    order = rng.permutation(len(arms))
    order = order[np.argsort(arms[order], kind="stable")]
    sizes = np.bincount(arms)
    within = np.arange(len(arms)) - (sizes.cumsum() - sizes)[arms[order]]
    queue = np.argsort((within + 1) / sizes[arms[order]], kind="stable")
    taken = np.bincount(groups[counted])[order[queue]].cumsum().searchsorted(held) + 1
    chosen = order[np.sort(queue[: min(max(taken, 2), len(arms) - 1)])]

    def rows_of(part: Array) -> Array:
        places = np.full(len(arms), -1)
        places[part] = np.arange(len(part))
        own = rows[counted & (places[groups] >= 0)]
        return own[np.argsort(places[groups[own]], kind="stable")]

    select, score = (rng.permutation(rows_of(chosen[half::2])) for half in (0, 1))
    return Split(rows[~np.isin(groups, chosen)], select, score)


def _count(given: object, rows: int) -> int:
    wanted = number("held_out", _HELD_OUT if given is None else given, low=0)
    held = round(wanted * rows) if wanted < 1 else integer("held_out", wanted)
    held = min(held, _MOST_HELD_OUT) if given is None else held
    if not 2 <= held < rows:
        raise UsageError(
            f"Of {rows:,} rows, {held:,} would be held out. At least 2 must be, and 1 not."
        )
    return held


def _first_copies(reading: Reading) -> Array:
    """For each row, the first of which it is a copy, or else itself.

    Where columns have few values, equal rows arise by chance and will again in use. They are no
    copies: to hold them out together would keep a usual case from training.
    """
    rows = np.arange(len(reading.arms))
    contexts = np.zeros_like(rows)
    for values in reading.columns.values():
        contexts = _pairs(contexts, _codes(values))
        if contexts.max() == rows[-1]:
            return rows
    first, sizes = np.unique(contexts, return_index=True, return_counts=True)[1:]
    by_chance = np.full(len(first), float(len(rows)))
    for values in _independent(list(reading.columns.values())):
        codes = _codes(values)
        by_chance *= np.bincount(codes)[codes[first]] / len(rows)
    agreed = np.bincount(contexts, reading.arms != reading.arms[first[contexts]]) == 0
    # Chance does not give every row the same number of times, as repeating a whole table does.
    beyond = 2 if np.gcd.reduce(sizes) > 1 and len(sizes) > 1 / _LARGEST else _BEYOND_CHANCE
    copied = agreed & (sizes > beyond * by_chance) & (sizes <= max(2, _LARGEST * len(rows)))
    if copies := int((sizes[copied] - 1).sum()):
        message = "%s rows are copies of others. None is held out while its like is trained on."
        _log.warning(message, f"{copies:,}")
    return np.where(copied[contexts], first[contexts], rows)


def _with_near_copies(reading: Reading, groups: Array, rows: Array) -> Array:
    pairs = near_pairs(list(reading.columns.values()), rows)
    joined = linked(groups, pairs[:, reading.arms[pairs[0]] == reading.arms[pairs[1]]])
    small = np.bincount(joined)[joined] <= max(2, _LARGEST * len(groups))
    joined = pd.factorize(np.where(small, joined, groups))[0]
    if copies := int(groups.max() - joined.max()):
        message = "%s rows are nearly copies of others, and are held out or trained on with them."
        _log.warning(message, f"{copies:,}")
    return joined


def _independent(columns: Sequence[Values]) -> list[Values]:
    """Without the categories that follow from the finest, as a region does from its town."""
    categories = [v for v in columns if v.kind == "category" and not is_named_id(v.column)]
    if not categories:
        return list(columns)
    finest = max(categories, key=lambda values: len(values.column.values))
    codes = _codes(finest)
    return [
        values
        for values in columns
        if values is finest
        or values.kind != "category"
        or _pairs(codes, _codes(values)).max() > codes.max()
    ]


def _codes(values: Values) -> Array:
    """Equal for rows that an agent cannot tell apart by this column."""
    codes = pd.factorize(values.column.values, use_na_sentinel=False)[0][values.column.codes]
    if values.kind == "category":
        codes = pd.factorize(np.where(np.bincount(codes)[codes] > 1, codes, -1))[0]
    return codes


def _pairs(left: Array, right: Array) -> Array:
    return pd.factorize(left * (right.max() + 1) + right)[0]


def _owners(ids: Sequence[Column], count: int) -> Array:
    """A number for each row, which rows share if they have the same id, as one customer's do."""
    rows = np.arange(count)
    for column in sorted(ids, key=lambda column: len(column.values)):
        unknown = np.array(list(map(is_gap, column.values)))[column.codes]
        owners = np.where(unknown, len(column.values) + rows, column.codes)
        if 1 < np.bincount(owners).max() <= _LARGEST * count:
            _log.info("Rows with the same %r are held out or trained on together.", column.name)
            return owners
    return rows
