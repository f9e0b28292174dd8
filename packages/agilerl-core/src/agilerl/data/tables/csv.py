"""The header and rows of CSV text, with any usual separator."""

import csv
import io
from typing import NamedTuple

from agilerl.data.tables.header import Known, Rows, find_header
from agilerl.errors import UsageError


class Sheet(NamedTuple):
    delimiter: str
    """Empty for a workbook."""
    header: list[str]
    """Empty if the file is."""
    rows: Rows
    """Those that are not empty, each after its number from 1. None is longer than the header."""


def read_csv(text: str, name: str, known: Known, usual: str = ",") -> Sheet:
    """The header is the early row in which most cells are `known`. `name` is for messages."""
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    headers = {
        delimiter: find_header(_cells(text[: 2**20], name, delimiter), known)
        for delimiter in dict.fromkeys(usual + ",;\t|")
    }
    delimiter = max(headers, key=lambda each: headers[each].merit)
    _, start, header = headers[delimiter]
    # A header typed as "question, answer" shows that the space belongs to the delimiter.
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])

    def rows() -> Rows:
        for number, cells in _cells(text, name, delimiter, strict=True, spaced=spaced):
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


def _cells(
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
