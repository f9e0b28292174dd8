"""The header and rows of an Excel workbook, as text."""

import contextlib
import datetime
import io
import logging
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice
from typing import TYPE_CHECKING

from agilerl.data.tables.csv import Sheet
from agilerl.data.tables.header import Header, Known, Row, Rows, find_header
from agilerl.data.tables.margins import is_total
from agilerl.data.tables.text import refuse_size
from agilerl.errors import UsageError

if TYPE_CHECKING:
    from openpyxl import Workbook

_log = logging.getLogger("agilerl")
_SUMMARY = 5
"""A sheet with other columns only describes the data if that has so many times its rows."""
_LITERAL = re.compile(r'"[^"]*"|\\.')
_DIGITS = re.compile(r"(0+)(?:\.(0+))?")

_Places = dict[int, list[int]]
"""By a row's number, places among its cells."""


def read_workbook(data: bytes, name: str, known: Known) -> Sheet:
    """Of the sheets that are not hidden, the one whose header has most of the `known` names."""
    with _reading(name):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            refuse_size(name, sum(part.file_size for part in archive.infolist()))
        book = _open(data, values=True)
        shown = [sheet.title for sheet in book.worksheets if sheet.sheet_state == "visible"]
        headers = {title: find_header(_rows(book, title, {}), known) for title in shown}
        _, start, header = headers[title := _choose(book, headers, name)]
        valueless: _Places = {}
        rows = [row for row in _rows(book, title, valueless) if row[0] > start]
        # Programs that write a formula store no result. Only a spreadsheet works that out.
        if doubtful := {
            n: valueless[n] for n, cells in rows if n in valueless and not is_total(cells)
        }:
            _refuse_formulas(_open(data, values=False), title, doubtful, name)
    return _rectangle(list(header), rows)


def _choose(book: "Workbook", headers: dict[str, Header], name: str) -> str:
    """A summary, or a list of the columns, may have the known names too."""
    title = max(headers, key=lambda each: headers[each].merit[:3])
    merit = headers[title].merit
    rivals = [each for each in headers if headers[each].merit[:2] == merit[:2]]
    if len(rivals) == 1 or merit[0] <= 0:
        return title
    sizes = {each: sum(1 for _ in _rows(book, each, {})) for each in rivals}
    title, *others = sorted(rivals, key=lambda each: -sizes[each])
    names = {each: {c.strip().lower() for c in headers[each].cells} - {""} for each in rivals}
    continued = any(names[each] >= names[title] for each in others)
    if continued or sizes[title] < _SUMMARY * sizes[others[0]]:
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


def _open(data: bytes, values: bool) -> "Workbook":
    from openpyxl import load_workbook

    book = load_workbook(io.BytesIO(data), read_only=True, data_only=values, keep_links=False)
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # some programs state a smaller range than they fill
    return book


def _rows(book: "Workbook", title: str, valueless: _Places) -> Rows:
    """Those that are not empty. Cells that are stored without a value are noted in `valueless`."""
    from openpyxl.cell.read_only import EMPTY_CELL

    for number, row in enumerate(book[title].iter_rows(), 1):
        cells = [_shown(cell.value, cell.number_format or "") for cell in row]
        for place, cell in enumerate(row):
            if cell.value is None and cell.data_type == "n" and cell is not EMPTY_CELL:
                valueless.setdefault(number, []).append(place)
        while cells and not cells[-1].strip():
            cells.pop()
        if cells:
            yield number, cells


def _refuse_formulas(book: "Workbook", title: str, places: _Places, name: str) -> None:
    for number, row in enumerate(islice(book[title].iter_rows(), max(places)), 1):
        for place in places.get(number, ()):
            if row[place].data_type == "f":
                raise UsageError(
                    f"The formula in cell {row[place].coordinate} of {name} has no stored result. "
                    "Open the file in a spreadsheet program, and save it."
                )


def _shown(value: object, style: str) -> str:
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
