"""Decides what one column holds: numbers, dates, categories or ids.

Where the cells allow two readings, the user is asked rather than one being guessed.
"""

import collections
import logging
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from agilerl.plugin_api import Array, UsageError
from agilerl_bandits.tables.raw import Column, RawTable, is_nested, listed
from agilerl_bandits.tables.values import (
    Number,
    as_category,
    as_days,
    as_number,
    day_first,
    is_gap,
    normalized,
)

_log = logging.getLogger("agilerl")
CHOICES = {"decimal": ("point", "comma"), "dates": ("dmy", "mdy")}
_FEW_LEVELS, _RECURRING = 12, 0.02
"""Numbers mixed with text are categories if there are so few levels, and each text is so common."""
_VERSIONS = 100
"""The most levels at which 3.1 beside 3.10 marks a category, and not careless typing."""
_SAMPLE = 2000
"""Distinct values that decide a column's kind."""

_Value = TypeVar("_Value")
Spelling = Mapping[str, str | None]
"""For each of `CHOICES`, the one that holds, if that is known."""
_ENTITIES = (
    "user|customer|cust|client|order|account|member|session|patient|product|item|store|subject"
    "|student|employee|participant|respondent|passenger|person|ticket|invoice|record|case"
    "|transaction|booking|policy"
)
_ID = re.compile(rf"(^|.* )(id|uuid|guid)|id .*|({_ENTITIES})id")
_SERIAL = re.compile(r"(^|.* )(no|nr|num|number|key|ref|reference|phone|telephone|ssn)|.*nummer")
_NUMBERED = re.compile(rf"(^|.* )(code|serial|sku|pk|uid|identifier)|({_ENTITIES})(no|nr|number)?")
"""Names that suit an id, though they do not prove one."""
_MEASURE = re.compile(
    r"\b(price|cost|amount|income|salary|revenue|sales|spend|balance|value|total|count|score|size"
    r"|weight|distance|mileage|population|duration|time|timestamp|date|year)s?\b"
)
_ADDRESS = re.compile(r"[^\s@]@[\w-]+\.[\w.-]*[^\W\d]{2}")
_MIN_DISTINCT = 20
"""With fewer distinct values, a column is not taken for an id."""


class TypedColumn(NamedTuple):
    """A column whose distinct values are floats, with NaN for a gap, or else categories' text."""

    kind: str
    """number, date or category"""
    column: Column
    unit: str = ""


class ColumnParser:
    """One column, with its kind decided and its spelling perhaps still open.

    A `kind` and `unit` are given where a user or an agent has settled them. With `keep_zeros`,
    3.10 is not 3.1, and 007 is a code.
    """

    def __init__(
        self,
        table: RawTable,
        column: Column,
        kind: str = "",
        unit: str = "",
        keep_zeros: bool = True,
    ) -> None:
        self._table, self._column, self._fixed, self._unit = table, column, bool(kind), unit
        self._keep_zeros = keep_zeros
        self.shows: dict[str, str | None] = dict.fromkeys(CHOICES)
        """The spelling that its cells prove, if any."""
        for index, value in enumerate(column.values):
            if is_nested(value):
                where = table.where(column, index)
                raise UsageError(f"{where} is not one value. Split it up, or use --ignore.")
        self._filled = [i for i, value in enumerate(column.values) if not is_gap(value, True)]
        self.kind = kind or column.kind or self._infer_kind()
        if self.kind == "category":
            return
        texts = column.values[self._filled]
        if self.kind == "date":
            self._days = self._all_read([as_days(text, None) for text in texts])
            self._detect_spelling("dates", list(map(day_first, texts)))
            return
        self._parsed = self._all_read(list(map(as_number, texts)))
        for i, number in enumerate(self._parsed):
            if not number.fits(self._unit) and (number.unit or not self._fixed):
                raise self._error(i, f"has another unit than {self._unit or None!r}")
        self._detect_spelling("decimal", [number.point_is_mark for number in self._parsed])

    def _all_read(self, values: list[_Value | None]) -> list[_Value]:
        if None in values:
            raise self._error(values.index(None), f"is not a {self.kind}")
        return [value for value in values if value is not None]

    def _infer_kind(self) -> str:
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
        if self._keep_zeros and kind == "number" and (code := self._code()):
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

    def _detect_spelling(self, key: str, signs: list[bool | None]) -> None:
        """`signs` says of each value whether it fits only the first choice, or only the second."""
        if True in signs and False in signs:
            rare, usual = map(signs.index, sorted((True, False), key=signs.count))
            example = self._column.values[self._filled[usual]]
            raise self._error(rare, f"is not spelled as {example!r} is")
        if True in signs or False in signs:
            self.shows[key] = CHOICES[key][False in signs]

    def _where(self, i: int) -> str:
        return self._table.where(self._column, self._filled[i])

    def _error(self, i: int, cause: str) -> UsageError:
        name = self._column.name
        options = f", or give --categorical {name!r} or --ignore {name!r}" * (not self._fixed)
        return UsageError(
            f"{self._where(i)} {cause}, though that column has {self.kind}s. Correct or empty the "
            f"cell{options}."
        )

    def values(self, detected: Spelling, given: Spelling) -> TypedColumn:
        """Where its own cells leave the spelling open, it is the one `detected` in the table."""
        column, key = self._column, "dates" if self.kind == "date" else "decimal"
        choice = self.shows[key] or detected[key]
        if key == "decimal" and self._table.workbook:  # whose own numbers always have a point
            choice = self.shows[key] or "point"
            given = {key: given[key] if self.shows[key] == "comma" else None}
        if self.kind == "category":
            mark = choice or "point"
            texts = [
                "" if is_gap(v) else as_category(v, mark, self._keep_zeros) for v in column.values
            ]
            return TypedColumn(
                self.kind, Column(column.name, np.array(texts, object), column.codes)
            )
        if given[key] and choice != given[key]:
            raise UsageError(f"Column {column.name!r} is spelled as {choice}, not {given[key]}.")
        values = np.full(len(column.values), math.nan)
        values[self._filled] = self._numbers(choice) if key == "decimal" else self._dates(choice)
        return TypedColumn(self.kind, Column(column.name, values, column.codes), self._unit)

    def _numbers(self, mark: str | None) -> list[float]:
        """A point marks decimals, unless the separator or whole numbers beside it raise a doubt."""
        separator = self._table.separator
        whole = any(number.point == number.comma != 0 for number in self._parsed)
        doubt = separator == ";" or (whole and separator in ("\t", "|"))
        for i, (point, comma, _) in enumerate(self._parsed):
            if mark is None and point != comma and (doubt or abs(point) > abs(comma)):
                raise UsageError(
                    f"{self._where(i)} may be {point:g} or {comma:g}. Give --decimal point or "
                    "--decimal comma."
                )
        return [number.read(mark or "point") for number in self._parsed]

    def _dates(self, order: str | None) -> list[float | None]:
        days: list[float | None] = list(self._days)
        for i in np.flatnonzero(np.isnan(self._days)).tolist():
            if order is None:
                raise UsageError(
                    f"{self._where(i)} may have its day or its month first. Give --dates dmy or "
                    "--dates mdy."
                )
            days[i] = as_days(self._column.values[self._filled[i]], order)
        return days


def is_numeric(column: Column) -> bool:
    sample = column.values[:200]
    return 2 * sum(as_number(value) is not None for value in sample) > len(sample)


def usual_unit(cells: Array) -> str:
    return _usual_unit(list(filter(None, map(as_number, cells[:_SAMPLE]))))


def _usual_unit(numbers: Sequence[Number]) -> str:
    units = [unit for unit, _ in collections.Counter(n.unit for n in numbers).most_common(3)]
    return max(units, key=lambda unit: sum(n.fits(unit) for n in numbers), default="")


# Ids say which row or person it is. An agent could memorise them, and in a table that is sorted
# by its label they leak it.


def is_row_number(column: Column) -> bool:
    if len(column.values) < len(column.codes):
        return False
    if re.fullmatch(r"unnamed: 0|id|index|row|#|", normalized(column.name)):
        return True
    numbers = [as_number(value) for value in column.values[column.codes[:1000]]]
    return len(numbers) >= _MIN_DISTINCT and all(
        number and numbers[0] and number.point == numbers[0].point + i
        for i, number in enumerate(numbers)
    )


def is_named_id(column: Column) -> bool:
    """As `store_id`, `StoreID` and `ID` are, unless they hold measurements."""
    return bool(_ID.fullmatch(_words(column))) and not _has_fractions(column)


def is_id(column: Column) -> bool:
    """Whether it has a value for every row or few, and its name or its numbers are an id's."""
    distinct, rows = len(column.values), len(column.codes)
    if is_named_id(column):
        return distinct == rows or (distinct >= _MIN_DISTINCT and rows < 10 * distinct)
    if distinct < _MIN_DISTINCT or rows >= 2 * distinct or _has_fractions(column):
        return False
    if _SERIAL.fullmatch(_words(column)) and not _is_count(column):
        return True
    return distinct == rows and not _MEASURE.search(_words(column)) and _is_serial(column)


def hardly_recurs(column: Column) -> bool:
    """Of text: whether it is like names or references, with no value that is common."""
    counts = np.bincount(column.codes)[[not is_gap(value) for value in column.values]]
    rows = counts.sum()
    return len(counts) >= max(50, rows / 2) and counts.max() <= max(5, rows / 100)


def has_addresses(column: Column) -> bool:
    """Whether most of its values have an e-mail address."""
    sample = column.values[:: len(column.values) // 200 + 1]
    texts = [value for value in sample if isinstance(value, str) and not is_gap(value)]
    return 2 * sum(bool(_ADDRESS.search(text[:200])) for text in texts) > len(texts)


def _is_serial(column: Column) -> bool:
    """Distinct whole numbers may be a measurement, but that seldom shows two signs of an id."""
    values = []
    for cell in column.values[column.codes[:10_000]]:
        if (number := as_number(cell)) is None or number.unit:
            return False
        values.append(number.read("point"))
    span, steps = max(values) - min(values), np.sign(np.diff(values))
    in_order = abs(steps.sum()) == len(steps)
    narrow = min(values) >= max(10_000, 2 * span)
    crowded = len(values) ** 2 > 14 * span  # chance would have repeated one, 999 times in 1,000
    return bool(_NUMBERED.fullmatch(_words(column))) + int(in_order) + narrow + crowded >= 2


def _is_count(column: Column) -> bool:
    """As `followers_num` is: its numbers have many lengths, and most of them are small."""
    numbers = filter(None, map(as_number, column.values[column.codes[:10_000]]))
    if len(values := [number.read("point") for number in numbers]) < _MIN_DISTINCT:
        return False
    low, middle, high = np.quantile(values, [0.05, 0.5, 0.95])
    in_order = (np.diff(values) >= 0).all()
    return bool(high > 10 * low and high - middle > 2 * (middle - low) and not in_order)


def _has_fractions(column: Column) -> bool:
    numbers = filter(None, map(as_number, column.values[:200]))
    return any(number.read("point") % 1 for number in numbers)


def _words(column: Column) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name)
    return " ".join(re.findall(r"[^\W_]+", normalized(spaced)))
