"""The header and rows of a CSV file or an Excel workbook, with every cell as text."""

import contextlib
import csv
import datetime
import io
import logging
import os
import re
import warnings
import zipfile
from collections.abc import Callable, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from agilerl.data.tables.margins import Row, Rows, data_rows, is_total
from agilerl.data.tables.text import read_bytes, read_text, refuse_size, suffix_of
from agilerl.errors import UsageError

if TYPE_CHECKING:
    from openpyxl import Workbook

_log = logging.getLogger("agilerl")

_SEPARATORS = {".csv": ",", ".txt": ",", ".data": ",", ".tsv": "\t", ".tab": "\t"}
TABLE_SUFFIXES = (*_SEPARATORS, ".xlsx", ".xlsm")
"""Of the files that `read_table` takes."""
_HEADER_WITHIN = 50  # rows that are not empty
_SUMMARY_RATIO = 5
"""A smaller sheet is taken for a summary if the data has this many times its rows."""
_LITERAL = re.compile(r'"[^"]*"|\\.')
_DIGITS = re.compile(r"(0+)(?:\.(0+))?")

_CellIndices = dict[int, list[int]]
"""By a row's number, the indices of some of its cells."""

Known = Callable[[list[str]], int]
"""How many of a row's cells are names that the caller looks for."""


class Sheet(NamedTuple):
    delimiter: str
    """Empty for a workbook."""
    header: list[str]
    """Empty if the file is."""
    rows: Rows
    """The rows that are not empty. None is longer than the header."""


def read_table(
    path: str | os.PathLike[str], known: Known, *, name: str | None = None, every_row: bool = False
) -> Sheet:
    """The separator, the header, and the numbered rows of a file with one of `TABLE_SUFFIXES`.

    `known` counts the names that the caller looks for among a row's cells, and so finds the header
    under any title. Units, totals and notes are left out with a notice, unless `every_row` is
    wanted. `name` stands for the file in messages, and gives its suffix.
    """
    name = name or Path(path).name
    if (suffix := suffix_of(name)) not in TABLE_SUFFIXES:
        raise UsageError(f"{name} is not named as a table. Save it as .csv, .tsv or .xlsx.")
    if suffix in _SEPARATORS:
        sheet = read_csv(read_text(path, name), name, known, _SEPARATORS[suffix])
    else:
        sheet = _read_workbook(read_bytes(Path(path), name), name, known)
    return sheet if every_row else sheet._replace(rows=data_rows(sheet.header, sheet.rows, name))


# The header


class _Header(NamedTuple):
    rank: tuple[int, ...] = (-1,)
    """Greater for a likelier one. It begins with the count of known names."""
    number: int = 0
    cells: tuple[str, ...] = ()


def _find_header(rows: Rows, known: Known) -> _Header:
    """The early row in which most cells are known."""
    best, widest = _Header(), 0
    early = list(islice(rows, _HEADER_WITHIN))
    for (number, cells), (_, below) in zip(early, early[1:] + early[-1:], strict=True):
        found, width = known(cells), sum(map(bool, cells))
        if found == 1 and widest >= max(width, 2):
            continue  # data that happens to hold the word, since a title would be narrower
        widest = max(widest, width)
        # A title may hold a name too, but it does not span the row below. An index has none.
        spans = len(below) > 1 and width + (not cells[0]) >= sum(map(bool, below))
        rank = (found, bool(found) and spans, not found and width > 1, -number, len(cells))
        if rank > best.rank:
            best = _Header(rank, number, tuple(cells))
    return best


# CSV


def read_csv(text: str, name: str, known: Known, usual: str = ",") -> Sheet:
    """The header is the early row in which most cells are `known`. `name` is for messages."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    headers = {
        delimiter: _find_header(_csv_rows(text[: 2**20], name, delimiter), known)
        for delimiter in dict.fromkeys(usual + ",;\t|")
    }
    delimiter = max(headers, key=lambda delimiter: headers[delimiter].rank)
    _, start, header = headers[delimiter]
    # A header typed as "question, answer" shows that the space belongs to the delimiter.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])

    def rows() -> Rows:
        for number, cells in _csv_rows(text, name, delimiter, strict=True, spaced=spaced):
            if number <= start:
                continue
            if len(cells) > len(header):
                if any(map(str.strip, cells[len(header) :])):
                    raise UsageError(
                        f"There are {len(cells)} cells in row {number} of {name}, but "
                        f"{len(header)} in the header. Put double quotes around text that "
                        f"contains {delimiter!r}."
                    )
                del cells[len(header) :]
            yield number, cells

    return Sheet(delimiter, list(header), rows())


def _csv_rows(
    text: str, name: str, delimiter: str, strict: bool = False, spaced: bool = False
) -> Rows:
    number, lines = 0, io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, strict=strict, skipinitialspace=spaced)
    try:
        for number, cells in enumerate(reader, 1):
            if any(map(str.strip, cells)):
                yield number, cells
    except csv.Error as error:
        raise UsageError(
            f"A quote is out of place in row {number + 1} of {name} ({error}). Put the whole cell "
            "in double quotes, and double each one inside it."
        ) from None


# Workbooks


def _read_workbook(data: bytes, name: str, known: Known) -> Sheet:
    """Of the sheets that are not hidden, the one whose header has most of the `known` names."""
    with _reading(name):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            refuse_size(name, sum(part.file_size for part in archive.infolist()))
        book = _open_workbook(data, values=True)
        shown = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        headers = {title: _find_header(_sheet_rows(book, title, {}), known) for title in shown}
        _, start, header = headers[title := _choose_sheet(book, headers, name)]
        valueless: _CellIndices = {}
        rows = [row for row in _sheet_rows(book, title, valueless) if row[0] > start]
        # Programs that write a formula store no result. Only a spreadsheet works that out.
        if doubtful := {
            n: valueless[n] for n, cells in rows if n in valueless and not is_total(cells)
        }:
            _refuse_formulas(_open_workbook(data, values=False), title, doubtful, name)
    return _rectangle(list(header), rows)


def _choose_sheet(book: "Workbook", headers: dict[str, _Header], name: str) -> str:
    """A summary, or a list of the columns, may have the known names too."""
    title = max(headers, key=lambda sheet: headers[sheet].rank[:3])
    rank = headers[title].rank
    rivals = [sheet for sheet in headers if headers[sheet].rank[:2] == rank[:2]]
    if len(rivals) == 1 or rank[0] <= 0:
        return title
    sizes = {sheet: sum(1 for _ in _sheet_rows(book, sheet, {})) for sheet in rivals}
    title, *others = sorted(rivals, key=lambda sheet: -sizes[sheet])
    names = {sheet: {c.strip().lower() for c in headers[sheet].cells} - {""} for sheet in rivals}
    continued = any(names[sheet] >= names[title] for sheet in others)
    if continued or sizes[title] < _SUMMARY_RATIO * sizes[others[0]]:
        raise UsageError(
            f"Several sheets of {name} have the columns that are needed: "
            f"{', '.join(map(repr, rivals))}. Join them, or hide or remove all but one."
        )
    _log.warning("Sheet %r of %s is read, and not %s.", title, name, ", ".join(map(repr, others)))
    return title


def _rectangle(header: list[str], rows: list[Row]) -> Sheet:
    """Cells beyond the header are in columns without a name, as in the sheet's CSV."""
    width = max((len(cells) for _, cells in rows), default=0)
    return Sheet("", header + [""] * (width - len(header)), iter(rows))


def _open_workbook(data: bytes, values: bool) -> "Workbook":
    from openpyxl import load_workbook

    book = load_workbook(io.BytesIO(data), read_only=True, data_only=values, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state a smaller range than they fill
    return book


def _sheet_rows(book: "Workbook", title: str, valueless: _CellIndices) -> Rows:
    """The rows that are not empty. Cells stored without a value are noted in `valueless`."""
    from openpyxl.cell.read_only import EMPTY_CELL

    for number, row in enumerate(book[title].iter_rows(), 1):
        cells = [_cell_text(cell.value, cell.number_format or "") for cell in row]
        for index, cell in enumerate(row):
            if cell.value is None and cell.data_type == "n" and cell is not EMPTY_CELL:
                valueless.setdefault(number, []).append(index)
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _refuse_formulas(book: "Workbook", title: str, doubtful: _CellIndices, name: str) -> None:
    for number, row in enumerate(islice(book[title].iter_rows(), max(doubtful)), 1):
        for index in doubtful.get(number, ()):
            if row[index].data_type == "f":
                raise UsageError(
                    f"The formula in cell {row[index].coordinate} of {name} has no stored result. "
                    "Open the file in a spreadsheet program, and save it."
                )


def _cell_text(value: object, style: str) -> str:
    """With the zeros and the percent sign that its style shows, but never rounded."""
    if value is None:
        return ""
    if isinstance(value, str):
        from openpyxl.utils.escape import unescape

        return unescape(value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        exact = Decimal(f"{value:.15g}" if isinstance(value, float) else value)  # as Excel keeps it
        if "%" in _LITERAL.sub("", style):
            return f"{(exact * 100).normalize():f}%"
        if padded := _DIGITS.fullmatch(style):
            whole, _, fraction = f"{abs(exact):f}".partition(".")
            fraction = fraction.ljust(len(padded[2] or ""), "0")
            return "-" * (exact < 0) + f"{whole.zfill(len(padded[1]))}.{fraction}".rstrip(".")
        return f"{exact:f}" if -20 < exact.adjusted() < 20 else str(exact)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return "-" * (value.days < 0) + f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value).removesuffix(" 00:00:00")


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it would not save
            yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # openpyxl answers damage with any kind of error
        raise UsageError(
            f"Cannot read {name} as an .xlsx workbook ({error}). It may be damaged, have a "
            "password, or be another kind of file."
        ) from None
