"""The header and rows of a CSV file as people save it: any separator, a title, empty rows."""

import csv
import io
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from agilerl._errors import UsageError

_HEADER_WITHIN = 50  # rows that are not empty

Rows = Iterator[tuple[int, list[str]]]


class Csv(NamedTuple):
    delimiter: str
    header: list[str]
    """Empty if the file is."""
    rows: Rows
    """Those that are not empty, each after its number from 1. None is longer than the header."""


def read_csv(text: str, name: str, known: Callable[[list[str]], int], usual: str = ",") -> Csv:
    """The header is the early row in which most cells are `known`. `name` is for messages."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    delimiter, start, header = _header(text[: 2**20], name, known, usual)
    # A header typed as "question, answer" shows that the space belongs to the delimiter.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])

    def rows() -> Rows:
        for number, cells in _cells(text, name, delimiter, strict=True, skipinitialspace=spaced):
            if number <= start:
                continue
            if any(map(str.strip, cells[len(header) :])):
                raise UsageError(
                    f"There are {len(cells)} cells in row {number} of {name}, but {len(header)} in "
                    f"the header. Put double quotes around text that contains {delimiter!r}."
                )
            yield number, cells[: len(header)]

    return Csv(delimiter, header, rows())


def _header(
    text: str, name: str, known: Callable[[list[str]], int], usual: str
) -> tuple[str, int, list[str]]:
    best, header = (-1, False, False, 0, 0), (usual, 0, list[str]())
    for delimiter in dict.fromkeys(usual + ",;\t|"):
        widest = 0
        rows = list(islice(_cells(text, name, delimiter), _HEADER_WITHIN))
        for (number, cells), (_, below) in zip(rows, rows[1:] + rows[-1:], strict=True):
            found, width = known(cells), sum(map(bool, cells))
            if found == 1 and widest >= max(width, 2):
                continue  # data that happens to hold the word, since a title would be narrower
            widest = max(widest, width)
            # A title may hold a name too, but it does not span the row below. An index has none.
            spans = len(below) > 1 and width + (not cells[0]) >= sum(map(bool, below))
            merit = (found, bool(found) and spans, not found and width > 1, -number, len(cells))
            if merit > best:
                best, header = merit, (delimiter, number, cells)
    return header


def _cells(text: str, name: str, delimiter: str, **dialect: Any) -> Rows:
    number = 0
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, **dialect)
    try:
        for number, cells in enumerate(reader, 1):
            if any(cell.strip() for cell in cells):
                yield number, cells
    except csv.Error as error:
        raise UsageError(
            f"A quote is out of place in row {number + 1} of {name} ({error}). Put the whole cell "
            "in double quotes, and double each one inside it."
        ) from None
