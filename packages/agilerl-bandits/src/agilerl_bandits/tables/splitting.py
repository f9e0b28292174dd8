"""Which rows train, which rank the members, and which score the champion.

Copies, near copies and rows with one id stay in one part, so that held-out scores are honest.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from agilerl.plugin_api import Array, UsageError, integer, number
from agilerl_bandits.tables.columns import TypedColumn, is_named_id
from agilerl_bandits.tables.parsing import ParsedTable
from agilerl_bandits.tables.raw import Column
from agilerl_bandits.tables.values import is_gap

_log = logging.getLogger("agilerl")
_HELD_OUT, _MOST_HELD_OUT = 0.3, 20_000
_MOST_HELD_OUT_EVENTS = 200_000
"""A log's row says far less than a labelled one."""
_LARGEST = 1 / 25
"""The share of a table beyond which equal rows are a usual case, which training must meet."""
_BEYOND_CHANCE = 20
"""Equal rows are copies if there are so many times more of them than chance would give."""
_CLOSE, _LOOSE = 0.05, 0.15
"""Shares of a column's rows that may lie between two values."""
_FEWEST_COLUMNS, _FEWEST_VALUES, _FEWEST_PAIRS = 3, 20, 10
_MOST_COLUMNS = 64
"""Measurements that are compared. That many tell any two rows apart."""
_WINDOW, _MOST_PAIRS = 48, 2_000_000
"""Neighbours with which a row is compared, and the most comparisons if there are many rows."""


class Split(NamedTuple):
    train: Array
    select: Array
    score: Array


def split(table: ParsedTable, held_out: object, seed: int) -> Split:
    """Each arm has nearly its share of each part, and a training row if there is room.

    Rows that belong together stay in one part, and of copies that are held out, one counts.
    """
    rows = np.arange(len(table.arms))
    first = rows if table.format == 1 else _first_copies(table)
    counted = first == rows
    groups = pd.factorize(_id_groups(table.ids, len(rows))[first])[0]
    if table.format > 1:
        groups = _with_near_copies(table, groups, rows[counted])
    arms = table.arms[np.unique(groups, return_index=True)[1]]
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
        positions = np.full(len(arms), -1)
        positions[part] = np.arange(len(part))
        kept = rows[counted & (positions[groups] >= 0)]
        return kept[np.argsort(positions[groups[kept]], kind="stable")]

    select, score = (rng.permutation(rows_of(chosen[half::2])) for half in (0, 1))
    return Split(rows[~np.isin(groups, chosen)], select, score)


def split_events(groups: Array, held_out: object, seed: int) -> Split:
    """Whole groups at random, and every row counts. Each part is in a random order.

    Nothing is stratified, since an estimate needs a fair sample of what was logged.
    """
    rng, held = np.random.default_rng([seed]), _count(held_out, len(groups), _MOST_HELD_OUT_EVENTS)
    places = rng.permutation(groups.max() + 1)[groups]
    totals = np.bincount(places).cumsum()
    middle = min(int(totals.searchsorted(held // 2)) + 1, len(totals) - 2)
    end = min(max(int(totals.searchsorted(held)) + 1, middle + 1), len(totals) - 1)
    parts = places >= end, places < middle, (middle <= places) & (places < end)
    return Split(*(rng.permutation(np.flatnonzero(part)) for part in parts))


def event_groups(table: ParsedTable, propensities: Array) -> Array:
    """A number for each row of a log, which rows share if they are not independent.

    Equal rows are usually separate events. But if rows with one context repeat their arm far more
    often than their propensities allow, they were logged twice or the arm stuck to a customer.
    """
    count = len(table.arms)
    groups, contexts = pd.factorize(_id_groups(table.ids, count))[0], _context_codes(table)
    order = np.random.default_rng(0).permutation(count)  # a log may be sorted by its arm
    order = order[np.argsort(contexts[order], kind="stable")]
    pairs = np.stack([order[:-1], order[1:]])
    pairs = pairs[:, contexts[pairs[0]] == contexts[pairs[1]]]
    changes = (table.arms[pairs[0]] != table.arms[pairs[1]]).sum()
    expected = (1 - propensities[pairs[0]]).sum()
    if changes >= min(expected / 2, expected - 4 * expected**0.5):
        return groups
    _log.warning(
        "Rows with the same context nearly always have the same arm, which their propensities do "
        "not explain. They are taken for copies, and held out or trained on together."
    )
    joined = _merge_groups(groups, pairs)
    small = np.bincount(joined)[joined] <= max(2, _LARGEST * count)
    return pd.factorize(np.where(small, joined, groups))[0]


def _count(given: object, rows: int, most: int = _MOST_HELD_OUT) -> int:
    wanted = number("held_out", _HELD_OUT if given is None else given, low=0)
    held = round(wanted * rows) if wanted < 1 else integer("held_out", wanted)
    held = min(held, most) if given is None else held
    if not 2 <= held < rows:
        raise UsageError(
            f"Of {rows:,} rows, {held:,} would be held out. At least 2 must be, and 1 not."
        )
    return held


def _first_copies(table: ParsedTable) -> Array:
    """For each row, the first of which it is a copy, or else itself.

    Where columns have few values, equal rows arise by chance and will again in use. They are no
    copies: to hold them out together would keep a usual case from training.
    """
    rows, contexts = np.arange(len(table.arms)), _context_codes(table)
    if contexts.max() == rows[-1]:
        return rows
    first, sizes = np.unique(contexts, return_index=True, return_counts=True)[1:]
    by_chance = np.full(len(first), float(len(rows)))
    for values in _independent(list(table.columns.values())):
        codes = _codes(values)
        by_chance *= np.bincount(codes)[codes[first]] / len(rows)
    agreed = np.bincount(contexts, table.arms != table.arms[first[contexts]]) == 0
    # Chance does not give every row the same number of times, as repeating a whole table does.
    beyond = 2 if np.gcd.reduce(sizes) > 1 and len(sizes) > 1 / _LARGEST else _BEYOND_CHANCE
    copied = agreed & (sizes > beyond * by_chance) & (sizes <= max(2, _LARGEST * len(rows)))
    if copies := int((sizes[copied] - 1).sum()):
        message = "%s rows are copies of others. None is held out while a copy of it is trained on."
        _log.warning(message, f"{copies:,}")
    return np.where(copied[contexts], first[contexts], rows)


def _context_codes(table: ParsedTable) -> Array:
    """Equal for rows that an agent cannot tell apart."""
    contexts = np.zeros(len(table.arms), int)
    for values in table.columns.values():
        contexts = _pair_codes(contexts, _codes(values))
        if contexts.max() == len(contexts) - 1:
            break
    return contexts


def _with_near_copies(table: ParsedTable, groups: Array, rows: Array) -> Array:
    pairs = _near_pairs(list(table.columns.values()), rows)
    joined = _merge_groups(groups, pairs[:, table.arms[pairs[0]] == table.arms[pairs[1]]])
    small = np.bincount(joined)[joined] <= max(2, _LARGEST * len(groups))
    joined = pd.factorize(np.where(small, joined, groups))[0]
    if copies := int(groups.max() - joined.max()):
        message = "%s rows are nearly copies of others, and are held out or trained on with them."
        _log.warning(message, f"{copies:,}")
    return joined


def _independent(columns: Sequence[TypedColumn]) -> list[TypedColumn]:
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
        or _pair_codes(codes, _codes(values)).max() > codes.max()
    ]


def _codes(values: TypedColumn) -> Array:
    """Equal for rows that an agent cannot tell apart by this column."""
    codes = pd.factorize(values.column.values, use_na_sentinel=False)[0][values.column.codes]
    if values.kind == "category":
        codes = pd.factorize(np.where(np.bincount(codes)[codes] > 1, codes, -1))[0]
    return codes


def _pair_codes(left: Array, right: Array) -> Array:
    return pd.factorize(left * (right.max() + 1) + right)[0]


def _id_groups(ids: Sequence[Column], count: int) -> Array:
    """A number for each row, which rows share if they have the same id, as one customer's do."""
    rows = np.arange(count)
    for column in sorted(ids, key=lambda column: len(column.values)):
        unknown = np.array(list(map(is_gap, column.values)))[column.codes]
        groups = np.where(unknown, len(column.values) + rows, column.codes)
        if 1 < np.bincount(groups).max() <= _LARGEST * count:
            _log.info("Rows with the same %r are held out or trained on together.", column.name)
            return groups
    return rows


def _near_pairs(columns: Sequence[TypedColumn], rows: Array) -> Array:
    """[2, pairs] of those `rows` that are nearly equal, if the table has near copies at all.

    Chance would give many more pairs within `_LOOSE` than within `_CLOSE`. Near copies do not.
    """
    none = np.zeros((2, 0), int)
    measurements = list(filter(_is_measurement, columns))
    if len(measurements) < _FEWEST_COLUMNS:
        return none
    ranks = [_ranks(column, rows) for column in measurements[:_MOST_COLUMNS]]
    order = np.argsort(sum(ranks), kind="stable")
    gaps = range(1, min(_WINDOW, max(_MOST_PAIRS // len(rows), 4)) + 1)
    pairs = np.hstack([np.stack([order[:-gap], order[gap:]]) for gap in gaps])
    for rank in ranks:
        pairs = pairs[:, np.abs(rank[pairs[0]] - rank[pairs[1]]) <= _LOOSE]
    for values in columns:
        if not _is_measurement(values):
            levels = pd.factorize(values.column.values, use_na_sentinel=False)[0]
            left, right = levels[values.column.codes[rows[pairs]]]
            pairs = pairs[:, left == right]
    close = np.all([np.abs(rank[pairs[0]] - rank[pairs[1]]) <= _CLOSE for rank in ranks], axis=0)
    return rows[pairs[:, close]] if close.sum() >= max(_FEWEST_PAIRS, len(close) / 2) else none


def _merge_groups(groups: Array, pairs: Array) -> Array:
    """Each row's group, once the groups of each pair of rows have become one."""
    roots, (left, right) = np.arange(groups.max() + 1), groups[pairs]
    while (roots[left] != roots[right]).any():
        ends = roots[left], roots[right]
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots[groups]


def _is_measurement(values: TypedColumn) -> bool:
    return values.kind != "category" and len(values.column.values) >= _FEWEST_VALUES


def _ranks(values: TypedColumn, rows: Array) -> Array:
    """From 0 to 1, and -1 for a gap."""
    cells = pd.Series(values.column.values[values.column.codes[rows]])
    return cells.rank(pct=True).fillna(-1).to_numpy(np.float32)
