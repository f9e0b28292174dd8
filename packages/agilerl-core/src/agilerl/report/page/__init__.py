"""report.html: one file with a run's data, the scripts in `assets`, and plotly.js.

The page may request nothing from the network.
"""

import base64
import functools
import hashlib
import importlib.resources
import importlib.util
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from time import monotonic
from typing import Any

from agilerl.errors import UsageError
from agilerl.redaction import without_home
from agilerl.report.page.digest import digest
from agilerl.runs.folder import RunFolder
from agilerl.runs.journal import JournalRow
from agilerl.runs.summary import summarise
from agilerl.storage import PathLike, write_atomically

_SCRIPTS = ("elements", "charts", "family", "tree", "samples", "run", "comparison", "main")
_MIN_PAUSE = 10.0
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
    named = [RunFolder(_path("A run folder", folder)) for folder in given]
    groups = [_runs_in(folder) for folder in named]
    runs = [run for group in groups for run in group]
    for run in runs:
        if not os.path.isfile(run.journal.path):  # noqa: PTH113, as Path raises for a long name
            raise UsageError(f"{run.path} is not a run folder: it has no journal.jsonl.")
    default = named[0].report if len(named) == 1 else Path("comparison.html")
    path = default if out is None else _path("The report's file", out)
    if path.suffix.lower() not in (".html", ".htm"):  # so a slip cannot replace a run's own files
        raise UsageError(f"The report's file must end in .html, unlike {path}.")
    pairs = zip(_names(runs), runs, strict=True)
    data = [{"name": name} | digest(run.journal, detailed=len(runs) == 1) for name, run in pairs]
    rows = iter(data)
    for folder, group in zip(named, groups, strict=True):
        _add_summary(folder, [next(rows) for _ in group])
    write_atomically(path, _document(data))
    return path


def _runs_in(folder: RunFolder) -> list[RunFolder]:
    """Those of its seeds that have begun, or else itself."""
    runs = map(RunFolder, folder.by_seed().values())
    return [run for run in runs if run.journal.path.is_file()] or [folder]


def _add_summary(folder: RunFolder, runs: Sequence[dict[str, Any]]) -> None:
    scores = [run["result"]["score"] for run in runs if run["result"]]
    if len(scores) > 1:
        counts = {"finished": len(scores), "planned": len(folder.by_seed())}
        runs[0]["seeds"] = {"name": folder.path.resolve().name, **counts}
        runs[0]["seeds"] |= summarise(scores)._asdict()


class PageReporter:
    """Keeps a run's page fresh. It reads the journal, so it must follow it among the reporters."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._due = monotonic()
        self._stale = False

    def record(self, event: JournalRow) -> None:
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
            self._due = ended + max(_MIN_PAUSE, (ended - started) / _SHARE_OF_TIME)


def _path(name: str, value: PathLike) -> Path:
    try:
        return Path(value).expanduser()
    except (TypeError, RuntimeError):
        raise UsageError(f"{name} must be a path, not {value!r}.") from None


def _names(runs: Sequence[RunFolder]) -> list[str]:
    """The folders' names, unless two share one."""
    names = [run.path.resolve().name for run in runs]
    return names if len(set(names)) == len(names) else [without_home(str(r.path)) for r in runs]


def _document(runs: list[dict[str, object]]) -> bytes:
    before, after = _frame()
    data = json.dumps(runs, allow_nan=False, separators=(",", ":"))
    # Without "<", no text of a run can end its element.
    return b"".join((before, data.replace("<", "\\u003c").encode(), after))


@functools.cache
def _frame() -> tuple[bytes, bytes]:
    """What comes before the data, and what comes after."""
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    scripts = {"plotly": _plotly(), "script": script}
    # Naming the scripts by their hashes lets no other script run.
    hashes = " ".join(f"'sha256-{_sha256(text)}'" for text in scripts.values())
    parts = scripts | {"hashes": hashes, "style": _asset("page.css")}
    before, after = (
        re.sub(r"\{\{(\w+)\}\}", lambda match: parts[match[1]], half).encode()
        for half in _asset("page.html").split("{{data}}")
    )
    return before, after


def _asset(name: str) -> str:
    return (importlib.resources.files(__package__) / "assets" / name).read_text(encoding="utf-8")


def _plotly() -> str:
    """Found without importing plotly, of which only this file is used."""
    spec = importlib.util.find_spec("plotly")
    path = spec and spec.origin and Path(spec.origin).with_name("package_data") / "plotly.min.js"
    if not path or not path.is_file():
        raise UsageError("report.html needs plotly's plotly.min.js. Run: pip install plotly")
    return path.read_text(encoding="utf-8").replace("</script", "<\\/script")


def _sha256(script: str) -> str:
    return base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
