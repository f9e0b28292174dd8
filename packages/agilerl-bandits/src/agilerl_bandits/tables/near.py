"""Rows that are one row measured or rounded again: alike in every column, though not equal."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from agilerl_bandits.form import Array
from agilerl_bandits.tables.columns import Values

_CLOSE, _LOOSE = 0.05, 0.15
"""Shares of a column's rows that may lie between two values."""
_FEWEST_COLUMNS, _FEWEST_VALUES, _FEWEST_PAIRS = 3, 20, 10
_MOST_COLUMNS = 64
"""Of measurements. So many tell any two rows apart."""
_WINDOW, _MOST_PAIRS = 48, 2_000_000
"""Neighbours with which a row is compared, and the most comparisons if there are many rows."""


def near_pairs(columns: Sequence[Values], rows: Array) -> Array:
    """[2, pairs] of those `rows` that are nearly equal, if the table has near copies at all.

    Rows that are close by chance have many more neighbours a little further off. Copies have not.
    """
    none = np.zeros((2, 0), int)
    fine = [own for own in columns if _is_measurement(own)]
    if len(fine) < _FEWEST_COLUMNS:
        return none
    ranks = [_ranks(own, rows) for own in fine[:_MOST_COLUMNS]]
    order = np.argsort(sum(ranks), kind="stable")
    gaps = range(1, min(_WINDOW, max(_MOST_PAIRS // len(rows), 4)) + 1)
    pairs = np.hstack([np.stack([order[:-gap], order[gap:]]) for gap in gaps])
    for own in ranks:
        pairs = pairs[:, np.abs(own[pairs[0]] - own[pairs[1]]) <= _LOOSE]
    for values in columns:
        if not _is_measurement(values):
            levels = pd.factorize(values.column.values, use_na_sentinel=False)[0]
            left, right = levels[values.column.codes[rows[pairs]]]
            pairs = pairs[:, left == right]
    close = np.all([np.abs(own[pairs[0]] - own[pairs[1]]) <= _CLOSE for own in ranks], axis=0)
    return rows[pairs[:, close]] if close.sum() >= max(_FEWEST_PAIRS, len(close) / 2) else none


def linked(groups: Array, pairs: Array) -> Array:
    """Each row's group, once the groups of each pair of rows have become one."""
    roots, (left, right) = np.arange(groups.max() + 1), groups[pairs]
    while (roots[left] != roots[right]).any():
        ends = roots[left], roots[right]
        np.minimum.at(roots, np.maximum(*ends), np.minimum(*ends))
        while (roots[roots] != roots).any():
            roots = roots[roots]
    return roots[groups]


def _is_measurement(values: Values) -> bool:
    return values.kind != "category" and len(values.column.values) >= _FEWEST_VALUES


def _ranks(values: Values, rows: Array) -> Array:
    """From 0 to 1, and -1 for a gap."""
    cells = pd.Series(values.column.values[values.column.codes[rows]])
    return cells.rank(pct=True).fillna(-1).to_numpy(np.float32)
