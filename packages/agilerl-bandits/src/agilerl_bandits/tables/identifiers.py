"""Columns that say which row or person it is, and not what is so.

An agent could learn them by heart, and in a table that is sorted by its label they give it away.
"""

import re

import numpy as np

from agilerl_bandits.tables.cells import Column, folded
from agilerl_bandits.tables.spelling import as_number, is_gap

_THINGS = (
    "user|customer|cust|client|order|account|member|session|patient|product|item|store|subject"
    "|student|employee|participant|respondent|passenger|person|ticket|invoice|record|case"
    "|transaction|booking|policy"
)
_ID = re.compile(rf"(^|.* )(id|uuid|guid)|id .*|({_THINGS})id")
_SERIAL = re.compile(r"(^|.* )(no|nr|num|number|key|ref|reference|phone|telephone|ssn)|.*nummer")
_NUMBERED = re.compile(rf"(^|.* )(code|serial|sku|pk|uid|identifier)|({_THINGS})(no|nr|number)?")
"""Names that suit an id, though they do not prove one."""
_MEASURE = re.compile(
    r"\b(price|cost|amount|income|salary|revenue|sales|spend|balance|value|total|count|score|size"
    r"|weight|distance|mileage|population|duration|time|timestamp|date|year)s?\b"
)
_ADDRESS = re.compile(r"[^\s@]@[\w-]+\.[\w.-]*[^\W\d]{2}")
_ENOUGH = 20
"""Distinct values, below which none of this can be told."""


def numbers_the_rows(column: Column) -> bool:
    if len(column.values) < len(column.codes):
        return False
    if re.fullmatch(r"unnamed: 0|id|index|row|#|", folded(column.name)):
        return True
    numbers = [as_number(value) for value in column.values[column.codes[:1000]]]
    return len(numbers) >= _ENOUGH and all(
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
        return distinct == rows or (distinct >= _ENOUGH and rows < 10 * distinct)
    if distinct < _ENOUGH or rows >= 2 * distinct or _has_fractions(column):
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
    """Whole numbers that never recur may be a measurement. But that seldom has two of these."""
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
    if len(values := [number.read("point") for number in numbers]) < _ENOUGH:
        return False
    low, middle, high = np.quantile(values, [0.05, 0.5, 0.95])
    in_order = (np.diff(values) >= 0).all()
    return bool(high > 10 * low and high - middle > 2 * (middle - low) and not in_order)


def _has_fractions(column: Column) -> bool:
    numbers = filter(None, map(as_number, column.values[:200]))
    return any(number.read("point") % 1 for number in numbers)


def _words(column: Column) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", column.name)
    return " ".join(re.findall(r"[^\W_]+", folded(spaced)))
