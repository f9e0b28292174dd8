"""The column that names each row's right arm."""

import logging
import re
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from agilerl.plugin_api import UsageError
from agilerl_bandits.form import Array
from agilerl_bandits.tables.cells import TOTAL, Cells, Column, folded, listed
from agilerl_bandits.tables.spelling import as_category, is_gap, other_spellings

_log = logging.getLogger("agilerl")
MAX_ARMS = 2_000
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9]\d{0,14})(\.\d*[1-9])?")
_DECIMAL = re.compile(r"-?\d+(\.\d+)?")
_TRUTH = {"true": True, "false": False}


@dataclass(frozen=True)
class Label:
    name: str
    keys: list[str]
    """One spelling of each arm, in order."""
    arms: list[Any]
    """As users get them: numbers or truth values if all are, or else the text that came first."""

    @classmethod
    def of(cls, cells: Cells, column: Column, mark: str, zeros: bool) -> tuple[Self, Array]:
        """With each row's arm."""
        spelled = [as_category(value, mark, zeros) for value in column.values]
        named: dict[str, Any] = {}
        for key, value in zip(spelled, column.values, strict=True):
            named.setdefault(key, str(value))
        first = named
        if all(map(_PLAIN_NUMBER.fullmatch, named)):
            named = {key: float(key) if "." in key else int(key) for key in named}
        elif named.keys() <= _TRUTH.keys():
            named = {key: _TRUTH[key] for key in named}
        keys = sorted(named, key=lambda k: k if isinstance(named[k], str) else named[k])
        if len(keys) > MAX_ARMS:
            raise UsageError(
                f"Column {column.name!r} of {cells.name} has {len(keys):,} different values, and a "
                f"table may have {MAX_ARMS:,} arms. The label must name one of a few choices."
            )
        places = {key: place for place, key in enumerate(keys)}
        arms = np.array([places[key] for key in spelled])[column.codes]
        if merged := [
            v for key, v in zip(spelled, column.values, strict=True) if str(v) != first[key]
        ]:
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
        """For each of another table's arms, this one's, or -1."""
        places = other_spellings(self.keys) | {key: place for place, key in enumerate(self.keys)}
        strange = [
            arm for key, arm in zip(other.keys, other.arms, strict=True) if key not in places
        ]
        if len(strange) == len(other.keys):
            raise UsageError(f"The agent's arms are {listed(self.arms)}, not {listed(strange)}.")
        if strange:
            _log.warning("The agent has no arm for %s, so those rows earn 0.", listed(strange))
        return np.array([places.get(key, -1) for key in other.keys])


def labelled_rows(cells: Cells, place: int) -> Cells:
    """Without rows that lack a label, and without the notes and totals under a table."""
    label, count = cells.columns[place], len(cells.numbers)
    if cells.starts_with_data and label.name in label.values:
        raise UsageError(f"{cells.name} seems to begin with data. Put a header row above it.")
    codes = all(len(str(value)) in (0, 2) and not str(value).isdigit() for value in label.values)
    # Among other codes of two letters, NA is North America or Namibia.
    gaps = np.array([is_gap(value) and not (codes and value == "NA") for value in label.values])
    dropped = gaps[label.codes]
    for row in reversed(range(max(count - 10, 0), count)):
        own = [(column, column.codes[row]) for column in cells.columns]
        filled = [(column, code) for column, code in own if not _is_empty(column.values[code])]
        column, code = filled[0] if filled else own[place]
        unique = (column.codes == code).sum() == 1
        total = TOTAL.match(folded(column.values[code]))
        if not (dropped[row] or (unique and (total or len(filled) == 1))):
            break
        dropped[row] = True
    if dropped.all():
        raise UsageError(f"No row of {cells.name} has a value in column {label.name!r}.")
    if not dropped.any():
        return cells
    _log.warning(
        "Rows of %s that have no label, or are a note or a total, are left out: %s.",
        *(cells.name, listed(cells.numbers[dropped].tolist(), 10)),
    )
    return cells.take(np.flatnonzero(~dropped))


def _is_empty(value: Any) -> bool:
    return isinstance(value, str) and not value
