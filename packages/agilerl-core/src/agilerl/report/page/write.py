"""Writes the page: on request, and as a run goes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from agilerl.errors import UsageError
from agilerl.redaction import without_home
from agilerl.report.page.digest import digest
from agilerl.report.page.document import document
from agilerl.runs.folder import RunFolder
from agilerl.storage import PathLike, write_atomically

_LEAST_PAUSE = 10.0
_SHARE_OF_TIME = 0.02


def write_report(folders: PathLike | Iterable[PathLike], out: PathLike | None = None) -> Path:
    """Write one run's page, or a comparison of several, and return its path.

    By default that is the run's own report.html, or comparison.html in the working directory.
    """
    given = (
        list(folders) if isinstance(folders, Iterable) and type(folders) is not str else [folders]
    )
    if not given:
        raise UsageError("A report needs at least one run folder.")
    runs = [RunFolder(_path("A run folder", folder)) for folder in given]
    for run in runs:
        if not os.path.isfile(run.journal.path):  # noqa: PTH113, as Path raises for a long name
            raise UsageError(f"{run.path} is not a run folder: it has no journal.jsonl.")
    default = runs[0].report if len(runs) == 1 else Path("comparison.html")
    path = default if out is None else _path("The report's file", out)
    if path.suffix.lower() not in (".html", ".htm"):  # so a slip cannot replace a run's own files
        raise UsageError(f"The report's file must end in .html, unlike {path}.")
    pairs = zip(_names(runs), runs, strict=True)
    data = [{"name": name} | digest(run.journal, detailed=len(runs) == 1) for name, run in pairs]
    write_atomically(path, document(data))
    return path


class PageReporter:
    """Keeps a run's page fresh. It reads the journal, so it must follow it among the reporters."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._due = monotonic()
        self._stale = False

    def record(self, event: Mapping[str, Any]) -> None:
        self._stale = True
        if event["event"] == "generation" and monotonic() >= self._due:
            self._write()

    def close(self) -> None:
        if self._stale:
            self._write()

    def _write(self) -> None:
        started = monotonic()
        try:
            write_report(self._folder.path)
            self._stale = False
        finally:
            ended = monotonic()
            self._due = ended + max(_LEAST_PAUSE, (ended - started) / _SHARE_OF_TIME)


def _path(name: str, value: Any) -> Path:
    try:
        return Path(value).expanduser()
    except (TypeError, RuntimeError):
        raise UsageError(f"{name} must be a path, not {value!r}.") from None


def _names(runs: Sequence[RunFolder]) -> list[str]:
    """The folders' own names, unless two share one."""
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [without_home(str(r.path)) for r in runs]
