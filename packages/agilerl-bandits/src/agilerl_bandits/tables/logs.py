"""A table whose rows are events: a context, the arm that was pulled, its reward and propensity."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd

from agilerl.plugin_api import Array, UsageError
from agilerl_bandits.tables.columns import ColumnParser, usual_unit
from agilerl_bandits.tables.encoding import Contexts, TableEncoding
from agilerl_bandits.tables.parsing import ParsedTable, labelled_rows, lacks_label, named_columns
from agilerl_bandits.tables.raw import TOTAL, Column, RawTable, is_nested, read_raw_table
from agilerl_bandits.tables.values import as_number, is_gap, normalized

ROLES = ("action", "reward", "propensity")
_TRUTH = {
    **dict.fromkeys(("true", "t", "yes", "y", "wahr", "ja", "vrai", "oui"), 1),
    **dict.fromkeys(("false", "f", "no", "n", "falsch", "nein", "faux", "non"), 0),
}
_LARGEST_REWARD, _SMALLEST_PROPENSITY = 1e30, 1e-30
_ROUNDING = 1e-6


@dataclass(frozen=True)
class Events:
    """Encoded, with an entry for each row."""

    contexts: Contexts
    arms: Array
    rewards: Array
    propensities: Array
    groups: Array
    """Equal for rows that are not independent, as one customer's are."""

    def checksum(self, rows: int) -> int:
        """Of the first rows. Contexts are rounded, since machines differ in the last digit."""
        checksum = 0
        for values in (self.arms, self.rewards, self.propensities):
            checksum = zlib.crc32((values[:rows].astype(np.float32) + 0).data, checksum)
        for part in self.contexts.batches(np.arange(rows)):
            checksum = zlib.crc32((part.round(2) + 0).data, checksum)
        return checksum


@dataclass(frozen=True)
class ParsedLog:
    table: ParsedTable
    """Its label is the action."""
    names: dict[str, str]
    """The column for each of `ROLES`."""
    rewards: Array
    propensities: Array

    @classmethod
    def read(
        cls,
        source: str | Path | pd.DataFrame,
        options: Mapping[str, object],
        like: TableEncoding | None = None,
    ) -> Self:
        """`like` is an agent's encoding, which has settled the context's columns."""
        if missing := [f"--{role}" for role in ROLES if options.get(role) is None]:
            raise UsageError(
                "A log needs --action, --reward and --propensity, each naming a column. Give "
                f"{' and '.join(missing)} too."
            )
        features = [feature.name for feature in like.features] if like else []
        raw = read_raw_table(source, [*(options[role] for role in ROLES), *features])
        action, reward, propensity = indices = _find_roles(raw, options, features)
        _refuse_events_without_action(raw, raw.columns[action])
        raw = labelled_rows(raw, action)
        parsers = {
            reward: _reward_parser(raw, raw.columns[reward]),
            propensity: _propensity_parser(raw, raw.columns[propensity]),
        }
        table = ParsedTable.labelled(raw, action, options, like, outcomes=parsers)
        rewards, propensities = table.outcomes
        _check_rewards(raw, raw.columns[reward], rewards)
        _check_propensities(raw, raw.columns[propensity], propensities)
        return cls(
            table,
            {role: raw.columns[i].name for role, i in zip(ROLES, indices, strict=True)},
            rewards[raw.columns[reward].codes],
            np.minimum(propensities, 1)[raw.columns[propensity].codes],
        )

    def check_learnable(self) -> None:
        if self.rewards.min() == self.rewards.max():
            raise UsageError(
                f"Every row's {self.names['reward']!r} is {self.rewards[0]:g}, so no arm is better "
                "than another. The log needs the failures as well as the successes."
            )


def _find_roles(table: RawTable, options: Mapping[str, object], features: list[str]) -> list[int]:
    taken = {table.find(name, "for the agent"): "a part of the context" for name in features}
    for option in ("ignore", "categorical", "numeric"):
        for index in named_columns(table, option, options.get(option, [])):
            taken[index] = f"given to --{option}"
    indices = []
    for role in ROLES:
        indices.append(index := table.find(options[role], f"for the {role}"))
        if index in taken:
            name = table.columns[index].name
            raise UsageError(f"Column {name!r} cannot be the {role}, since it is {taken[index]}.")
        taken[index] = f"the {role}"
    return indices


def _refuse_events_without_action(table: RawTable, action: Column) -> None:
    """They may be a control group. Without it, every other row would count for too much."""
    for row in np.flatnonzero(lacks_label(action)):
        cells = [column.values[column.codes[row]] for column in table.columns]
        filled = [cell for cell in cells if not is_gap(cell)]
        if len(filled) > 1 and not TOTAL.match(normalized(filled[0])):
            raise UsageError(
                f"The action is missing in row {table.row_numbers[row]}, column {action.name!r} of "
                f"{table.name}. If doing nothing was a choice, give it a name, such as 'none'."
            )


def _reward_parser(table: RawTable, column: Column) -> ColumnParser:
    cells = (_TRUTH.get(normalized(cell), cell) for cell in column.values)
    column = replace(column, values=np.fromiter(cells, object))
    unit = usual_unit(column.values)
    _check_cells(table, column, "reward", unit, "a number, or yes or no")
    return ColumnParser(table, column, "number", unit)


def _propensity_parser(table: RawTable, column: Column) -> ColumnParser:
    _check_cells(table, column, "propensity", "%", "a probability, such as 0.25 or 25%")
    return ColumnParser(table, column, "number", "%")


def _check_cells(table: RawTable, column: Column, role: str, unit: str, wanted: str) -> None:
    for index, cell in enumerate(column.values):
        if is_gap(cell, among_numbers=True):
            cause = "is missing"
        elif is_nested(cell) or (number := as_number(cell)) is None:
            cause = "cannot be read"
        elif number.unit not in ("", unit):
            cause = "has an unexpected unit"
        else:
            continue
        raise UsageError(
            f"A {role} {cause}: {table.where(column, index)}. Every row needs {wanted}."
        )


def _check_rewards(table: RawTable, column: Column, values: Array) -> None:
    for index in np.flatnonzero(np.abs(values) > _LARGEST_REWARD)[:1].tolist():
        raise UsageError(f"A reward is beyond ±{_LARGEST_REWARD:g}: {table.where(column, index)}.")


def _check_propensities(table: RawTable, column: Column, values: Array) -> None:
    wrong = (values < _SMALLEST_PROPENSITY) | (values > 1 + _ROUNDING)
    for index in np.flatnonzero(wrong)[:1].tolist():
        advice = " If it was rounded, save more digits." * bool(0 <= values[index] < 1)
        advice += " Write a percentage with its sign, as 25%." * bool(1 < values[index] <= 100)
        raise UsageError(
            f"A propensity must be above 0 and at most 1, unlike {table.where(column, index)}. It "
            f"is the probability with which that row's arm was chosen.{advice}"
        )
