"""Rows of plain values from files, folders, the hub and memory."""

import glob
import gzip
import io
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, TYPE_CHECKING, Any, TypeVar

from agilerl.plugin_api import (
    TABLE_SUFFIXES,
    NotFoundError,
    UsageError,
    read_table,
    read_text,
    refuse_unknown,
    suffix_of,
)

if TYPE_CHECKING:
    from datasets import Dataset

    from agilerl_llm.data.layouts import Layout

MAX_ROWS = 5_000_000
MAX_BYTES = 2**31
_HELD_OUT = ("test", "validation", "valid", "dev", "eval")
_JSON = (".jsonl", ".ndjson", ".json")
_FILES = (*_JSON, ".csv", ".tsv", ".parquet", ".arrow", ".txt", ".xls", ".xlsx", ".zip")
# The owner is needed: `datasets` takes a bare "json" or "text" to mean all of the current folder.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
MAX_DEPTH = 100
EVERY_COLUMN = "every column"
"""The key under which a row keeps all of the source's values, by the source's names."""
_Records = Iterator[tuple[int, object]]
"""Each with its number in the source."""
_T = TypeVar("_T")


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[dict[str, object]]
    numbers: list[int]  # by which a user finds each row in the source, from 1
    unit: str = "row"  # what those numbers count
    padded: bool = False  # by Arrow, which gives every nested dict all keys, with None if absent
    is_plain: bool = False  # its text is meant to be used as it is, without a chat template
    template: str | None = None  # for its prompts, if the model has no chat template
    layout: "Layout | None" = None  # by which its rows were converted

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, position: int) -> str:
        return f"{self.unit} {self.numbers[position]} of {self.name}"

    def take(self, positions: Sequence[int]) -> "Table":
        rows, numbers = [self.rows[i] for i in positions], [self.numbers[i] for i in positions]
        return replace(self, rows=rows, numbers=numbers)


@dataclass(frozen=True)
class Chunk:
    """A source that is some of a stream's records."""

    records: Sequence[object]
    start: int  # how many come before them
    padded: bool
    layout: "Layout | None"  # that of the first chunk


class MissingColumn(UsageError):
    """A source lacks a column that is required."""


class TooLarge(UsageError):
    """A source cannot be held in memory."""


@dataclass(frozen=True)
class Columns:
    """Which of a source's columns are the ones that a task reads."""

    required: Sequence[str]
    optional: Sequence[str]
    renamed: Mapping[str, str]  # from our name to the source's
    every_row: bool = False
    every_column: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.renamed, Mapping):
            first = [*self.required, *self.optional][0]
            raise UsageError(
                f'columns must be a dict such as {{"{first}": "NAME"}}, not {self.renamed!r}.'
            )
        refuse_unknown("column", self.renamed, [*self.required, *self.optional])

    def candidates(self, names: Sequence[str]) -> dict[str, list[str]]:
        """For each of our columns that is among `names`, all that could be it."""
        free = [name for name in names if name not in self.renamed.values()]
        found = {}
        for column in (*self.required, *self.optional):
            if column in self.renamed:
                renamed = self.renamed[column]
                found[column] = [name for name in names if name == renamed] or _like(renamed, names)
            else:
                found[column] = _like(column, free)
        return {column: matches for column, matches in found.items() if matches}

    def match(self, names: Sequence[str], source: str) -> dict[str, str]:
        """The source's name for each of our columns that it has."""
        found = self.candidates(names)
        for column in (*self.required, *self.renamed):
            if column not in found:
                raise MissingColumn(
                    f"There is no column {self.renamed.get(column, column)!r} in {source}, "
                    f"which has {_listed(names)}. Say which to use: "
                    f'columns={{"{column}": "NAME"}} in Python, or --columns {column}=NAME.'
                )
        for column, matches in found.items():
            if len(matches) > 1:
                raise UsageError(
                    f"More than one column of {source} could be {column!r}: {_listed(matches)}. "
                    "Rename all but one, or give its exact name in `columns`."
                )
        return {column: matches[0] for column, matches in found.items()}

    def used(self, names: Sequence[str], source: str) -> list[str]:
        """Those that have to be read. With nothing required, one is, so that rows are counted."""
        matched = self.match(names, source).values()
        return list(names if self.every_column or not matched else dict.fromkeys(matched))


def read_splits(
    source: object,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    columns: Mapping[str, str] | None = None,
    subset: str | None = None,
    name: str = "the data",
    every_row: bool = False,
    every_column: bool = False,
) -> tuple[Table, Table | None]:
    """The training rows, and the held-out rows if the source has its own.

    `name` stands in messages for a source in memory. A missing optional value is None. With
    `every_row`, a table's units, totals and notes stay in, as in a run that began in format 1.
    """
    wanted = Columns(required, optional, columns or {}, every_row, every_column)
    if isinstance(source, str | os.PathLike):
        tables = _named(source, subset, wanted)
    else:
        refuse_subset(subset, name)
        tables = _in_memory(source, name, wanted)
    return tables[0], tables[1] if len(tables) > 1 else None


def _named(source: str | os.PathLike[str], subset: str | None, wanted: Columns) -> list[Table]:
    given = os.fspath(source)
    with reading(given):
        path = Path(given).expanduser()
        if given and path.is_dir():
            return _repository(path.resolve(), path.resolve().name, subset, wanted)
        if path.is_file():
            refuse_subset(subset, path.name)
            return [_file(path, path.name, wanted)]
    is_file = suffix_of(given) in _FILES
    if is_file or not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        hint = "" if is_file else " A dataset on the hub is a string such as 'openai/gsm8k'."
        raise NotFoundError(f"There is no such file or folder: {str(path.absolute())!r}.{hint}")
    with reading(f"{source}, which is no file or folder here, from the Hugging Face hub", True):
        return _repository(source, source, subset, wanted)


def _file(path: Path, name: str, wanted: Columns) -> Table:
    suffix = suffix_of(name)
    _refuse_size(name, size=path.stat().st_size)
    if suffix == ".parquet":
        with gzip.open(path) if name.lower().endswith(".gz") else path.open("rb") as file:
            return _parquet(file, name, wanted)
    if suffix in TABLE_SUFFIXES:
        return _table(_sheet(path, name, wanted), name, wanted)
    if suffix not in _JSON:
        raise UsageError(
            f"The suffix of {name} is unknown. Save it as .jsonl, .json, .csv, .tsv, .xlsx or "
            ".parquet."
        )
    text = read_text(path, name)
    if _is_json_lines(text, suffix):
        return _table(_json_lines(text, name), name, wanted, "line")
    return _table(_json_document(text, name, wanted), name, wanted)


def _sheet(path: Path, name: str, wanted: Columns) -> _Records:
    _, header, rows = read_table(
        path, lambda cells: len(wanted.candidates(cells)), name=name, every_row=wanted.every_row
    )
    answer = wanted.match(header, name).get("answer") if header else None
    for number, cells in rows:
        record = dict(zip_longest(header, cells))
        # A reward compares with it, and in a spreadsheet nobody sees a stray space.
        if (text := record.get(answer)) and "\n" not in text and not wanted.every_row:
            record[answer] = text.strip(" \xa0")
        yield number, record


def _parquet(file: IO[bytes] | gzip.GzipFile, name: str, wanted: Columns) -> Table:
    import datasets
    from pyarrow.parquet import ParquetFile

    # Dataset.from_parquet would take the name for a glob pattern, and copy the file to a cache.
    parquet = ParquetFile(file)
    _refuse_size(name, rows=parquet.metadata.num_rows)
    used = wanted.used(parquet.schema_arrow.names, name)
    return _dataset(datasets.Dataset(parquet.read(used), fingerprint="0"), name, wanted)


def _repository(
    location: Path | str, name: str, subset: str | None, wanted: Columns
) -> list[Table]:
    """A folder, or the id of a dataset on the hub."""
    import datasets

    with ExitStack() as stack:
        cache = None
        if isinstance(location, Path):
            if datasets.is_progress_bar_enabled():
                datasets.disable_progress_bars()
                stack.callback(datasets.enable_progress_bars)
            if (location / "state.json").exists() or (location / "dataset_dict.json").exists():
                refuse_subset(subset, name)
                return _in_memory(datasets.load_from_disk(str(location)), name, wanted)
            cache = stack.enter_context(TemporaryDirectory())  # so that it is never stale
            # `datasets` would take such a name for a pattern.
            if glob.escape(str(location)) != str(location):
                link = shutil.copy if os.name == "nt" else os.symlink  # there it needs a privilege
                location = shutil.copytree(location, Path(cache, "links"), copy_function=link)
        builder = datasets.load_dataset_builder(str(location), subset, cache_dir=cache)
        if builder.name in ("csv", "json"):  # whose readers change values: see _json_lines
            splits = splits_of(builder.config.data_files, name)
            return [_shards(files, label, wanted) for label, files in splits]
        for split in (builder.info.splits or {}).values():
            _refuse_size(name, rows=split.num_examples or 0)
        builder.download_and_prepare()
        return _in_memory(builder.as_dataset(), name, wanted)


def _shards(files: Sequence[str], name: str, wanted: Columns) -> Table:
    import datasets

    rows: list[dict[str, object]] = []
    for file in files:
        local = datasets.DownloadManager().download(file) if "://" in file else file
        table = _file(Path(local), f"{name}: {Path(file).name}", wanted)
        if len(files) == 1:
            return replace(table, name=name)
        rows += table.rows
        _refuse_size(name, rows=len(rows))
    return _table(enumerate(rows, 1), name, replace(wanted, renamed={}))


def _in_memory(source: object, name: str, wanted: Columns) -> list[Table]:
    if isinstance(source, Chunk):
        table = _table(enumerate(source.records, source.start + 1), name, wanted)
        return [replace(table, padded=source.padded)]
    if isinstance(source, list | tuple):
        _refuse_size(name, rows=len(source))
        return [_table(enumerate(source, 1), name, wanted)]
    import datasets

    if isinstance(source, datasets.Dataset):
        return [_dataset(source, name, wanted)]
    if isinstance(source, dict) and {type(part) for part in source.values()} == {datasets.Dataset}:
        return [_dataset(part, label, wanted) for label, part in splits_of(source, name)]
    raise UsageError(
        f"Cannot read {name} from this {type(source).__name__}. Give a path, a hub id, a list of "
        "dicts, or a Dataset or DatasetDict. Only a run's training data can be streamed."
    )


def splits_of(parts: Mapping[str, _T], name: str) -> list[tuple[str, _T]]:
    """The training part and any held-out part, each with its name for messages."""
    if len(parts) == 1:
        return [(name, part) for part in parts.values()]
    if "train" not in parts:
        raise UsageError(
            f"There is no 'train' split in {name}, which has {_listed(list(map(str, parts)))}. "
            "Load the one you want with `datasets`, and pass that."
        )
    chosen = [split for split in ("train", *_HELD_OUT) if split in parts][:2]
    return [(f"{name} ({split})", parts[split]) for split in chosen]


def _dataset(dataset: "Dataset", name: str, wanted: Columns) -> Table:
    _refuse_size(name, rows=len(dataset))
    if not len(dataset):
        return _table(iter(()), name, wanted)
    used = wanted.used(dataset.column_names, name)
    table = _table(enumerate(dataset.with_format(None, used), 1), name, wanted)
    return replace(table, padded=True)


def _table(records: _Records, name: str, wanted: Columns, unit: str = "row") -> Table:
    table = Table(name, [], [], unit)
    is_used: dict[str, bool] = {}
    for number, record in records:
        table.numbers.append(number)
        if not isinstance(record, Mapping):
            raise UsageError(f"Expected named columns in {table.where(-1)}, not {record!r:.60}.")
        if not record.keys() <= is_used.keys():
            is_used |= {key: bool(wanted.candidates([key])) for key in record}
        table.rows.append({k: v for k, v in record.items() if is_used[k] or wanted.every_column})
        _refuse_size(name, rows=len(table))
    if not table:
        raise UsageError(f"There are no rows in {name}.")
    names = wanted.match(list(is_used), name)
    for i, record in enumerate(table.rows):
        where = table.where(i)
        row = table.rows[i] = {
            column: _plain(record.get(key), where) for column, key in names.items()
        }
        for column, value in row.items():
            if value is None or value != value:  # NaN is how pandas writes a gap
                if column in wanted.required:
                    raise no_value(names[column], where)
                row[column] = None
        if wanted.every_column:  # a shard's rows have been through here before
            whole = record.get(EVERY_COLUMN) or {key: record.get(key) for key in is_used}
            row[EVERY_COLUMN] = _plain(whole, where, -1)
    return table


def no_value(column: str, where: str) -> UsageError:
    return UsageError(
        f"There is no value for {column!r} in {where}. Fill it in, or remove the row."
    )


def _plain(value: object, where: str, depth: int = 0) -> object:
    if depth > MAX_DEPTH:
        raise _too_deep(where)
    if isinstance(value, str):
        if not value.isascii() and (half := _SURROGATE.search(value)):  # tokenizers fail on these
            raise UsageError(f"There is half a character, {half[0]!r}, in {where}. Remove it.")
        return str(value)
    if type(value).__name__ == "NAType":  # pandas's gap, which cannot even be compared
        return None
    if hasattr(value, "tolist"):  # NumPy and torch
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where, depth + 1) for item in value]
    return value


def _refuse_size(name: str, rows: int = 0, size: int = 0) -> None:
    if rows > MAX_ROWS or size > MAX_BYTES:
        limit = f"{MAX_ROWS:,} rows" if rows > MAX_ROWS else f"{MAX_BYTES / 2**30:g} GiB"
        raise TooLarge(f"Cannot hold {name} in memory: it has over {limit}. Use a part of it.")


def refuse_subset(subset: str | None, name: str) -> None:
    if subset is not None:
        raise UsageError(f"There are no subsets in {name}. Leave out subset={subset!r}.")


@contextmanager
def reading(what: str, is_remote: bool = False) -> Iterator[None]:
    try:
        yield
    except (UsageError, MemoryError):
        raise
    except Exception as error:  # datasets, Arrow and the hub's client share no base class
        kind = NotFoundError if is_remote else UsageError
        raise kind(f"Cannot read {what}: {error.__cause__ or error}") from error


def _listed(names: Sequence[object]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:30]) or "none"
    return shown + (f" and {len(names) - 30:,} more" if len(names) > 30 else "")


def _like(wanted: str, names: Sequence[str]) -> list[str]:
    """Whatever the case; and if there is none such, whatever stands between the words."""
    folded = str(wanted).strip().casefold()
    same = [name for name in names if str(name).strip().casefold() == folded]
    return same or [name for name in names if _words(name) == _words(wanted)]


def _words(name: object) -> list[str]:
    return re.split(r"(?<=\w)[-\s_]+(?=\w)", str(name)[:200].strip().casefold())


def _too_deep(where: str) -> UsageError:
    return UsageError(f"Values are nested more than {MAX_DEPTH} deep in {where}. Flatten them.")


def _json_lines(text: str, name: str) -> _Records:
    """The reader of `datasets` guesses one type for each column, which changes answers: 1 beside
    2.5 becomes 1.0, "007" beside 1 becomes 7, a date becomes a timestamp, and an integer past 64
    bits fails. So the standard library reads JSON.
    """
    # Not splitlines(), which also breaks at characters that JSON strings may hold.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line.strip():
            yield number, parse_json(line.rstrip(), name, number)


def _is_json_lines(text: str, suffix: str) -> bool:
    """Suffixes mislead: `Dataset.to_json("data.json")` writes one object on each line."""
    first, _, rest = text.lstrip().partition("\n")
    if suffix != ".json":
        return not first.startswith("[") or rest.startswith("[")
    try:
        return bool(rest.strip()) and isinstance(json.loads(first), dict)
    except (ValueError, RecursionError):
        return False


def _json_document(text: str, name: str, columns: Columns) -> _Records:
    data = parse_json(text, name) if text.strip() else []
    if isinstance(data, dict):
        data = _unpack(data, name, columns)
    return enumerate(data if isinstance(data, list) else [data], 1)


def _unpack(data: dict[str, Any], name: str, columns: Columns) -> list[object]:
    """The rows in an object that holds columns, wraps a list of rows, or is the only row."""
    tables = [k for k, v in data.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    if len(tables) == 1 and columns.candidates(list(data[tables[0]][0])):
        return data[tables[0]]
    if tables and not columns.candidates(list(data)):
        if len(tables) > 1:
            raise UsageError(f"There are several lists in {name}: {_listed(tables)}. Keep one.")
        return data[tables[0]]
    used = {key: data[key] for key in columns.match(list(data), name).values()}
    if any(isinstance(value, str) for value in used.values()):
        return [data]
    if not all(isinstance(column, list) for column in used.values()):
        raise UsageError(
            f"The columns of {name} must be lists. Save a list of objects, one for each row "
            '(in pandas, orient="records").'
        )
    lengths = {key: len(column) for key, column in used.items()}
    if len(set(lengths.values())) > 1:
        raise UsageError(f"The columns of {name} differ in length: {lengths}.")
    if columns.every_column:
        used |= {k: v for k, v in data.items() if type(v) is list and len(v) in lengths.values()}
    return [dict(zip(used, row, strict=True)) for row in zip(*used.values(), strict=True)]


def parse_json(text: str, name: str, line: int | None = None) -> object:
    where = f"line {line} of {name}" if line else name
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        near = text[max(error.pos - 20, 0) : error.pos + 20]
        raise UsageError(
            f"Malformed JSON in line {line or error.lineno} of {name}, column {error.colno}: "
            f"{error.msg.removesuffix(' at')}, near {near!r}."
        ) from None
    except ValueError:
        raise UsageError(f"A number in {where} has too many digits. Put it in quotes.") from None
    except RecursionError:
        raise _too_deep(where) from None
