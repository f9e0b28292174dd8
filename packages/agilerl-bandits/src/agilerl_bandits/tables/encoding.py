"""How a table's rows become contexts. It is fitted to training rows, and saved with an agent."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from agilerl.plugin_api import UsageError
from agilerl.protocols import State
from agilerl_bandits.form import Array
from agilerl_bandits.tables.cells import Column, folded, is_nested, listed, plain
from agilerl_bandits.tables.columns import Values
from agilerl_bandits.tables.contexts import Contexts
from agilerl_bandits.tables.features import Feature
from agilerl_bandits.tables.labels import Label
from agilerl_bandits.tables.reading import Reading
from agilerl_bandits.tables.spelling import as_category, as_days, as_number, is_gap

_log = logging.getLogger("agilerl")
MAX_WIDTH = 100_000


@dataclass(frozen=True)
class TableEncoding:
    label: Label
    features: list[Feature]
    order: list[str]
    """The columns of a row that is given without names."""
    spelling: dict[str, str | None]
    format: int
    """The one in which its run began."""

    @classmethod
    def fit(cls, reading: Reading, rows: Array) -> Self:
        reading.label.check_learnable(reading.arms)
        fitted = {
            name: Feature.fit(name, own, rows, reading.format)
            for name, own in reading.columns.items()
        }
        features = [feature for feature in fitted.values() if feature]
        if not features:
            raise UsageError(f"No column but {reading.label.name!r} has anything to learn from.")
        if idle := [name for name, feature in fitted.items() if not feature]:
            _log.warning("Left out, since they never vary or never recur: %s.", listed(idle, 10))
        if (width := sum(feature.width for feature in features)) > MAX_WIDTH:
            raise UsageError(
                f"Encoded, a row has {width:,} numbers, and may have {MAX_WIDTH:,}. Use --ignore "
                "on columns that have many categories."
            )
        return cls(reading.label, features, reading.order, reading.spelling, reading.format)

    def describe(self) -> str:
        lines = [f"Arms: {listed(self.label.arms, 10)}."]
        for kind, title in (("number", "Numbers"), ("date", "Dates"), ("category", "Categories")):
            if names := [feature.name for feature in self.features if feature.kind == kind]:
                lines.append(f"{title}: {listed(names, 10)}.")
        return " ".join(lines)

    def encode(self, columns: Mapping[str, Values]) -> Contexts:
        return Contexts(self.features, columns)

    def encode_row(self, row: Any) -> Array:
        """[1, width] from raw values: by column name, or in the table's order."""
        cells, first = self._by_name(row), np.zeros(1, int)
        columns = {}
        for feature in self.features:
            if folded(feature.name) not in cells:
                raise UsageError(f"The row has no {feature.name!r}. For a gap, give None.")
            value = self._read(feature, plain(cells[folded(feature.name)]))
            columns[feature.name] = Values(feature.kind, Column("", np.array([value]), first))
        return self.encode(columns)[first]

    def _by_name(self, row: Any) -> dict[str, Any]:
        if isinstance(row, pd.DataFrame):
            if len(row) != 1:
                raise UsageError(f"Expected one row, not {len(row):,}.")
            row = row.to_dict("records")[0]
        row = row._asdict() if hasattr(row, "_asdict") else row
        if hasattr(row, "items"):
            return {folded(name): value for name, value in row.items()}
        row = row.tolist() if hasattr(row, "tolist") else row
        if isinstance(row, str) or not isinstance(row, Sequence) or len(row) != len(self.order):
            raise UsageError(
                f"A row is a mapping by column, or has {len(self.order)} values in this order: "
                f"{listed(self.order)}. This is neither: {row!r:.200}."
            )
        return dict(zip(map(folded, self.order), row, strict=True))

    def _read(self, feature: Feature, cell: Any) -> Any:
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
            value = number and number.read(mark)
        if value is None or math.isnan(value):
            example = " that leaves no doubt, such as 2024-01-31" * (feature.kind == "date")
            raise UsageError(f"{feature.name!r} must be a {feature.kind}{example}, not {cell!r}.")
        return value

    def state(self) -> State:
        return dataclasses.asdict(self)

    @classmethod
    def restore(cls, state: State) -> Self:
        features = [Feature(**own) for own in state["features"]]
        label, began = Label(**state["label"]), state.get("format", 1)
        return cls(label, features, state["order"], state["spelling"], began)
