"""A table from a CSV file or a workbook, with every cell as text."""

import os
from pathlib import Path

from agilerl.data.tables.csv import Sheet, read_csv
from agilerl.data.tables.header import Known
from agilerl.data.tables.margins import data_rows
from agilerl.data.tables.text import read_bytes, read_text, suffix_of
from agilerl.data.tables.workbook import read_workbook
from agilerl.errors import UsageError

_SEPARATORS = {".csv": ",", ".txt": ",", ".data": ",", ".tsv": "\t", ".tab": "\t"}
TABLE_SUFFIXES = (*_SEPARATORS, ".xlsx", ".xlsm")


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
        sheet = read_workbook(read_bytes(Path(path), name), name, known)
    return sheet if every_row else sheet._replace(rows=data_rows(sheet.header, sheet.rows, name))
