"""Progress on standard error: a live table in a terminal, and plain lines anywhere else."""

import logging
from collections.abc import Mapping
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

_log = logging.getLogger("agilerl")
_ROWS = 16


class ConsoleReporter(logging.Handler):
    """It also shows the library's notices, which would otherwise tear the live table."""

    def __init__(self, console: Console | None = None) -> None:
        super().__init__()
        self._console = console or Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live: Live | None = None
        self._start: Mapping[str, Any] = {}
        self._level = _log.level
        _log.addHandler(self)
        _log.setLevel(min(_log.getEffectiveLevel(), logging.INFO))

    def emit(self, record: logging.LogRecord) -> None:
        self._say(record.getMessage())

    def record(self, event: Mapping[str, Any]) -> None:
        if event["event"] == "start":
            self._start = event
            self._say(
                f"{event['algorithm']} on {event['task']}: population {event['population']}, "
                f"up to {event['budget']:,} steps."
                + (f" A score is {event['measure']}." if "measure" in event else "")
            )
            if self._console.is_terminal and not self._console.is_dumb_terminal:
                waiting = Spinner("dots", "Training")
                self._live = Live(waiting, console=self._console, redirect_stdout=False)
                self._live.start()
        elif event["event"] == "generation":
            if self._live:
                self._live.update(self._view(event))
            else:
                self._say(self._summary(event))

    def close(self) -> None:
        if self._live:
            self._live.stop()
        _log.removeHandler(self)
        _log.setLevel(self._level)
        super().close()

    def _say(self, message: str) -> None:
        self._console.print(Text(message), soft_wrap=True)

    def _summary(self, event: Mapping[str, Any]) -> str:
        best = max(
            (m["fitness"] for m in event["members"] if m["fitness"] is not None), default=None
        )
        parts = [
            f"generation {event['generation']}",
            f"{event['steps']:,}/{self._start['budget']:,} steps",
            f"{event['seconds']:.0f} s",
            f"best {_brief(best)}",
        ]
        if event["champion"]:
            parts.append(f"champion {_brief(event['champion']['score'])}")
        return "  ".join(parts)

    def _view(self, event: Mapping[str, Any]) -> RenderableType:
        members = sorted(
            event["members"], key=lambda m: (m["fitness"] is None, -(m["fitness"] or 0))
        )
        first = members[0]["hyperparameters"]
        searched = [name for name in first if name in self._start["searched"]]
        # Hyperparameters give way, from the right, in a narrow terminal.
        searched = searched[: max(0, (self._console.width - 48) // 10)]
        table = Table(box=None, pad_edge=False, collapse_padding=True, header_style="bold")
        for heading in ("member", "fitness", *searched, "weights"):
            table.add_column(Text(heading), justify="right", no_wrap=True)
        table.add_column(" mutation", no_wrap=True, max_width=23)
        for member in members[:_ROWS]:
            values = [member["fitness"], *(member["hyperparameters"][name] for name in searched)]
            cells = [member["index"], *map(_brief, values), f"{member['parameters']:,}"]
            change = "" if member["mut"] in (None, "None") else f" {member['mut']}"
            table.add_row(*(Text(str(cell)) for cell in (*cells, change)))
        bar = ProgressBar(self._start["budget"], event["steps"], width=min(60, self._console.width))
        return Group(Text(self._summary(event)), bar, Text(""), table)


def _brief(value: Any) -> str:
    if value is None:
        return "diverged"
    if isinstance(value, float):
        return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3g}"
    return str(value)
