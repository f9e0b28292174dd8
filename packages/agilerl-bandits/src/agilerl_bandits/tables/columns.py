"""Decides what one column is, and refuses to guess where that is open."""

import collections
import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_bandits.form import Array
from agilerl_bandits.tables.cells import Cells, Column, is_nested, listed
from agilerl_bandits.tables.spelling import (
    Number,
    as_category,
    as_days,
    as_number,
    day_first,
    is_gap,
)

_log = logging.getLogger("agilerl")
CHOICES = {"decimal": ("point", "comma"), "dates": ("dmy", "mdy")}
_FEW_LEVELS, _RECURRING = 12, 0.02
"""Numbers mixed with text are categories if there are so few levels, and each text is so common."""
_VERSIONS = 100
"""The most levels at which 3.1 beside 3.10 marks a category, and not careless typing."""
_SAMPLE = 2000
"""Distinct values that decide a column's kind."""

Spelling = Mapping[str, str | None]
"""For each of `CHOICES`, the one that holds, if that is known."""


class Values(NamedTuple):
    """A column whose distinct values are floats, with NaN for a gap, or else categories' text."""

    kind: str
    """number, date or category"""
    column: Column
    unit: str = ""


class Parsed:
    """One column, with its kind decided and its spelling perhaps still open.

    A `kind` and `unit` are given where a user or an agent has settled them. With `zeros`, 3.10 is
    not 3.1, and 007 is a code.
    """

    def __init__(
        self, cells: Cells, column: Column, kind: str = "", unit: str = "", zeros: bool = True
    ) -> None:
        self._cells, self._column, self._fixed, self._unit = cells, column, bool(kind), unit
        self._zeros = zeros
        self.shows: dict[str, str | None] = dict.fromkeys(CHOICES)
        for place, value in enumerate(column.values):
            if is_nested(value):
                where = cells.where(column, place)
                raise UsageError(f"{where} is not one value. Split it up, or use --ignore.")
        self._filled = [i for i, value in enumerate(column.values) if not is_gap(value, True)]
        self.kind = kind or column.kind or self._decide()
        if self.kind == "category":
            return
        texts = column.values[self._filled]
        read = as_number if self.kind == "number" else lambda value: as_days(value, None)
        self._read: list[Any] = list(map(read, texts))
        if None in self._read:
            raise self._misfit(self._read.index(None), f"is not a {self.kind}")
        if self.kind == "date":
            self._settle("dates", list(map(day_first, texts)))
            return
        for i, number in enumerate(self._read):
            if not number.fits(self._unit) and (number.unit or not self._fixed):
                raise self._misfit(i, f"has another unit than {self._unit or None!r}")
        self._settle("decimal", [number.point_is_mark for number in self._read])

    def _decide(self) -> str:
        column, filled = self._column, self._filled
        sample = filled[:: -(-len(filled) // _SAMPLE) or 1]
        parsed = {i: number for i in sample if (number := as_number(column.values[i]))}
        dates = [i for i in sample if as_days(column.values[i], None) is not None]
        self._unit = _usual_unit(list(parsed.values()))
        numbers = [i for i, number in parsed.items() if number.fits(self._unit)]
        kind, fitting = ("date", dates) if len(dates) > len(numbers) else ("number", numbers)
        others = sorted(set(sample) - set(fitting))
        shown = listed(column.values[others[:3]].tolist())
        if 2 * len(fitting) < max(len(sample), 1):
            digits = sum(bool(re.search(r"\d", str(value))) for value in column.values[sample])
            if 2 * digits > len(sample):
                message = "Column %r has digits, but not as numbers that can be read (%s). %s"
                _log.warning(message, column.name, shown, "It is read as categories.")
            return "category"
        least = max(2, _RECURRING * len(column.codes))
        if (
            others
            and len(filled) <= _FEW_LEVELS
            and np.bincount(column.codes)[others].min() >= least
        ):
            message = "Column %r has text among its %ss (%s), so it is read as categories."
            _log.warning(message, column.name, kind, shown)
            return "category"
        if self._zeros and kind == "number" and (code := self._code()):
            message = "Column %r has codes such as %r, so it is read as categories. If they are "
            _log.warning(message + "amounts, give --numeric.", column.name, code)
            return "category"
        return kind

    def _code(self) -> str | None:
        """A value whose zeros would be lost in a number: 007, or 3.10 beside 3.1."""
        texts = {value for value in self._column.values if isinstance(value, str)}
        codes = [text for text in texts if text[:1] == "0" and text.isdecimal() and len(text) > 2]
        if len(texts) <= _VERSIONS:
            padded = (text for text in texts if re.fullmatch(r"\d+[.,]\d*[1-9]0+|0\d", text))
            codes += [t for t in padded if (t[1:] if t.isdecimal() else t.rstrip("0")) in texts]
        return min(codes, default=None)

    def _settle(self, key: str, signs: list[bool | None]) -> None:
        """`signs` says of each value whether it fits only the first choice, or only the second."""
        if True in signs and False in signs:
            rare, usual = map(signs.index, sorted((True, False), key=signs.count))
            example = self._column.values[self._filled[usual]]
            raise self._misfit(rare, f"is not spelled as {example!r} is")
        if True in signs or False in signs:
            self.shows[key] = CHOICES[key][False in signs]

    def _where(self, i: int) -> str:
        return self._cells.where(self._column, self._filled[i])

    def _misfit(self, i: int, cause: str) -> UsageError:
        name = self._column.name
        options = f", or give --categorical {name!r} or --ignore {name!r}" * (not self._fixed)
        return UsageError(
            f"{self._where(i)} {cause}, though that column has {self.kind}s. Correct or empty the "
            f"cell{options}."
        )

    def values(self, table: Spelling, given: Spelling) -> Values:
        """Where its own cells leave the spelling open, it is the `table`'s."""
        column, key = self._column, "dates" if self.kind == "date" else "decimal"
        choice = self.shows[key] or table[key]
        if key == "decimal" and self._cells.workbook:  # whose own numbers always have a point
            choice = self.shows[key] or "point"
            given = {key: given[key] if self.shows[key] == "comma" else None}
        if self.kind == "category":
            mark = choice or "point"
            texts = ["" if is_gap(v) else as_category(v, mark, self._zeros) for v in column.values]
            return Values(self.kind, Column(column.name, np.array(texts, object), column.codes))
        if given[key] and choice != given[key]:
            raise UsageError(f"Column {column.name!r} is spelled as {choice}, not {given[key]}.")
        values = np.full(len(column.values), math.nan)
        values[self._filled] = self._numbers(choice) if key == "decimal" else self._dates(choice)
        return Values(self.kind, Column(column.name, values, column.codes), self._unit)

    def _numbers(self, mark: str | None) -> list[float]:
        """A point marks decimals, unless the separator or whole numbers beside it raise a doubt."""
        separator = self._cells.separator
        whole = any(number.point == number.comma != 0 for number in self._read)
        doubt = separator == ";" or (whole and separator in ("\t", "|"))
        for i, (point, comma, _) in enumerate(self._read):
            if mark is None and point != comma and (doubt or abs(point) > abs(comma)):
                raise UsageError(
                    f"{self._where(i)} may be {point:g} or {comma:g}. Give --decimal point or "
                    "--decimal comma."
                )
        return [number.read(mark or "point") for number in self._read]

    def _dates(self, order: str | None) -> list[Any]:
        days = list(self._read)
        for i in np.flatnonzero(np.isnan(days)).tolist():
            if order is None:
                raise UsageError(
                    f"{self._where(i)} may have its day or its month first. Give --dates dmy or "
                    "--dates mdy."
                )
            days[i] = as_days(self._column.values[self._filled[i]], order)
        return days


def usual_unit(cells: Array) -> str:
    return _usual_unit(list(filter(None, map(as_number, cells[:_SAMPLE]))))


def _usual_unit(numbers: Sequence[Number]) -> str:
    units = [unit for unit, _ in collections.Counter(n.unit for n in numbers).most_common(3)]
    return max(units, key=lambda unit: sum(n.fits(unit) for n in numbers), default="")
