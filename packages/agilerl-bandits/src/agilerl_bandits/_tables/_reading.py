"""Which of a table's columns are read, and how the table as a whole is spelled."""

import collections
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from agilerl.plugin_api import UsageError, refuse_unknown
from agilerl_bandits._form import Array
from agilerl_bandits._tables._cells import Cells, Column, folded, listed
from agilerl_bandits._tables._columns import CHOICES, Parsed, Values
from agilerl_bandits._tables._labels import Label, labelled_rows
from agilerl_bandits._tables._spelling import as_number, is_gap

_log = logging.getLogger("agilerl")


@dataclass
class Reading:
    label: Label
    arms: Array
    """Each row's."""
    columns: dict[str, Values]
    spelling: dict[str, str | None]
    """The table's `decimal` mark and order of `dates`, as far as they are known."""

    @classmethod
    def of(cls, cells: Cells, options: Mapping[str, Any], like: Any = None) -> Self:
        """`like` is an agent's encoding, which has settled the columns and what they are."""
        if options.get("label") is None:
            names = listed([column.name for column in cells.columns])
            raise UsageError(f"Say which column names the right arm, with --label. Found: {names}.")
        place = cells.find(options["label"], "for the label")
        cells = labelled_rows(cells, place)
        if like is None:
            parsed = {c.name: Parsed(cells, c, kind) for c, kind in _wanted(cells, place, options)}
        else:
            own = (cells.columns[cells.find(f.name, "for the agent")] for f in like.features)
            pairs = zip(like.features, own, strict=True)
            parsed = {f.name: Parsed(cells, column, f.kind, f.unit) for f, column in pairs}
        given = {key: _choice(key, options.get(key)) for key in CHOICES}
        spelling = dict(like.spelling if like else given)
        for key in CHOICES:
            shown = {each.shows[key] for each in parsed.values()} - {None}
            spelling[key] = given[key] or (shown.pop() if len(shown) == 1 else spelling[key])
        columns = {name: each.values(spelling, given) for name, each in parsed.items()}
        label, arms = Label.of(cells, cells.columns[place], spelling["decimal"] or "point")
        return cls(label, arms, columns, spelling)


def _choice(key: str, given: Any) -> str | None:
    if given is None:
        return None
    word = {".": "point", ",": "comma", "dot": "point"}.get(folded(given), folded(given))
    refuse_unknown(f"value of {key}", [word], CHOICES[key])
    return word


def _wanted(cells: Cells, label: int, options: Mapping[str, Any]) -> list[tuple[Column, str]]:
    """The features, each with its kind if the user has given that."""

    def places(option: str) -> set[int]:
        given = options.get(option, [])
        whole = any(folded(column.name) == folded(given) for column in cells.columns)
        names = given if isinstance(given, list | tuple) else str(given).split(",")
        return {cells.find(name, f"for {option}") for name in ([given] if whole else names)}

    ignored, categorical, wanted = places("ignore") | {label}, places("categorical"), []
    for place, column in enumerate(cells.columns):
        empty = all(map(is_gap, column.values))
        if place in ignored or (empty and not column.name):
            continue
        if empty:
            _log.warning("Column %r is empty, so it is left out.", column.name)
        elif place not in categorical and _numbers_the_rows(column):
            _log.warning("Column %r only numbers the rows, so it is left out.", column.name)
        elif not column.name:
            _log.warning("Column %d has no name, so it is left out.", place + 1)
        else:
            wanted.append((column, "category" * (place in categorical)))
    counts = collections.Counter(folded(column.name) for column, _ in wanted)
    if repeated := [column.name for column, _ in wanted if counts[folded(column.name)] > 1]:
        raise UsageError(f"Several columns of {cells.name} are named {repeated[0]!r}. Rename one.")
    return wanted


def _numbers_the_rows(column: Column) -> bool:
    """In a table that is sorted by its label, such a column would give the label away."""
    if len(column.values) < len(column.codes):
        return False
    if re.fullmatch(r"unnamed: 0|id|index|row|#|", folded(column.name)):
        return True
    numbers = [as_number(value) for value in column.values[column.codes[:1000]]]
    return len(numbers) >= 20 and all(
        number and numbers[0] and number.point == numbers[0].point + i
        for i, number in enumerate(numbers)
    )
