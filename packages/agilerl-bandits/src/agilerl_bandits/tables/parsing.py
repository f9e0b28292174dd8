"""From raw cells to a label for each row and typed feature columns."""

import collections
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from agilerl.plugin_api import Array, UsageError, refuse_unknown
from agilerl_bandits.tables.columns import (
    CHOICES,
    ColumnParser,
    TypedColumn,
    hardly_recurs,
    has_addresses,
    is_id,
    is_named_id,
    is_numeric,
    is_row_number,
    usual_unit,
)
from agilerl_bandits.tables.raw import TOTAL, Column, RawTable, is_nested, listed
from agilerl_bandits.tables.values import as_category, is_gap, normalized, other_spellings

if TYPE_CHECKING:
    from agilerl_bandits.tables.encoding import TableEncoding

_log = logging.getLogger("agilerl")
MAX_ARMS = 2_000
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9])?")
_DECIMAL = re.compile(r"-?\d+(\.\d+)?")
_TRUTH = {"true": True, "false": False}
FORMAT = 2
"""The stored format in which the present rules of reading and splitting began."""


@dataclass(frozen=True)
class Label:
    """The column that names each row's arm: the right one, or in a log the one that was pulled."""

    name: str
    keys: list[str]
    """One spelling of each arm, in order."""
    arms: list[str | float]
    """As users get them: numbers or truth values if all are, or else the text that came first."""

    @classmethod
    def of(cls, table: RawTable, column: Column, mark: str, keep_zeros: bool) -> tuple[Self, Array]:
        """Also returns each row's arm."""
        spelled = [as_category(value, mark, keep_zeros) for value in column.values]
        first: dict[str, str] = {}
        for key, value in zip(spelled, column.values, strict=True):
            first.setdefault(key, str(value))
        named: Mapping[str, str | float] = first
        if all(map(_PLAIN_NUMBER.fullmatch, named)):
            named = {key: float(key) if "." in key else int(key) for key in named}
        elif named.keys() <= _TRUTH.keys():
            named = {key: _TRUTH[key] for key in named}
        keys = sorted(named, key=lambda k: k if isinstance(named[k], str) else named[k])
        if len(keys) > MAX_ARMS:
            raise UsageError(
                f"Column {column.name!r} of {table.name} has {len(keys):,} different values, and a "
                f"table may have {MAX_ARMS:,} arms. The label must name one of a few choices."
            )
        indices = {key: index for index, key in enumerate(keys)}
        arms = np.array([indices[key] for key in spelled])[column.codes]
        cells = zip(spelled, column.values, strict=True)
        if merged := [value for key, value in cells if str(value) != first[key]]:
            _log.warning(
                "Labels that are taken for another spelling of one: %s.", listed(merged, 5)
            )
        return cls(column.name, keys, [named[key] for key in keys]), arms

    def check_learnable(self, arms: Array) -> None:
        rows = len(arms)
        if len(self.keys) < 2:
            raise UsageError(f"Every row's {self.name!r} is {self.arms[0]!r}. Two arms are needed.")
        fractions = all(map(_DECIMAL.fullmatch, self.keys)) and any("." in k for k in self.keys)
        if len(self.keys) > max(20, 0 if fractions else rows / 2):
            raise UsageError(
                f"Column {self.name!r} has {len(self.keys):,} different values in {rows:,} rows, "
                "like a measurement or an id. The label must name one of a few choices."
            )
        if lonely := [self.arms[arm] for arm in np.flatnonzero(np.bincount(arms) == 1)]:
            _log.warning("Arms that only one row has, perhaps by mistake: %s.", listed(lonely, 5))

    def arms_of(self, other: "Label") -> Array:
        """For each of another table's arms, this one's, or -1. At least one must be known."""
        indices = other_spellings(self.keys) | {key: index for index, key in enumerate(self.keys)}
        if not indices.keys() & other.keys:
            raise UsageError(f"The agent's arms are {listed(self.arms)}, not {listed(other.arms)}.")
        return np.array([indices.get(key, -1) for key in other.keys])


def lacks_label(label: Column) -> Array:
    """For each row. Among other codes of two letters, NA is North America or Namibia."""
    codes = all(len(str(value)) in (0, 2) and not str(value).isdigit() for value in label.values)
    gaps = np.array([is_gap(value) and not (codes and value == "NA") for value in label.values])
    return gaps[label.codes]


def labelled_rows(table: RawTable, index: int) -> RawTable:
    """Without rows that lack a label, and without the notes and totals under a table."""
    label, count = table.columns[index], len(table.row_numbers)
    if table.starts_with_data and label.name in label.values:
        raise UsageError(f"{table.name} seems to begin with data. Put a header row above it.")
    dropped = lacks_label(label)
    for row in reversed(range(max(count - 10, 0), count)):
        row_cells = [(column, column.codes[row]) for column in table.columns]
        filled = [
            (column, code) for column, code in row_cells if not _is_empty(column.values[code])
        ]
        column, code = filled[0] if filled else row_cells[index]
        unique = (column.codes == code).sum() == 1
        total = TOTAL.match(normalized(column.values[code]))
        if not (dropped[row] or (unique and (total or len(filled) == 1))):
            break
        dropped[row] = True
    if dropped.all():
        raise UsageError(f"No row of {table.name} has a value in column {label.name!r}.")
    if not dropped.any():
        return table
    _log.warning(
        "Rows of %s that have no label, or are a note or a total, are left out: %s.",
        *(table.name, listed(table.row_numbers[dropped].tolist(), 10)),
    )
    return table.take(np.flatnonzero(~dropped))


def _is_empty(value: object) -> bool:
    return isinstance(value, str) and not value


@dataclass
class ParsedTable:
    label: Label
    arms: Array
    """For each row, the index of its right arm."""
    columns: dict[str, TypedColumn]
    spelling: dict[str, str | None]
    """The table's `decimal` mark and order of `dates`, as far as they are known."""
    order: list[str]
    """The columns of a row that is given without names. Its ids are among them."""
    ids: list[Column]
    """Columns that are left out, but say which rows belong together."""
    format: int
    outcomes: list[Array]
    """The distinct values of a log's rewards and propensities, which are no features."""

    @classmethod
    def of(
        cls,
        table: RawTable,
        options: Mapping[str, object],
        like: "TableEncoding | None" = None,
        format: int = FORMAT,
    ) -> Self:
        """`like` is an agent's encoding, which has settled the columns and what they are.

        A run that began in `format` 1 keeps the columns and categories that it began with.
        """
        if options.get("label") is None:
            names = listed([column.name for column in table.columns])
            raise UsageError(
                f"Say which column names the right arm, with --label. Found: {names}. For a log, "
                "give --action, --reward and --propensity instead."
            )
        index = table.find(options["label"], "for the label")
        return cls.labelled(labelled_rows(table, index), index, options, like, format, outcomes={})

    @classmethod
    def labelled(
        cls,
        table: RawTable,
        index: int,
        options: Mapping[str, object],
        like: "TableEncoding | None" = None,
        format: int = FORMAT,
        *,
        outcomes: Mapping[int, ColumnParser],
    ) -> Self:
        """Every row has a label in the column `index`. `outcomes` are by column too."""
        ids, keep_zeros, reserved = list[Column](), format > 1, {index, *outcomes}
        if like is None:
            parsed, order, ids = _parse_features(table, reserved, options, format)
        else:
            found = [table.find(f.name, "for the agent") for f in like.features]
            parsed = {
                f.name: ColumnParser(table, table.columns[i], f.kind, f.unit, keep_zeros)
                for f, i in zip(like.features, found, strict=True)
            }
            order = like.order
            if outcomes:  # an interval must know which rows belong together
                ids = _ids_among(table, reserved.union(found))
        given = {key: _choice(key, options.get(key)) for key in CHOICES}
        spelling = dict(like.spelling if like else given)
        parsers = [*parsed.values(), *outcomes.values()]
        for key in CHOICES:
            shown = {parser.shows[key] for parser in parsers} - {None}
            spelling[key] = given[key] or (shown.pop() if len(shown) == 1 else spelling[key])
        columns = {name: parser.values(spelling, given) for name, parser in parsed.items()}
        label, arms = Label.of(
            table, table.columns[index], spelling["decimal"] or "point", keep_zeros
        )
        numbers = [parser.values(spelling, given).column.values for parser in outcomes.values()]
        return cls(label, arms, columns, spelling, order, ids, format, numbers)


def _choice(key: str, given: object) -> str | None:
    if given is None:
        return None
    word = {".": "point", ",": "comma", "dot": "point"}.get(normalized(given), normalized(given))
    refuse_unknown(f"value of {key}", [word], CHOICES[key])
    return word


def _parse_features(
    table: RawTable, reserved: set[int], options: Mapping[str, object], format: int
) -> tuple[dict[str, ColumnParser], list[str], list[Column]]:
    """The columns to learn from, those of a row without names, and the ids that are left out."""
    ignored, categorical, numeric = (
        named_columns(table, option, options.get(option, []))
        for option in ("ignore", "categorical", "numeric")
    )
    if both := categorical & numeric:
        raise UsageError(f"{table.columns[min(both)].name!r} is both categorical and numeric.")
    kinds = dict.fromkeys(categorical, "category") | dict.fromkeys(numeric, "number")
    wanted, order, ids = [], [], []
    for index, column in enumerate(table.columns):
        empty, kind = all(map(is_gap, column.values)), kinds.get(index, "")
        if index in reserved or (empty and (index in ignored or not column.name)):
            continue
        judged = format > 1 and not kind and not any(map(is_nested, column.values))
        if index in ignored:
            ids += [column] if judged and _kind_of_id(column) else []
        elif empty:
            _log.warning("Column %r is empty, so it is left out.", column.name)
        elif not kind and is_row_number(column):
            _log.warning("Column %r only numbers the rows, so it is left out.", column.name)
        elif not column.name:
            _log.warning("Column %d has no name, so it is left out.", index + 1)
        elif judged and (found := _kind_of_id(column)):
            order.append(column.name)
            _leave_out(column, found, ids)
        else:
            order.append(column.name)
            kind = "category" if judged and is_named_id(column) else kind
            unit = usual_unit(column.values) if kind == "number" else ""
            parser = ColumnParser(table, column, kind, unit, format > 1)
            if judged and parser.kind == "category" and hardly_recurs(column):
                _leave_out(column, "text that hardly recurs", ids)
            else:
                wanted.append((column.name, parser))
    counts = collections.Counter(normalized(name) for name, _ in wanted)
    if repeated := [name for name, _ in wanted if counts[normalized(name)] > 1]:
        raise UsageError(f"Several columns of {table.name} are named {repeated[0]!r}. Rename one.")
    return dict(wanted), order, ids


def named_columns(table: RawTable, option: str, given: object) -> set[int]:
    whole = any(normalized(column.name) == normalized(given) for column in table.columns)
    names = given if isinstance(given, list | tuple) else str(given).split(",")
    return {table.find(name, f"for {option}") for name in ([given] if whole else names)}


def _ids_among(table: RawTable, used: set[int]) -> list[Column]:
    others = (column for index, column in enumerate(table.columns) if index not in used)
    plain = (column for column in others if not any(map(is_nested, column.values)))
    return [c for c in plain if _kind_of_id(c) or (hardly_recurs(c) and not is_numeric(c))]


def _kind_of_id(column: Column) -> str | None:
    if has_addresses(column):
        return "e-mail addresses"
    return "ids" if is_id(column) else None


def _leave_out(column: Column, holding: str, ids: list[Column]) -> None:
    ids.append(column)
    _log.warning(
        "Column %r holds %s (%s different in %s rows), so it is left out. To learn from it, give "
        "--categorical or --numeric.",
        *(column.name, holding, f"{len(column.values):,}", f"{len(column.codes):,}"),
    )
