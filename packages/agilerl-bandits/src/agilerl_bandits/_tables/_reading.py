"""Decides what each column of a table is, and refuses to guess where that is open."""

import collections
import logging
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from agilerl.plugin_api import UsageError, refuse_unknown
from agilerl_bandits._form import Array
from agilerl_bandits._tables._cells import Cells, Column, folded, listed
from agilerl_bandits._tables._labels import Label, labelled_rows
from agilerl_bandits._tables._spelling import as_category, as_days, as_number, day_first, is_gap

_log = logging.getLogger("agilerl")
_CHOICES = {"decimal": ("point", "comma"), "dates": ("dmy", "mdy")}
_FEW_LEVELS, _RECURRING = 12, 0.02
"""Numbers mixed with text are categories if there are so few levels, and each text is so common."""


class Values(NamedTuple):
    """A column whose distinct values are floats, with NaN for a gap, or else categories' text."""

    kind: str
    """number, date or category"""
    column: Column


@dataclass
class Reading:
    label: Label
    arms: Array
    """Each row's."""
    columns: dict[str, Values]
    spelling: dict[str, str | None]
    """The table's `decimal` mark and order of `dates`, as far as they are known."""

    @classmethod
    def of(
        cls, cells: Cells, options: Mapping[str, Any], like: Mapping[str, str] | None = None
    ) -> Self:
        """`like` has the columns to read and their kinds, where an agent has settled those."""
        if options.get("label") is None:
            names = listed([column.name for column in cells.columns])
            raise UsageError(f"Say which column names the right arm, with --label. Found: {names}.")
        place = _place(cells, options["label"], "for the label")
        cells = labelled_rows(cells, place)
        if like is None:
            kinds = _wanted(cells, place, options)
        else:
            kinds = [(n, cells.find(n, "for the agent to read"), kind) for n, kind in like.items()]
        parsed = {name: _Parsed(cells, column, kind) for name, column, kind in kinds}
        spelling = {key: _choice(key, options.get(key)) for key in _CHOICES}
        columns = {
            name: own.values(list(parsed.values()), spelling) for name, own in parsed.items()
        }
        for key in _CHOICES:
            shown = {own.shows[key] for own in parsed.values()} - {None}
            spelling[key] = spelling[key] or (shown.pop() if len(shown) == 1 else None)
        label, arms = Label.of(cells, cells.columns[place], spelling["decimal"] or "point")
        return cls(label, arms, columns, spelling)


def _place(cells: Cells, name: Any, purpose: str) -> int:
    return list(map(id, cells.columns)).index(id(cells.find(name, purpose)))


def _choice(key: str, given: Any) -> str | None:
    if given is None:
        return None
    word = {".": "point", ",": "comma", "dot": "point"}.get(folded(given), folded(given))
    refuse_unknown(f"value of {key}", [word], _CHOICES[key])
    return word


def _wanted(cells: Cells, label: int, options: Mapping[str, Any]) -> list[tuple[str, Column, str]]:
    """The features, each with its kind if the user has given that."""

    def places(option: str) -> set[int]:
        given = options.get(option, [])
        whole = any(folded(column.name) == folded(given) for column in cells.columns)
        names = given if isinstance(given, list | tuple) else str(given).split(",")
        return {_place(cells, name, f"for {option}") for name in ([given] if whole else names)}

    ignored, categorical, wanted = places("ignore") | {label}, places("categorical"), []
    for place, column in enumerate(cells.columns):
        if place in ignored or all(map(is_gap, column.values)):
            continue
        if place not in categorical and _numbers_the_rows(column):
            _log.warning("Column %r only numbers the rows, so it is left out.", column.name)
        elif not column.name:
            _log.warning("Column %d has no name, so it is left out.", place + 1)
        else:
            wanted.append((column.name, column, "category" * (place in categorical)))
    counts = collections.Counter(folded(name) for name, *_ in wanted)
    if repeated := [name for name, *_ in wanted if counts[folded(name)] > 1]:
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


class _Parsed:
    """One column, with its kind decided and its spelling perhaps still open."""

    def __init__(self, cells: Cells, column: Column, kind: str) -> None:
        self._cells, self._column = cells, column
        self.shows: dict[str, str | None] = dict.fromkeys(_CHOICES)
        for place, value in enumerate(column.values):
            if isinstance(value, list | tuple | dict | bytes | np.ndarray):
                where = cells.where(column, place)
                raise UsageError(f"{where} is not one value. Split it up, or use --ignore.")
        self.kind = kind or self._decide()
        if self.kind == "category":
            return
        self._filled = [i for i, v in enumerate(column.values) if not is_gap(v, True)]
        read = as_number if self.kind == "number" else lambda value: as_days(value, None)
        self._read: list[Any] = [read(value) for value in column.values[self._filled]]
        if None in self._read:
            raise self._misfit(self._filled[self._read.index(None)], f"is not a {self.kind}", kind)
        if self.kind == "number":
            units = [(n.unit, i) for n, i in zip(self._read, self._filled, strict=True) if n.unit]
            if other := next((i for unit, i in units if unit != units[0][0]), None):
                raise self._misfit(other, f"has another unit than {units[0][0]!r}", kind)
            signs = [
                math.isnan(n.comma) if math.isnan(n.point + n.comma) else None for n in self._read
            ]
            self._settle("decimal", signs, kind)
        else:
            self._settle("dates", list(map(day_first, column.values[self._filled])), kind)

    def _decide(self) -> str:
        column = self._column
        counts = np.bincount(column.codes)
        filled = [i for i, value in enumerate(column.values) if not is_gap(value, True)]
        sample = filled[:: -(-len(filled) // 2000) or 1]
        numbers = {i: number for i in sample if (number := as_number(column.values[i]))}
        dates = [i for i in sample if as_days(column.values[i], None) is not None]
        units = collections.Counter(number.unit for number in numbers.values() if number.unit)
        usual = {"", *(unit for unit, _ in units.most_common(1))}
        numbers = {i: number for i, number in numbers.items() if number.unit in usual}
        if 2 * max(len(numbers), len(dates)) < max(len(sample), 1):
            return "category"
        kind, fitting = ("date", dates) if len(dates) > len(numbers) else ("number", numbers)
        others = [i for i in sample if i not in fitting]
        common = others and counts[others].min() >= max(2, _RECURRING * len(column.codes))
        if common and len(filled) <= _FEW_LEVELS:
            _log.warning(
                "Column %r has text among its %ss (%s), so it is read as categories.",
                *(column.name, kind, listed(column.values[others].tolist())),
            )
            return "category"
        return kind

    def _settle(self, key: str, signs: list[bool | None], fixed: str) -> None:
        """`signs` says of each value whether it fits only the first choice, or only the second."""
        if True in signs and False in signs:
            one, other = (self._filled[signs.index(sign)] for sign in (True, False))
            rare, usual = (one, other) if signs.count(True) < signs.count(False) else (other, one)
            raise self._misfit(rare, f"is not spelled as {self._column.values[usual]!r} is", fixed)
        if True in signs or False in signs:
            self.shows[key] = _CHOICES[key][False in signs]

    def _misfit(self, value: int, cause: str, fixed: str) -> UsageError:
        name = self._column.name
        options = f", or give --categorical {name!r} or --ignore {name!r}" * (not fixed)
        where = self._cells.where(self._column, value)
        return UsageError(
            f"{where} {cause}, though that column has {self.kind}s. "
            f"Correct or empty the cell{options}."
        )

    def values(self, table: list["_Parsed"], given: Mapping[str, str | None]) -> Values:
        """Where its own cells leave the spelling open, the user decides, or else other columns."""
        column, key = self._column, "dates" if self.kind == "date" else "decimal"
        shown = {other.shows[key] for other in table} - {None}
        choice = self.shows[key] or given[key] or (shown.pop() if len(shown) == 1 else None)
        if self.kind == "category":
            texts = ["" if is_gap(v) else as_category(v, choice or "point") for v in column.values]
            return Values(self.kind, Column(column.name, np.array(texts, object), column.codes))
        if given[key] and choice != given[key]:
            raise UsageError(f"Column {column.name!r} is spelled as {choice}, not {given[key]}.")
        read = self._numbers(choice) if self.kind == "number" else self._dates(choice)
        values = np.full(len(column.values), math.nan)
        values[self._filled] = read
        return Values(self.kind, Column(column.name, values, column.codes))

    def _numbers(self, mark: str | None) -> list[float]:
        for number, place in zip(self._read, self._filled, strict=True):
            # Where commas are decimal marks, spreadsheets separate cells by semicolons.
            usual = self._cells.separator != ";" and abs(number.point) < abs(number.comma)
            if mark is None and number.point != number.comma and not usual:
                raise UsageError(
                    f"{self._cells.where(self._column, place)} may be {number.point:g} or "
                    f"{number.comma:g}. Give --decimal point or --decimal comma."
                )
        return [number.comma if mark == "comma" else number.point for number in self._read]

    def _dates(self, order: str | None) -> list[Any]:
        days = list(self._read)
        for i, place in enumerate(self._filled):
            if math.isnan(days[i]) and order is None:
                raise UsageError(
                    f"{self._cells.where(self._column, place)} may have its day or its month "
                    "first. Give --dates dmy or --dates mdy."
                )
            days[i] = as_days(self._column.values[place], order) if math.isnan(days[i]) else days[i]
        return days
