"""Progress: a live table in a terminal or a notebook, and plain lines anywhere else."""

import importlib
import io
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.text import Text

from agilerl.protocols import State
from agilerl.report.scalars import ranked_members
from agilerl.runs.journal import GenerationRow, JournalRow, StartRow

_log = logging.getLogger("agilerl")


_ROWS, _GAP = 16, "  "
_USUAL_MUTATION, _MUTATION = 13, 24
"""Characters that are reserved for a mutation's name, and the most that are shown."""


@dataclass
class _Overview:
    """A generation in a few lines of text, as many and as wide as there is room for."""

    start: StartRow
    event: GenerationRow
    widths: dict[str, int]
    """Of the hyperparameters' columns. They only grow during a run, so none comes and goes."""

    def summary(self) -> list[str]:
        event = self.event
        parts = [
            f"generation {event['generation']}",
            f"{event['steps']:,}/{self.start['budget']:,} steps",
            f"{event['seconds']:.0f} s",
            f"best {_brief(ranked_members(event)[0]['fitness'])}",
        ]
        if champion := event["champion"]:
            parts.append(f"champion {_brief(champion['score'])} (gen. {champion['generation']})")
        return parts

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        width, top = options.max_width, [""]
        for part in self.summary():
            if top[-1] and len(top[-1] + _GAP + part) > width:
                top.append("")
            top[-1] += _GAP * bool(top[-1]) + part
        yield from map(_line, top)
        bar = ProgressBar(self.start["budget"], self.event["steps"], width=min(60, width))
        yield from console.render(bar, options)
        yield Text("")
        # A view that is taller than the terminal cannot be redrawn in place.
        heading, *rows = self._table(width, min(_ROWS, max(1, options.size.height - len(top) - 4)))
        yield _line(heading, "bold")
        yield from map(_line, rows)

    def _table(self, width: int, height: int) -> list[str]:
        members = ranked_members(self.event)
        members, hidden = members[:height], len(members) - height
        fitness = ["diverged" if m["fitness"] is None else _brief(m["fitness"]) for m in members]
        first = [_column("member", [m["index"] for m in members]), _column("fitness", fitness)]
        weights = _column("weights", [f"{m['parameters']:,}" for m in members])
        changes = ["" if m["mut"] in (None, "None") else str(m["mut"]) for m in members]
        mutation = [c if len(c) <= _MUTATION else f"{c[: _MUTATION - 1]}…" for c in changes]
        room = width - _width([*first, weights]) - len(_GAP + "mutation")
        last = [weights, ["mutation", *mutation]] if room >= 0 else [weights]
        room -= _USUAL_MUTATION - len("mutation")
        searched: list[list[str]] = []
        for name in self.start["searched"]:
            values = [_brief(m["hyperparameters"][name]) for m in members]
            column = _column(name, values, self.widths.get(name, 0))
            self.widths[name] = len(column[0])
            if _width([*searched, column]) + len(_GAP) > room:
                break
            searched.append(column)
        lines = [_GAP.join(cells).rstrip() for cells in zip(*first, *searched, *last, strict=True)]
        return lines + [f"and {hidden} more"] * (hidden > 0)


class _StandardError(Console):
    def __init__(self) -> None:
        super().__init__(stderr=True, markup=False, highlight=False, emoji=False)

    def on_broken_pipe(self) -> None:
        """Rich would end the process."""
        self.quiet = True


class _NotebookCell:
    """One output of a notebook, which is replaced in place. It needs no widgets."""

    def __init__(self) -> None:
        display = importlib.import_module("IPython.display").display
        self._handle = display({"text/plain": "Training"}, raw=True, display_id=True)

    def update(self, view: _Overview) -> None:
        text = io.StringIO()
        Console(file=text, width=110, height=40, force_jupyter=False, color_system=None).print(view)
        self._handle.update({"text/plain": text.getvalue()}, raw=True)

    def stop(self) -> None:
        """The last view stays."""


class ConsoleReporter(logging.Handler):
    """It also shows the library's notices, which would otherwise tear the live table."""

    def __init__(self, console: Console | None = None) -> None:
        super().__init__()
        self.name = "The progress display"
        self._console = console or _StandardError()
        self._live: Live | _NotebookCell | None = None
        self._start: StartRow
        self._widths: dict[str, int] = {}
        self._level = _log.level
        _log.addHandler(self)
        _log.setLevel(min(_log.getEffectiveLevel(), logging.INFO))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._print(record.getMessage())
        except OSError:
            self.handleError(record)

    def record(self, event: JournalRow) -> None:
        if event["event"] == "start":
            self._start = event
            self._print(
                f"{event['algorithm']} on {event['task']}: {_members(event)}, {_budget(event)}."
                + (f" A score is {event['measure']}." if "measure" in event else "")
            )
            self._live = self._start_live()
        elif event["event"] == "generation":
            view = _Overview(self._start, event, self._widths)
            if self._live:
                self._live.update(view)
            else:
                self._print("  ".join(view.summary()))

    def _start_live(self) -> Live | _NotebookCell | None:
        console = self._console
        if console.is_jupyter:
            return _NotebookCell()
        # With FORCE_COLOR, rich takes a log file for a terminal.
        if not (console.is_terminal and console.file.isatty()) or console.is_dumb_terminal:
            return None
        live = Live(Spinner("dots", "Training"), console=console, redirect_stdout=False)
        live.start()
        return live

    def close(self) -> None:
        _log.removeHandler(self)
        _log.setLevel(self._level)
        super().close()
        if self._live:
            self._live.stop()

    def _print(self, message: str) -> None:
        self._console.print(Text(message), soft_wrap=True)


def _training(start: StartRow) -> State:
    return start.get("settings", {}).get("training", {})


def _members(start: StartRow) -> str:
    training, size = _training(start), start["population"]
    is_led = training.get("selection") == "leader" and size > 1
    members = f"a leader and up to {size - 1} challengers" if is_led else f"population {size}"
    engine = training.get("engine", "auto")
    return members if engine == "auto" else f"{members}, {engine} engine"


def _budget(start: StartRow) -> str:
    if seconds := _training(start).get("seconds"):
        return f"for {seconds:,g} s, or about {start['budget']:,} steps"
    return f"up to {start['budget']:,} steps"


def _line(text: str, style: str = "") -> Text:
    return Text(text, style, no_wrap=True, overflow="ellipsis")


def _column(heading: str, values: Sequence[object], least: int = 0) -> list[str]:
    cells = [heading, *map(str, values)]
    return [cell.rjust(max(least, *map(len, cells))) for cell in cells]


def _width(columns: list[list[str]]) -> int:
    return cell_len(_GAP.join(column[0] for column in columns))


def _brief(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
    return ",".join(map(_brief, value)) if isinstance(value, list) else str(value)
