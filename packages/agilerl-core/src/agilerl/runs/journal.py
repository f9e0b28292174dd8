"""The append-only record of a run, as JSON Lines."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from agilerl.errors import UsageError, WriteError


class MemberRow(TypedDict):
    """In every row, a number that is not finite is None."""

    index: int
    parent: int | None
    mutation: dict[str, Any] | None
    mut: str | None
    share: NotRequired[dict[str, float]]
    """`steps` and `updates`, only in a generation whose shares are unequal."""
    fitness: float | None
    evaluated: NotRequired[bool]
    """False if the fitness is carried over from an earlier generation."""
    lead: NotRequired[dict[str, Any]]
    """After a race: the `mean`, `margin` and `episodes` of its lead over the first member."""
    parts: NotRequired[dict[str, float]]
    metrics: dict[str, Any]
    hyperparameters: dict[str, Any]
    parameters: int
    architecture: dict[str, dict[str, list[int]]]


class ChampionRow(TypedDict):
    index: int
    generation: int
    score: float
    episodes: int


ANNEALED = "annealed_"
"""Before a hyperparameter's name, the metric that gives its value in a generation."""


class Totals(TypedDict):
    steps: int
    evaluation_steps: int
    updates: int
    seconds: float
    faults: NotRequired[int]
    """Crashes and hangs of the simulator, if there have been any."""


class StartRow(TypedDict):
    """Written when a run starts, and each time that it is resumed."""

    event: Literal["start"]
    algorithm: str
    task: str
    population: int
    measure: NotRequired[str]
    out: NotRequired[str]
    budget: int
    searched: list[str]
    settings: dict[str, Any]


class GenerationRow(Totals):
    event: Literal["generation"]
    generation: int
    champion: ChampionRow | None
    members: list[MemberRow]


class ResultRow(Totals):
    event: Literal["result"]
    score: float
    score_std: float
    score_episodes: NotRequired[int]
    solved: bool
    generations: int
    seed: int
    verdict: NotRequired[str]
    caveat: NotRequired[str]
    measure: NotRequired[str]
    parts: NotRequired[dict[str, float]]


JournalRow = StartRow | GenerationRow | ResultRow


def jsonable(value: object) -> Any:
    """Strict JSON has no NaN or infinity, so those become null. Other objects become text."""
    if isinstance(value, Mapping):
        return {str(key): jsonable(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(child) for child in value]
    if hasattr(value, "tolist"):
        return jsonable(value.tolist())
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int | str | None) else str(value)


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path

    def record(self, event: JournalRow) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(json.dumps(event, allow_nan=False).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise WriteError.of(self.path, error) from error

    def close(self) -> None:
        """Nothing is held open between rows."""

    def events(self) -> list[JournalRow]:
        return list(self)

    def generations(self) -> list[GenerationRow]:
        return self.generations_from(0)[0]

    def generations_from(self, offset: int) -> tuple[list[GenerationRow], int]:
        """Those from this byte on, and the offset at which to read on later."""
        rows = []
        for row, end in self._rows(offset):
            offset = end
            if row["event"] == "generation":
                rows.append(row)
        return rows, offset

    def settings(self, generation: int | None = None) -> dict[str, Any] | None:
        """The settings with which that generation was trained, or else the latest."""
        found = None
        for row in self:
            if row["event"] == "start" and isinstance(row.get("settings"), dict):
                found = row["settings"]
            elif (
                generation is not None and "generation" in row and generation_of(row) == generation
            ):
                break
        return found

    def __iter__(self) -> Iterator[JournalRow]:
        return (event for event, _ in self._rows())

    def rewind(self, generation: int) -> None:
        """Drop what came after this generation, since a resumed run will write it again."""
        rows = itertools.takewhile(lambda row: generation_of(row[0]) <= generation, self._rows())
        kept = [end for event, end in rows if event["event"] != "result"]
        if self.path.exists():
            os.truncate(self.path, max(kept, default=0))

    def _rows(self, offset: int = 0) -> Iterator[tuple[JournalRow, int]]:
        """Each whole row, with the offset of its end. A crash may have torn the last one."""
        try:
            with self.path.open("rb") as file:
                file.seek(offset)
                for line in file:
                    if line.endswith(b"\n") and (event := _event(line)):
                        yield event, file.tell()
        except FileNotFoundError:
            return
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from None


def generation_of(row: JournalRow) -> int:
    """0 for a row that belongs to none."""
    return cast(int, row.get("generation", 0))


def _event(line: bytes) -> JournalRow | None:
    """Only its `event` and `generation` are checked. Readers must allow for other damage."""
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict) or not isinstance(event.get("event"), str):
        return None
    counted = event["event"] == "generation" or "generation" in event
    return None if counted and type(event.get("generation")) is not int else cast(JournalRow, event)
