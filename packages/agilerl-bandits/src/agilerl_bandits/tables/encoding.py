"""How a table's rows become contexts. It is fitted to training rows, and saved with an agent."""

import dataclasses
import functools
import hashlib
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from agilerl.plugin_api import Array, UsageError
from agilerl.protocols import State
from agilerl_bandits.tables.columns import TypedColumn
from agilerl_bandits.tables.parsing import Label, ParsedTable
from agilerl_bandits.tables.raw import Column, is_nested, listed, plain_value
from agilerl_bandits.tables.values import (
    as_category,
    as_days,
    as_number,
    is_gap,
    normalized,
    other_spellings,
)

_log = logging.getLogger("agilerl")
_MOST_LEVELS = {1: 256, 2: 1024}
"""By the format in which a run began."""
MAX_WIDTH = 100_000
_NARROW = 16
_ROWS_AT_ONCE, _NUMBERS_AT_ONCE = 4096, 2**22


@dataclass(frozen=True)
class Feature:
    """How one column becomes a part of the context.

    A number or date is standardised and then squashed, and flagged if it can be missing.

    A category is one of `levels`, or else all zeros. Levels may be names, and agents get shared, so
    they are kept as digests under `salt`. Only an agent of format 1 has none, and keeps the text.
    """

    name: str
    kind: str
    centre: float = 0.0
    scale: float = 1.0
    flagged: bool = False
    unit: str = ""
    levels: list[str] = dataclasses.field(default_factory=list)
    salt: str = ""
    aliases: dict[str, int] = dataclasses.field(default_factory=dict)
    """The levels' indices under the digests of their other spellings."""

    @classmethod
    def fit(cls, name: str, values: TypedColumn, rows: Array, format: int) -> Self | None:
        """None if the column tells these rows nothing."""
        seen = values.column.values[values.column.codes[rows]]
        if values.kind == "category":
            return cls._of_levels(name, _levels(name, seen, _MOST_LEVELS[min(format, 2)]))
        known = seen[~np.isnan(seen)]
        flagged = len(known) < len(seen)
        if not len(known) or (known.min() == known.max() and not flagged):
            return None
        # A few wild values must not flatten all the others.
        clipped = known.clip(*np.quantile(known, [0.01, 0.99], method="nearest"))
        clipped = clipped if clipped.min() < clipped.max() else known
        size = np.abs(clipped).max() or 1.0  # so that the squares stay finite
        scale = size * (clipped / size).std() if clipped.min() < clipped.max() else size
        return cls(name, values.kind, float(clipped.mean()), float(scale), flagged, values.unit)

    @classmethod
    def _of_levels(cls, name: str, levels: Sequence[str]) -> Self | None:
        if not levels:
            return None
        salt = _digest(repr(levels), "")
        aliases = {_digest(text, salt): index for text, index in other_spellings(levels).items()}
        digests = [_digest(level, salt) for level in levels]
        return cls(name, "category", levels=digests, salt=salt, aliases=aliases)

    @property
    def width(self) -> int:
        return len(self.levels) or 1 + self.flagged

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        aliases = self.aliases if self.salt else other_spellings(self.levels)
        return aliases | {level: index for index, level in enumerate(self.levels)}

    def level_indices(self, column: Column) -> Array:
        """Each row's index among the levels, or -1."""
        keys = (_digest(text, self.salt) if self.salt else text for text in column.values)
        return np.array([self._indices.get(key, -1) for key in keys], np.int32)[column.codes]

    def write(self, column: Column, out: Array) -> None:
        if self.levels:
            hot = self.level_indices(column)
            out[hot >= 0, hot[hot >= 0]] = 1
            return
        values = column.values[column.codes]
        with np.errstate(over="ignore"):
            squashed = np.arcsinh((values - self.centre) / self.scale)
        out[:, 0] = np.nan_to_num(squashed).clip(-6, 6)
        out[:, 1:] = np.isnan(values)[:, None]


def _levels(name: str, seen: Array, most: int) -> list[str]:
    """The commonest of those that recur."""
    codes, levels = pd.factorize(seen)
    counts = np.bincount(codes)
    recurring = np.argsort(-counts, kind="stable")[: (counts > 1).sum()]
    if len(recurring) > most:
        _log.warning(
            "Column %r has %s levels in the training rows. The %s commonest are told apart, and "
            "the others, in %.0f%% of the rows, count as one.",
            *(name, f"{len(levels):,}", f"{most:,}"),
            100 * (1 - counts[recurring[:most]].sum() / len(seen)),
        )
    return levels[recurring[:most]].tolist() if len(levels) > 1 else []


def _digest(text: str, salt: str) -> str:
    data = (salt + text).encode(errors="surrogatepass")
    return hashlib.blake2b(data, digest_size=8).hexdigest()


class Contexts:
    """An encoded table. An array of rows indexes [rows, width], and one row [width].

    A category of many levels is stored as one index for each row, and made one-hot on demand.
    """

    def __init__(self, features: Sequence[Feature], columns: Mapping[str, TypedColumn]) -> None:
        count = len(next(iter(columns.values())).column.codes)
        narrow = sum(feature.width for feature in features if feature.width <= _NARROW)
        self._dense = np.zeros((count, narrow), np.float32)
        self.width = 0
        indices: list[int] = []
        hot = []
        for feature in features:
            column = columns[feature.name].column
            if feature.width <= _NARROW:
                feature.write(column, self._dense[:, len(indices) : len(indices) + feature.width])
                indices += range(self.width, self.width + feature.width)
            else:
                levels = feature.level_indices(column)
                hot.append(np.where(levels < 0, -1, levels + self.width))
            self.width += feature.width
        self._dense_indices = np.array(indices, int)
        self._hot = np.stack(hot, 1) if hot else None

    def __getitem__(self, rows: Array | int) -> Array:
        dense = self._dense[rows]
        if self._hot is None:
            return dense
        out = np.zeros((*dense.shape[:-1], self.width + 1), np.float32)  # the last is for -1
        out[..., self._dense_indices] = dense
        np.put_along_axis(out, self._hot[rows], 1, -1)
        return np.ascontiguousarray(out[..., :-1])

    def batches(self, rows: Array) -> Iterator[Array]:
        """These rows' contexts, in batches of a bounded size."""
        size = max(1, min(_ROWS_AT_ONCE, _NUMBERS_AT_ONCE // self.width))
        return (self[part] for part in np.array_split(rows, -(-len(rows) // size)))


@dataclass(frozen=True)
class TrainingLog:
    """What an agent knows of the log that it learned from."""

    reward: str
    propensity: str
    """The names of those columns."""
    rows: int
    checksum: int
    """By which it is recognised, since an estimate from it would be too high."""


@dataclass(frozen=True)
class TableEncoding:
    label: Label
    features: list[Feature]
    order: list[str]
    """The columns of a row that is given without names."""
    spelling: dict[str, str | None]
    format: int
    """The stored format in which its run began."""
    log: TrainingLog | None = None

    @classmethod
    def fit(cls, table: ParsedTable, rows: Array) -> Self:
        table.label.check_learnable(table.arms)
        fitted = {
            name: Feature.fit(name, column, rows, table.format)
            for name, column in table.columns.items()
        }
        features = [feature for feature in fitted.values() if feature]
        if not features:
            raise UsageError(f"No column but {table.label.name!r} has anything to learn from.")
        if idle := [name for name, feature in fitted.items() if not feature]:
            _log.warning("Left out, since they never vary or never recur: %s.", listed(idle, 10))
        if (width := sum(feature.width for feature in features)) > MAX_WIDTH:
            raise UsageError(
                f"Encoded, a row has {width:,} numbers, and may have {MAX_WIDTH:,}. Use --ignore "
                "on columns that have many categories."
            )
        return cls(table.label, features, table.order, table.spelling, table.format)

    def describe(self) -> str:
        lines = [f"Arms: {listed(self.label.arms, 10)}."]
        for kind, title in (("number", "Numbers"), ("date", "Dates"), ("category", "Categories")):
            if names := [feature.name for feature in self.features if feature.kind == kind]:
                lines.append(f"{title}: {listed(names, 10)}.")
        return " ".join(lines)

    def encode(self, columns: Mapping[str, TypedColumn]) -> Contexts:
        return Contexts(self.features, columns)

    def encode_row(self, row: object) -> Array:
        """[1, width] from raw values: by column name, or in the table's order."""
        cells, first = self._by_name(row), np.zeros(1, int)
        columns = {}
        for feature in self.features:
            if normalized(feature.name) not in cells:
                raise UsageError(f"The row has no {feature.name!r}. For a gap, give None.")
            value = self._read(feature, plain_value(cells[normalized(feature.name)]))
            columns[feature.name] = TypedColumn(feature.kind, Column("", np.array([value]), first))
        return self.encode(columns)[first]

    def _by_name(self, row: object) -> dict[str, object]:
        if isinstance(row, pd.DataFrame):
            if len(row) != 1:
                raise UsageError(f"Expected one row, not {len(row):,}.")
            row = row.to_dict("records")[0]
        row = row._asdict() if hasattr(row, "_asdict") else row
        if hasattr(row, "items"):
            return {normalized(name): value for name, value in row.items()}
        row = row.tolist() if hasattr(row, "tolist") else row
        if isinstance(row, str) or not isinstance(row, Sequence) or len(row) != len(self.order):
            raise UsageError(
                f"A row is a mapping by column, or has {len(self.order)} values in this order: "
                f"{listed(self.order)}. This is neither: {row!r:.200}."
            )
        return dict(zip(map(normalized, self.order), row, strict=True))

    def _read(self, feature: Feature, cell: object) -> str | float:
        """Text is spelled as in the training table, or in any way that leaves no doubt."""
        mark = self.spelling["decimal"] or "point"
        if is_nested(cell):
            raise UsageError(f"{feature.name!r} must be one value, not {cell!r:.200}.")
        if feature.kind == "category":
            return "" if is_gap(cell) else as_category(cell, mark, self.format > 1)
        if is_gap(cell, among_numbers=True):
            return math.nan
        if feature.kind == "date":
            value = as_days(cell, self.spelling["dates"])
        else:
            number = as_number(int(cell) if isinstance(cell, bool) else cell)
            if number and number.unit not in ("", feature.unit or "%"):
                raise UsageError(
                    f"{feature.name!r} has the unit {feature.unit or None!r}: {cell!r}."
                )
            value = number.read(mark) if number else None
        if value is None or math.isnan(value):
            example = " that leaves no doubt, such as 2024-01-31" * (feature.kind == "date")
            raise UsageError(f"{feature.name!r} must be a {feature.kind}{example}, not {cell!r}.")
        return value

    def state_dict(self) -> State:
        features = list(map(_fields, self.features))
        state = _fields(self) | {"label": _fields(self.label), "features": features}
        del state["log"]
        return state | ({"log": _fields(self.log)} if self.log else {})

    @classmethod
    def from_state(cls, state: State) -> Self:
        features = [Feature(**feature) for feature in state["features"]]
        label, began = Label(**state["label"]), state.get("format", 1)
        log = TrainingLog(**state["log"]) if "log" in state else None
        return cls(label, features, state["order"], state["spelling"], began, log)


def _fields(value: Label | Feature | TrainingLog | TableEncoding) -> State:
    """Like `dataclasses.asdict`, whose deep copies would dominate the cost of cloning an agent."""
    fields = ((name, vars(value)[name]) for name in value.__dataclass_fields__)
    return {name: x.copy() if isinstance(x, list | dict) else x for name, x in fields}
