"""Data that is larger than memory, read through `datasets` and shuffled a chunk at a time."""

import bisect
import functools
import glob
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from agilerl.plugin_api import UsageError, suffix_of
from agilerl_llm.data.rows import Row
from agilerl_llm.data.tables import parse_json, reading, refuse_subset, splits_of

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

_log = logging.getLogger("agilerl")
CHUNK = 8192
"""Records that are read, encoded and shuffled together."""
_KEPT_CHUNKS = 4
_COUNTED = 1_000_000
Records = list[Mapping[str, object]]


@dataclass(frozen=True)
class Stream:
    name: str
    records: Callable[[], Iterable[Mapping[str, object]]]
    """The same ones at each call."""
    length: int | None = None
    ends: bool = False
    """Whether it is known to."""
    padded: bool = True
    """As a `Table` is."""
    left_out: int = 0
    """Of its records, those that are known not to be trained on."""

    def chunks(self, first: int = 0) -> Iterator[Records]:
        with reading(self.name):
            records = itertools.islice(self.records(), first * CHUNK, None)
            while chunk := list(itertools.islice(records, CHUNK)):
                yield chunk

    def count(self, is_asked_for: bool) -> int:
        """The rows to train on. One that may never end is read far only if that `is_asked_for`."""
        if self.length is not None:
            return self.length - self.left_out
        _log.info("Counting the rows of %s. With `steps`, that is not needed.", self.name)
        total = 0
        for chunk in self.chunks():
            total += len(chunk)
            if total > _COUNTED and not (self.ends or is_asked_for):
                raise UsageError(
                    f"{self.name} has over {_COUNTED:,} rows, and may never end. Give steps or "
                    "seconds, or epochs if it does end."
                )
        return total - self.left_out


def is_streamed(source: object) -> bool:
    parts = source.values() if isinstance(source, dict) else [source]
    return any(kind.__name__ == "IterableDataset" for part in parts for kind in type(part).__mro__)


def open_streams(source: object, subset: str | None, name: str) -> tuple[Stream, Stream | None]:
    """The training rows, and the held-out rows if the source has its own."""
    import datasets

    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        name = path.name if path.exists() else os.fspath(source)
        with reading(name):
            if path.is_file():
                refuse_subset(subset, name)
                return _of_files([str(path)], name), None
            if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
                source = datasets.load_from_disk(str(path))
            else:
                builder = datasets.load_dataset_builder(
                    str(path) if path.exists() else name, subset
                )
                if builder.name in ("csv", "json"):
                    parts = splits_of(builder.config.data_files, name)
                    streams = [_of_files(list(files), label) for label, files in parts]
                    return streams[0], next(iter(streams[1:]), None)
                source, subset = builder.as_streaming_dataset(), None
    refuse_subset(subset, name)
    parts = splits_of(source, name) if isinstance(source, dict) else [(name, source)]
    streams = [_of_dataset(part, label) for label, part in parts]
    return streams[0], next(iter(streams[1:]), None)


def _of_dataset(dataset: "Dataset | IterableDataset", name: str) -> Stream:
    if is_streamed(dataset):
        # Its card's count is wrong once it is filtered or cut, but says that it ends.
        return Stream(name, dataset.with_format(None).__iter__, ends=bool(dataset.info.splits))
    if not hasattr(dataset, "shuffle"):
        raise UsageError(f"Cannot stream {name}, which is a {type(dataset).__name__}.")
    return Stream(name, dataset.with_format(None).shuffle(seed=0).__iter__, len(dataset))


def _of_files(files: list[str], name: str) -> Stream:
    """Values keep the types that they have in a file which is read whole."""
    import datasets

    suffix = suffix_of(files[0])
    patterns = [file if "://" in file else glob.escape(file) for file in files]
    load = functools.partial(
        datasets.load_dataset, data_files=patterns, split="train", streaming=True
    )
    if suffix == ".parquet":
        return Stream(name, load("parquet").__iter__, ends=True)
    if suffix in (".csv", ".tsv"):
        options = {
            "sep": "\t" if suffix == ".tsv" else ",",
            "encoding": "utf-8-sig",
            "na_filter": False,
        }
        header = next(iter(load("csv", nrows=1, **options)))
        texts = datasets.Features(dict.fromkeys(header, datasets.Value("string")))
        return Stream(
            name, load("csv", features=texts, **options).__iter__, ends=True, padded=False
        )
    if suffix not in (".jsonl", ".ndjson", ".json"):
        raise UsageError(f"{name} cannot be streamed. Save it as JSON Lines, CSV or Parquet.")
    lines = load("text", encoding="utf-8-sig")

    def records() -> Iterator[Mapping[str, object]]:
        for number, line in enumerate(lines, 1):
            if number == 1 and line["text"].lstrip().startswith("["):
                raise UsageError(
                    f"{name} is one list, which cannot be streamed. Save it as JSON Lines."
                )
            if line["text"].strip():
                yield parse_json(line["text"], name, number)  # type: ignore[misc]

    return Stream(name, records, ends=True, padded=False)


class Bookmark(NamedTuple):
    """Where a chunk begins."""

    position: int
    """In rows that were served, over all epochs."""
    epoch: int
    chunk: int


class RowStream:
    """Rows by their position, which depends only on the source and the seed.

    `encode` gives the rows to train on, from a chunk's records and the number of those before it.
    """

    def __init__(
        self,
        stream: Stream,
        encode: Callable[[Records, int], list[Row]],
        first: list[Row],
        seed: int,
    ) -> None:
        self.source, self._encode, self._first, self._seed = stream, encode, first, seed
        self._bookmarks = [Bookmark(0, 0, 0)]
        self._rows: dict[Bookmark, list[Row]] = {}
        self._chunks, self._next = stream.chunks(), 0
        self._end: int | None = None
        """The first chunk that the source does not have, once that is known."""

    def rows_at(self, position: int, count: int) -> list[Row]:
        """A chunk's last batch may be shorter."""
        bookmark = self.bookmark(position)
        return self._chunk(bookmark)[position - bookmark.position :][:count]

    def bookmark(self, position: int) -> Bookmark:
        """Of the chunk that has this position."""
        while True:
            at = bisect.bisect(self._bookmarks, position, key=lambda mark: mark.position) - 1
            bookmark = self._bookmarks[at]
            rows = self._chunk(bookmark)
            if position < bookmark.position + len(rows):
                return bookmark
            has_ended = bookmark.chunk == self._end
            epoch, chunk = (
                (bookmark.epoch + 1, 0) if has_ended else (bookmark.epoch, bookmark.chunk + 1)
            )
            self._bookmarks.insert(at + 1, Bookmark(bookmark.position + len(rows), epoch, chunk))

    def known_bookmark(self, position: int) -> Bookmark:
        """Of the latest chunk that has served a row before this position. It reads nothing."""
        return max(mark for mark in self._bookmarks if mark.position < max(position, 1))

    def restore(self, bookmark: Bookmark) -> None:
        """So that the chunks before it need not be encoded again."""
        if bookmark not in self._bookmarks:
            bisect.insort(self._bookmarks, bookmark)

    def _chunk(self, bookmark: Bookmark) -> list[Row]:
        if bookmark not in self._rows:
            rows = self._read(bookmark.chunk) if bookmark.chunk else self._first
            order = np.random.default_rng([self._seed, *bookmark[1:]]).permutation(len(rows))
            self._rows[bookmark] = [rows[i] for i in order]
            if len(self._rows) > _KEPT_CHUNKS:
                del self._rows[next(iter(self._rows))]
        return self._rows[bookmark]

    def _read(self, chunk: int) -> list[Row]:
        if chunk == self._end:
            return []
        if chunk != self._next:
            self._chunks = self.source.chunks(chunk)
        self._next, records = chunk + 1, next(self._chunks, None)
        if records is None:
            self._end = chunk
        return self._encode(records, chunk * CHUNK) if records else []
