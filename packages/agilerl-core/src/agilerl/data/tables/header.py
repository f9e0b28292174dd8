"""Which of a table's first rows is its header."""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

_HEADER_WITHIN = 50  # rows that are not empty

Row = tuple[int, list[str]]
"""A row's cells, after the number by which a spreadsheet shows it."""
Rows = Iterator[Row]
Known = Callable[[list[str]], int]
"""How many of a row's cells are names that the caller looks for."""


class Header(NamedTuple):
    merit: tuple[int, ...] = (-1,)
    """Greater for a likelier one. It begins with the count of known names."""
    number: int = 0
    cells: tuple[str, ...] = ()


def find_header(rows: Rows, known: Known) -> Header:
    """The early row in which most cells are known."""
    best, widest = Header(), 0
    early = list(islice(rows, _HEADER_WITHIN))
    for (number, cells), (_, below) in zip(early, early[1:] + early[-1:], strict=True):
        found, width = known(cells), sum(map(bool, cells))
        if found == 1 and widest >= max(width, 2):
            continue  # data that happens to hold the word, since a title would be narrower
        widest = max(widest, width)
        # A title may hold a name too, but it does not span the row below. An index has none.
        spans = len(below) > 1 and width + (not cells[0]) >= sum(map(bool, below))
        merit = (found, bool(found) and spans, not found and width > 1, -number, len(cells))
        if merit > best.merit:
            best = Header(merit, number, tuple(cells))
    return best
