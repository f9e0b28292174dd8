"""From a dataset and its options to rows that train and rows that are held out."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from agilerl.plugin_api import UsageError, integer
from agilerl_llm.data.formats import ChatFormat
from agilerl_llm.data.layouts import Layout
from agilerl_llm.data.loaders import TableLoader
from agilerl_llm.data.rows import held_out_filter, hold_out, remove_overlap
from agilerl_llm.data.streams import Records, Stream, is_streamed, open_streams
from agilerl_llm.data.tables import Chunk, Table, TooLarge

_log = logging.getLogger("agilerl")
_MOST_HELD_OUT = 264
"""Enough by default to rank the members, to confirm a target and to score the champion."""


class TableSource:
    """Of a stream, `train` and `test` are the first chunks. Its choices go into `config`."""

    def __init__(
        self,
        kind: type[TableLoader],
        source: object,
        config: dict[str, Any],
        version: int,
        every_column: bool,
        prompt_first: bool,
    ) -> None:
        self._kind, self._config = kind, config
        self._options = version, every_column, prompt_first
        self.stream: Stream | None = None
        if not config.get("streaming") and not is_streamed(source):
            try:
                self.train, self.test = self._read(source, "the data", config.get("subset"))
            except TooLarge as error:
                if "streaming" in config or not kind.streams or isinstance(source, list | tuple):
                    raise
                _log.info("%s So it is streamed.", str(error).removesuffix(" Use a part of it."))
                config["streaming"] = True
        if config.get("streaming") or is_streamed(source):
            if not kind.streams or config.get("streaming") is False:
                raise UsageError("This data is a stream, but here all of it has to be in memory.")
            self.stream, test = open_streams(source, config.get("subset"), "the data")
            self.train, self.test = self._first(self.stream), self._first(test) if test else None
        if is_streamed(test_source := config.get("test")):
            whole, part = open_streams(test_source, None, "the held-out data")
            self.test = self._first(part or whole)
        elif test_source is not None:
            whole_table, part_table = self._read(test_source, "the held-out data", None)
            self.test = part_table or whole_table

    def split(self, format: ChatFormat, trains: bool, of_a_run: bool) -> tuple[Table, Table]:
        """Unless it `trains`, a source with no held-out rows of its own is all held out."""
        config, column, train, test = self._config, self._kind.prompt_column, self.train, self.test
        if trains and test is not None and "held_out" in config:
            raise UsageError(f"held_out does not apply, since {test.name} is held out.")
        if test is None and (trains or "held_out" in config):
            config["held_out"] = _count(config.get("held_out"), len(train))
            train, test = hold_out(train, column, config["held_out"], format)
        elif test and format.version > 1 and (trains or of_a_run):
            train, test = remove_overlap(train, test, column)
        if self.stream:
            self.stream = replace(self.stream, left_out=len(self.train) - len(train))
        return train, test or train

    def further_rows(self, train: Table, test: Table) -> Callable[[Records, int], Table]:
        """It reads a later chunk of the stream, without what repeats a held-out row."""
        stream, apart = self.stream, held_out_filter(train, test, self._kind.prompt_column)
        assert stream
        return lambda records, start: apart(self._chunk(stream, records, start, train.layout))

    def _read(self, source: object, name: str, subset: str | None) -> tuple[Table, Table | None]:
        return self._kind.read(source, self._config.get("columns"), name, subset, *self._options)

    def _first(self, stream: Stream) -> Table:
        return self._chunk(stream, next(stream.chunks(), []), 0, None)

    def _chunk(self, stream: Stream, records: Records, start: int, layout: Layout | None) -> Table:
        return self._read(Chunk(records, start, stream.padded, layout), stream.name, None)[0]


def _count(held_out: float | None, rows: int) -> int:
    if held_out is None:
        return max(2, min(rows // 5, _MOST_HELD_OUT))
    if 0 < held_out < 1:
        return max(2, round(held_out * rows))
    return integer("held_out", held_out, low=2)
