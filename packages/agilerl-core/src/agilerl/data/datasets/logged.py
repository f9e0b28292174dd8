"""Steps that were logged to a CSV file or a workbook, as arrays by field."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from agilerl.data.datasets.fields import is_field
from agilerl.data.tables import read_table
from agilerl.envs.spaces import Array
from agilerl.errors import UsageError

_INDEXED = re.compile(r"(.*[^\d/\s_.\[-])[\s_.-]?\[?(\d+)\]?")
_TUPLE = re.compile(r"\(.*,(\s.*)?\)", re.DOTALL)
_NEGATIVE = re.compile(r"\((.*)\)|(.*)-|\u2212(.*)")
_BETWEEN = re.compile(r"[][(),\s]+")
_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}
_THOUSANDS = re.compile(r"\D?[1-9]\d{0,2},\d{3}\D?")


class LoggedSteps(Mapping[str, Array]):
    """`obs_0`, `obs_1` and so on make the array `obs`, as does one column of lists.

    Any other column is given as text if it does not hold numbers.
    """

    def __init__(self, path: Path) -> None:
        _, header, rows = read_table(path, lambda cells: sum(is_field(_parts(c)[0]) for c in cells))
        self._header, self._rows = [title.strip() for title in header], list(rows)
        self._columns: dict[str, list[tuple[int, int]]] = {}
        for column, title in enumerate(self._header):
            if title:
                name, index = _parts(title)
                self._columns.setdefault(name, []).append((index, column))
        if not self._rows:
            raise UsageError("It is empty.")

    def __iter__(self) -> Iterator[str]:
        return iter(self._columns)

    def __len__(self) -> int:
        return len(self._columns)

    def __getitem__(self, name: str) -> Array:
        try:
            return self._array(name)
        except UsageError:
            if is_field(name):
                raise
        return np.array([cell[:100] for cell in self._cells(self._columns[name][0][1])])

    def _cells(self, column: int) -> list[str]:
        return [row[column].strip() if column < len(row) else "" for _, row in self._rows]

    def _array(self, name: str) -> Array:
        indices, columns = zip(*sorted(self._columns[name]), strict=True)
        if indices == (-1,):
            return self._column(columns[0])
        if indices not in (tuple(range(first, first + len(indices))) for first in (0, 1)):
            titles = ", ".join(f"`{self._header[column]}`" for column in columns[:12])
            raise UsageError(f"The columns of `{name}` must count up from 0 or 1, not as {titles}.")
        return np.column_stack([self._column(column) for column in columns])

    def _column(self, column: int) -> Array:
        cells = self._cells(column)
        if cells[0].startswith("[") or all(map(_TUPLE.fullmatch, cells)):
            lists = [list(filter(None, _BETWEEN.split(cell))) for cell in cells]
            for i, texts in enumerate(lists):
                if len(texts) != len(lists[0]):
                    raise self._bad_cell(i, column, f"does not list {len(lists[0])} numbers")
            return self._numbers(lists, column)
        if commas := [i for i, cell in enumerate(cells) if "," in cell]:
            grouped = all(_THOUSANDS.fullmatch(cells[i]) for i in commas)
            if grouped or any("." in cell for cell in cells):
                cause = "may have a decimal comma or a thousands separator. Write plain numbers"
                raise self._bad_cell(commas[0], column, cause)
            cells = [cell.replace(",", ".") for cell in cells]
        return self._numbers([[cell] for cell in cells], column)[:, 0]

    def _numbers(self, lists: list[list[str]], column: int) -> Array:
        numbers = np.zeros((len(lists), len(lists[0])))
        for i, texts in enumerate(lists):
            try:
                numbers[i] = [_number(text) for text in texts]
            except ValueError:
                raise self._bad_cell(i, column, "is not a number") from None
        return numbers

    def _bad_cell(self, i: int, column: int, cause: str) -> UsageError:
        number, row = self._rows[i]
        cell = row[column] if column < len(row) else ""
        return UsageError(
            f"{cell!r:.60} in row {number}, column `{self._header[column]}`, {cause}."
        )


def _number(text: str) -> float:
    """Also true and false, and a minus as accountants and typesetters write it."""
    try:
        return float(text)
    except ValueError:
        text = unicodedata.normalize("NFKC", text).lower()
    if negative := _NEGATIVE.fullmatch(text):
        text = "-" + "".join(negative.groups(""))
    return float(_TRUTH.get(text, text))


def _parts(title: str) -> tuple[str, int]:
    """A column's field, and its index there or -1."""
    match = _INDEXED.fullmatch(title.strip())
    return (match[1], int(match[2])) if match else (title.strip(), -1)
