"""Which of a source's columns are the ones that a task reads."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agilerl.plugin_api import UsageError, refuse_unknown


class MissingColumn(UsageError):
    """A source lacks a column that is required."""


@dataclass(frozen=True)
class Columns:
    required: Sequence[str]
    optional: Sequence[str]
    renamed: Mapping[str, str]  # from our name to the source's
    every_row: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.renamed, Mapping):
            raise UsageError(
                f'columns must be a dict such as {{"{self.required[0]}": "NAME"}}, '
                f"not {self.renamed!r}."
            )
        refuse_unknown("column", self.renamed, [*self.required, *self.optional])

    def candidates(self, names: Sequence[Any]) -> dict[str, list[Any]]:
        """For each of our columns that is among `names`, all that could be it."""
        free = [name for name in names if name not in self.renamed.values()]
        found = {}
        for ours in (*self.required, *self.optional):
            if ours in self.renamed:
                theirs = self.renamed[ours]
                found[ours] = [name for name in names if name == theirs] or _like(theirs, names)
            else:
                found[ours] = _like(ours, free)
        return {ours: matches for ours, matches in found.items() if matches}

    def match(self, names: Sequence[Any], source: str) -> dict[str, Any]:
        """The source's name for each of our columns that it has."""
        found = self.candidates(names)
        for ours in (*self.required, *self.renamed):
            if ours not in found:
                raise MissingColumn(
                    f"There is no column {self.renamed.get(ours, ours)!r} in {source}, which has "
                    f"{listed(names)}. Say which to use: "
                    f'columns={{"{ours}": "NAME"}} in Python, or --columns {ours}=NAME.'
                )
        for ours, matches in found.items():
            if len(matches) > 1:
                raise UsageError(
                    f"More than one column of {source} could be {ours!r}: {listed(matches)}. "
                    "Rename all but one, or give its exact name in `columns`."
                )
        return {ours: matches[0] for ours, matches in found.items()}


def listed(names: Sequence[Any]) -> str:
    shown = ", ".join(f"{name!r:.60}" for name in names[:30]) or "none"
    return shown + (f" and {len(names) - 30:,} more" if len(names) > 30 else "")


def _like(wanted: Any, names: Sequence[Any]) -> list[Any]:
    """Whatever the case; and if there is none such, whatever stands between the words."""
    folded = str(wanted).strip().casefold()
    same = [name for name in names if str(name).strip().casefold() == folded]
    return same or [name for name in names if _words(name) == _words(wanted)]


def _words(name: object) -> list[str]:
    return re.split(r"(?<=\w)[-\s_]+(?=\w)", str(name)[:200].strip().casefold())
