"""The append-only record of a run, as JSON Lines."""

import itertools
import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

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


class Totals(TypedDict):
    steps: int
    evaluation_steps: int
    updates: int
    seconds: float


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
    solved: bool
    generations: int
    seed: int
    measure: NotRequired[str]
    parts: NotRequired[dict[str, float]]


JournalRow = StartRow | GenerationRow | ResultRow


def jsonable(value: Any) -> Any:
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

    def record(self, event: Mapping[str, Any]) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(json.dumps(event, allow_nan=False).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
        except OSError as error:
            raise WriteError.of(self.path, error) from error

    def close(self) -> None:
        """Nothing is held open between rows."""

    def events(self) -> list[dict[str, Any]]:
        return list(self)

    def generations(self) -> list[dict[str, Any]]:
        return [event for event in self if event["event"] == "generation"]

    def settings(self, generation: int | None = None) -> dict[str, Any] | None:
        """Those with which that generation was trained, or else the latest."""
        found = None
        for row in self:
            if row["event"] == "start" and isinstance(row.get("settings"), dict):
                found = row["settings"]
            elif generation is not None and row.get("generation") == generation:
                break
        return found

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (event for event, _ in self._rows())

    def rewind(self, generation: int) -> None:
        """Drop what came after this generation, since a resumed run will write it again."""
        rows = itertools.takewhile(
            lambda row: row[0].get("generation", 0) <= generation, self._rows()
        )
        kept = [end for event, end in rows if event["event"] != "result"]
        if self.path.exists():
            os.truncate(self.path, max(kept, default=0))

    def _rows(self) -> Iterator[tuple[dict[str, Any], int]]:
        """Each whole row, with the offset of its end. A crash may have torn the last one."""
        try:
            with self.path.open("rb") as file:
                for line in file:
                    if line.endswith(b"\n") and (event := _event(line)):
                        yield event, file.tell()
        except FileNotFoundError:
            return
        except OSError as error:
            raise UsageError(f"Cannot read {self.path}: {error.strerror}.") from None


def _event(line: bytes) -> dict[str, Any] | None:
    try:
        event = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict) or not isinstance(event.get("event"), str):
        return None
    counted = event["event"] == "generation" or "generation" in event
    return None if counted and type(event.get("generation")) is not int else event
