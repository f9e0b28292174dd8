"""A table's cells as they were written: from the core's reader, Parquet or a data frame."""

import functools
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from agilerl.plugin_api import (
    TABLE_SUFFIXES,
    Array,
    NotFoundError,
    UsageError,
    read_table,
    suffix_of,
)
from agilerl_bandits.tables.values import normalized

_log = logging.getLogger("agilerl")
TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt\w*|ergebnis|average|mean)\W*(\(.*\))?$")
MAX_CELLS, MAX_COLUMNS = 200_000_000, 20_000
_PARQUET = (".parquet", ".pq")
_NESTED = list | tuple | set | dict | bytes | np.ndarray
_ROWS_AT_ONCE, _TITLE_ROWS = 50_000, 10


@dataclass(frozen=True)
class Column:
    """Row i holds `values[codes[i]]`, so each distinct value is looked at once."""

    name: str
    values: Array
    """Text, or the numbers, dates and truth values of a typed table. An empty cell is ''."""
    codes: Array
    kind: str = ""
    """`category`, if a typed table says so."""

    def take(self, rows: Array) -> "Column":
        codes, used = pd.factorize(self.codes[rows])
        return Column(self.name, self.values[used], codes, self.kind)


@dataclass(frozen=True)
class RawTable:
    name: str
    columns: list[Column]
    row_numbers: Array
    """As a spreadsheet shows them, for messages."""
    separator: str = ""
    workbook: bool = False

    def take(self, rows: Array) -> "RawTable":
        columns = [column.take(rows) for column in self.columns]
        return replace(self, columns=columns, row_numbers=self.row_numbers[rows])

    def beside(self, targets: "RawTable") -> "RawTable":
        """With the one column of `targets` as its last. A column with no name numbers the rows."""
        columns = [column for column in targets.columns if column.name] or targets.columns
        if len(columns) != 1:
            raise UsageError(f"{targets.name} must have one column, not {len(columns)}.")
        extra, (column,) = len(targets.row_numbers) - len(self.row_numbers), columns
        # Above a single column, a title differs from the header only in being no row's label.
        if (
            0 < extra < _TITLE_ROWS
            and not np.isin(column.codes[:extra], column.codes[extra:]).any()
        ):
            column = replace(column, name=str(column.values[column.codes[extra - 1]]))
            targets = replace(targets, columns=[column]).take(np.arange(extra, len(column.codes)))
            columns = targets.columns
        if (own := len(self.row_numbers)) != (other := len(targets.row_numbers)):
            raise UsageError(
                f"{self.name} has {own:,} rows, but {targets.name} has {other:,}. Each needs a "
                "header, and empty rows do not count."
            )
        gaps = [np.diff(table.row_numbers) > 1 for table in (self, targets)]
        if gaps[0].any() and gaps[1].any() and (gaps[0] != gaps[1]).any():
            raise UsageError(
                f"{self.name} and {targets.name} have empty rows in different places, so it is "
                "not clear which rows belong together."
            )
        name = columns[0].name
        while not name or normalized(name) in self._indices:
            name = f"target {name}".strip()
        return replace(self, columns=[*self.columns, replace(columns[0], name=name)])

    def where(self, column: Column, value: int) -> str:
        """For a message: a value, and where it first occurs."""
        row = self.row_numbers[(column.codes == value).argmax()]
        return f"{column.values[value]!r:.60} in row {row}, column {column.name!r} of {self.name}"

    def find(self, name: object, purpose: str) -> int:
        """A column's index, by its exact name, or else whatever its case and spaces."""
        alike = self._indices.get(normalized(name), [])
        matches = [index for index in alike if self.columns[index].name == str(name)] or alike
        if len(matches) > 1:
            raise UsageError(f"{len(matches)} columns of {self.name} are named {name!r}.")
        if not matches:
            advice = " It needs a header row, with commas, semicolons, tabs or bars between."
            headless = len(self.columns) == 1 or self.starts_with_data
            raise UsageError(
                f"There is no column {name!r} {purpose} in {self.name}, which has "
                f"{listed([column.name for column in self.columns])}.{advice if headless else ''}"
            )
        return matches[0]

    @property
    def starts_with_data(self) -> bool:
        return 2 * sum(column.name[:1].isdigit() for column in self.columns) >= len(self.columns)

    @functools.cached_property
    def _indices(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for index, column in enumerate(self.columns):
            indices.setdefault(normalized(column.name), []).append(index)
        return indices


def listed(names: Sequence[object], most: int = 30) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:most])
    return shown + (f" and {len(names) - most:,} more" if len(names) > most else "")


def read_raw_table(
    source: str | Path | pd.DataFrame, expected: Sequence[object], every_row: bool = False
) -> RawTable:
    """A file's header is the early row that has most of the `expected` names."""
    if isinstance(source, pd.DataFrame):
        return _from_frame(source, "the data frame", every_row)
    path, names = Path(source), set(map(normalized, expected))
    if not path.is_file():
        raise NotFoundError(f"There is no such file: {source!r}.")
    if suffix_of(path.name) in _PARQUET:
        return _from_parquet(path, every_row)
    if suffix_of(path.name) not in TABLE_SUFFIXES:
        raise UsageError(
            f"{path.name} is not named as a table. Save it as .csv, .tsv, .xlsx or .parquet."
        )

    def known(cells: list[str]) -> int:
        """A row of words is likelier to be the header than one with numbers."""
        words = not any(cell.strip()[:1].isdigit() for cell in cells)
        return len(names.intersection(map(normalized, cells))) * (1 + words)

    return _from_rows(path.name, *read_table(path, known, every_row=every_row))


def _from_rows(
    name: str, separator: str, header: list[str], rows: Iterator[tuple[int, list[str]]]
) -> RawTable:
    seen: list[dict[str, int]] = [{} for _ in header]
    codes: list[list[Array]] = [[] for _ in header]
    numbers: list[int] = []
    # With `every_row`, which runs of format 1 need, the reader keeps repeated headers.
    rows = (row for row in rows if [row[1][0].lstrip("\ufeff"), *row[1][1:]] != header)
    while part := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        numbers += (number for number, _ in part)
        _refuse_size(name, len(numbers), len(header))
        padded = (cells + [""] * (len(header) - len(cells)) for _, cells in part)
        for known, found, cells in zip(seen, codes, zip(*padded, strict=True), strict=True):
            found.append(
                np.array([known.setdefault(c.strip(), len(known)) for c in cells], np.int32)
            )
    if not numbers:
        raise UsageError(f"There are no rows in {name}.")
    columns = [
        Column(title.strip(), _objects(known), np.concatenate(found))
        for title, known, found in zip(header, seen, codes, strict=True)
    ]
    return RawTable(name, columns, np.array(numbers), separator, workbook=not separator)


def _from_parquet(path: Path, every_row: bool) -> RawTable:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path) as file:
            _refuse_size(path.name, file.metadata.num_rows, file.metadata.num_columns)
            frame = file.read().to_pandas()
    except (OSError, pyarrow.ArrowException) as error:
        raise UsageError(f"Cannot read {path.name} as Parquet: {error}") from None
    return _from_frame(frame, path.name, every_row)


def _without_totals(frame: pd.DataFrame, name: str) -> pd.DataFrame:
    """Last rows that are named as totals, as `frame.loc["Total"] = frame.sum()` leaves one."""
    end = len(frame)
    while end > 1:
        row, above = frame.iloc[end - 1], frame.iloc[: end - 1]
        named = bool(TOTAL.match(normalized(row.name)))
        texts = [cell for cell in row if isinstance(cell, str) and any(map(str.isalpha, cell))]
        if not named and texts and all(TOTAL.match(normalized(text)) for text in texts):
            named = "total" in normalized(texts[0]) and not above.isin(texts).any(axis=None)
        if not named:
            break
        end -= 1
    if end < len(frame):
        _log.warning("Left out of %s: the totals from row %s on.", name, f"{end + 1:,}")
    return frame.iloc[:end]


def _from_frame(frame: pd.DataFrame, name: str, every_row: bool) -> RawTable:
    _refuse_size(name, *frame.shape)
    if frame.empty:
        raise UsageError(f"There are no rows in {name}.")
    columns, frame = [], frame if every_row else _without_totals(frame, name)
    for title, series in frame.items():
        try:
            codes, values = pd.factorize(series, use_na_sentinel=False)
        except TypeError:  # lists and mappings, which a user may yet ignore
            codes, values = np.arange(len(series)), series
        kind = "category" * isinstance(series.dtype, pd.CategoricalDtype)
        columns.append(
            Column(str(title).strip(), _objects(map(plain_value, values.tolist())), codes, kind)
        )
    return RawTable(name, columns, np.arange(len(frame)) + 1)


def plain_value(value: object) -> object:
    """A cell as a Python value. NumPy's and pandas' missing values become ''."""
    value = pd.Series([value])[0] if isinstance(value, np.datetime64 | np.timedelta64) else value
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str):
        return value.strip()
    return "" if pd.api.types.is_scalar(value) and pd.isna(value) else value


def is_nested(value: object) -> bool:
    return isinstance(value, _NESTED)


def _objects(values: Iterable[object]) -> Array:
    return np.fromiter(values, object)


def _refuse_size(name: str, rows: int, columns: int) -> None:
    if rows * columns > MAX_CELLS or columns > MAX_COLUMNS:
        raise UsageError(
            f"{name} has over {MAX_CELLS:,} cells or {MAX_COLUMNS:,} columns. Use a part of it."
        )
