"""Views of a journal's generations: typed for a strategy, flat for a table, and by ancestry."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, overload

from agilerl.protocols import ChampionRecord, GenerationRecord, Lead, MemberRecord, Share
from agilerl.runs.journal import GenerationRow, MemberRow

_log = logging.getLogger("agilerl")


class History(Sequence[GenerationRecord]):
    """The finished generations, as a strategy sees them.

    `read_new` gives those that a journal has gained since its last call. It is called only when
    somebody looks, so a strategy that ignores the history costs neither time nor memory. Without
    it, the history keeps the rows that `add` is given.
    """

    def __init__(
        self, read_new: Callable[[], Iterable[GenerationRecord]] | None = None, finished: int = 0
    ) -> None:
        self._read_new, self._finished = read_new, finished
        self._records: list[GenerationRecord] = []
        self._stale = finished > 0

    def add(self, row: GenerationRow) -> None:
        """Called once the row is in any journal."""
        self._finished += 1
        if self._read_new is None:
            self._records.append(generation_record(row))
        else:
            self._stale = True

    def __len__(self) -> int:
        return len(self._current())

    def __iter__(self) -> Iterator[GenerationRecord]:
        return iter(self._current())

    @overload
    def __getitem__(self, index: int) -> GenerationRecord: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[GenerationRecord]: ...
    def __getitem__(self, index: int | slice) -> GenerationRecord | Sequence[GenerationRecord]:
        return self._current()[index]

    def _current(self) -> list[GenerationRecord]:
        if self._stale and self._read_new:
            self._records += self._read_new()
            self._stale = False
            if (missing := self._finished - len(self._records)) > 0:
                _log.warning(
                    "The journal has lost %d of its generations, so the strategy may decide "
                    "otherwise than in an undisturbed run.",
                    missing,
                )
        return self._records


def generation_record(row: GenerationRow) -> GenerationRecord:
    return GenerationRecord(
        generation=row["generation"],
        steps=row["steps"],
        evaluation_steps=row["evaluation_steps"],
        updates=row["updates"],
        champion=ChampionRecord(**row["champion"]) if row["champion"] else None,
        members=tuple(map(_member_record, row["members"])),
    )


def _member_record(row: MemberRow) -> MemberRecord:
    return MemberRecord(
        index=row["index"],
        parent=row["parent"],
        mutation=_read_only(row["mutation"]),
        share=Share(**row.get("share", {})),
        fitness=-math.inf if row["fitness"] is None else float(row["fitness"]),
        parts=_read_only(row.get("parts", {})),
        metrics=_read_only(row["metrics"]),
        hyperparameters=_read_only(row["hyperparameters"]),
        parameters=row["parameters"],
        architecture=_read_only(row["architecture"]),
        evaluated=row.get("evaluated", True),
        lead=Lead(**row["lead"]) if "lead" in row else None,
    )


def _read_only(value: object) -> Any:
    if isinstance(value, dict):
        return MappingProxyType({key: _read_only(child) for key, child in value.items()})
    return tuple(map(_read_only, value)) if isinstance(value, list) else value


class _Link(NamedTuple):
    generation: int
    member: int
    parent: "_Link | None"


def champion_line(generations: Iterable[GenerationRow]) -> dict[int, int]:
    """For each generation up to the one that the last champion comes from, its ancestor's index."""
    alive: dict[int | None, _Link] = {}
    link = None
    for row in generations:
        alive = {
            member["index"]: _Link(row["generation"], member["index"], alive.get(member["parent"]))
            for member in row["members"]
        }
        if row["champion"] and row["champion"]["generation"] == row["generation"]:
            link = alive[row["champion"]["index"]]
    line = []
    while link:
        line.append((link.generation, link.member))
        link = link.parent
    return dict(reversed(line))


def flat_rows(generations: Sequence[GenerationRow]) -> list[dict[str, Any]]:
    """A row for each member in each generation. A name that clashes is prefixed with its group."""
    line, rows = champion_line(generations), []
    for generation in generations:
        for member in generation["members"]:
            row: dict[str, object] = {
                "generation": generation["generation"],
                "steps": generation["steps"],
                "evaluation_steps": generation["evaluation_steps"],
                "updates": generation["updates"],
                "seconds": generation["seconds"],
                "member": member["index"],
                "parent": member["parent"],
                "mutation": None if member["mut"] == "None" else member["mut"],
                "champion_line": line.get(generation["generation"]) == member["index"],
                "fitness": member["fitness"],
                "evaluated": member.get("evaluated", True),
                "parameters": member["parameters"],
            }
            row |= {f"fitness.{name}": value for name, value in member.get("parts", {}).items()}
            groups = {"hyperparameters": member["hyperparameters"], "metrics": member["metrics"]}
            for group, values in groups.items():
                for name, value in values.items():
                    if (group, name) != ("metrics", "samples"):
                        row[f"{group}.{name}" if name in row else name] = value
            rows.append(row)
    return rows
