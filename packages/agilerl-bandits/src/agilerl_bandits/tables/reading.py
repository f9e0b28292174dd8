"""Which of a table's columns are read, and how the table as a whole is spelled."""

import collections
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from agilerl.plugin_api import UsageError, refuse_unknown
from agilerl_bandits.form import Array
from agilerl_bandits.tables import identifiers
from agilerl_bandits.tables.cells import Cells, Column, folded, is_nested, listed
from agilerl_bandits.tables.columns import CHOICES, Parsed, Values, usual_unit
from agilerl_bandits.tables.labels import Label, labelled_rows
from agilerl_bandits.tables.spelling import is_gap

_log = logging.getLogger("agilerl")
FORMAT = 2
"""The stored format in which the present rules of reading and splitting began."""


@dataclass
class Reading:
    label: Label
    arms: Array
    """Each row's."""
    columns: dict[str, Values]
    spelling: dict[str, str | None]
    """The table's `decimal` mark and order of `dates`, as far as they are known."""
    order: list[str]
    """The columns of a row that is given without names. Its ids are among them."""
    ids: list[Column]
    """Columns that are left out, but say which rows belong together."""
    format: int

    @classmethod
    def of(
        cls, cells: Cells, options: Mapping[str, Any], like: Any = None, format: int = FORMAT
    ) -> Self:
        """`like` is an agent's encoding, which has settled the columns and what they are.

        A run that began in `format` 1 keeps the columns and categories that it began with.
        """
        if options.get("label") is None:
            names = listed([column.name for column in cells.columns])
            raise UsageError(f"Say which column names the right arm, with --label. Found: {names}.")
        place = cells.find(options["label"], "for the label")
        cells, ids, zeros = labelled_rows(cells, place), list[Column](), format > 1
        if like is None:
            parsed, order, ids = _features(cells, place, options, format)
        else:
            own = (cells.columns[cells.find(f.name, "for the agent")] for f in like.features)
            pairs = zip(like.features, own, strict=True)
            parsed = {f.name: Parsed(cells, column, f.kind, f.unit, zeros) for f, column in pairs}
            order = like.order
        given = {key: _choice(key, options.get(key)) for key in CHOICES}
        spelling = dict(like.spelling if like else given)
        for key in CHOICES:
            shown = {each.shows[key] for each in parsed.values()} - {None}
            spelling[key] = given[key] or (shown.pop() if len(shown) == 1 else spelling[key])
        columns = {name: each.values(spelling, given) for name, each in parsed.items()}
        label, arms = Label.of(cells, cells.columns[place], spelling["decimal"] or "point", zeros)
        return cls(label, arms, columns, spelling, order, ids, format)


def _choice(key: str, given: Any) -> str | None:
    if given is None:
        return None
    word = {".": "point", ",": "comma", "dot": "point"}.get(folded(given), folded(given))
    refuse_unknown(f"value of {key}", [word], CHOICES[key])
    return word


def _features(
    cells: Cells, label: int, options: Mapping[str, Any], format: int
) -> tuple[dict[str, Parsed], list[str], list[Column]]:
    """The columns to learn from, those of a row without names, and the ids that are left out."""
    ignored, categorical, numeric = (
        _places(cells, option, options.get(option, []))
        for option in ("ignore", "categorical", "numeric")
    )
    if both := categorical & numeric:
        raise UsageError(f"{cells.columns[min(both)].name!r} is both categorical and numeric.")
    kinds = dict.fromkeys(categorical, "category") | dict.fromkeys(numeric, "number")
    wanted, order, ids = [], [], []
    for place, column in enumerate(cells.columns):
        empty, kind = all(map(is_gap, column.values)), kinds.get(place, "")
        if place == label or (empty and (place in ignored or not column.name)):
            continue
        judged = format > 1 and not kind and not any(map(is_nested, column.values))
        if place in ignored:
            ids += [column] if judged and _kind_of_id(column) else []
        elif empty:
            _log.warning("Column %r is empty, so it is left out.", column.name)
        elif not kind and identifiers.numbers_the_rows(column):
            _log.warning("Column %r only numbers the rows, so it is left out.", column.name)
        elif not column.name:
            _log.warning("Column %d has no name, so it is left out.", place + 1)
        elif judged and (found := _kind_of_id(column)):
            order.append(column.name)
            _leave_out(column, found, ids)
        else:
            order.append(column.name)
            kind = "category" if judged and identifiers.is_named_id(column) else kind
            unit = usual_unit(column.values) if kind == "number" else ""
            own = Parsed(cells, column, kind, unit, format > 1)
            if judged and own.kind == "category" and identifiers.hardly_recurs(column):
                _leave_out(column, "text that hardly recurs", ids)
            else:
                wanted.append((column.name, own))
    counts = collections.Counter(folded(name) for name, _ in wanted)
    if repeated := [name for name, _ in wanted if counts[folded(name)] > 1]:
        raise UsageError(f"Several columns of {cells.name} are named {repeated[0]!r}. Rename one.")
    return dict(wanted), order, ids


def _places(cells: Cells, option: str, given: object) -> set[int]:
    whole = any(folded(column.name) == folded(given) for column in cells.columns)
    names = given if isinstance(given, list | tuple) else str(given).split(",")
    return {cells.find(name, f"for {option}") for name in ([given] if whole else names)}


def _kind_of_id(column: Column) -> str | None:
    if identifiers.has_addresses(column):
        return "e-mail addresses"
    return "ids" if identifiers.is_id(column) else None


def _leave_out(column: Column, holding: str, ids: list[Column]) -> None:
    ids.append(column)
    _log.warning(
        "Column %r holds %s (%s different in %s rows), so it is left out. To learn from it, give "
        "--categorical or --numeric.",
        *(column.name, holding, f"{len(column.values):,}", f"{len(column.codes):,}"),
    )
