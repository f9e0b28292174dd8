"""Progress: a live table in a terminal or a notebook, and plain lines anywhere else."""

import importlib
import io
import logging
from collections.abc import Mapping
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from agilerl.report.table import Overview

_log = logging.getLogger("agilerl")


class _StandardError(Console):
    def __init__(self) -> None:
        super().__init__(stderr=True, markup=False, highlight=False, emoji=False)

    def on_broken_pipe(self) -> None:
        """Rich would end the process."""
        self.quiet = True


class _Cell:
    """One output of a notebook, which is replaced in place. It needs no widgets."""

    def __init__(self) -> None:
        display = importlib.import_module("IPython.display").display
        self._handle = display({"text/plain": "Training"}, raw=True, display_id=True)

    def update(self, view: Overview) -> None:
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
        self._live: Live | _Cell | None = None
        self._start: Mapping[str, Any] = {}
        self._widths: dict[str, int] = {}
        self._level = _log.level
        _log.addHandler(self)
        _log.setLevel(min(_log.getEffectiveLevel(), logging.INFO))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._say(record.getMessage())
        except OSError:
            self.handleError(record)

    def record(self, event: Mapping[str, Any]) -> None:
        if event["event"] == "start":
            self._start = event
            self._say(
                f"{event['algorithm']} on {event['task']}: population {event['population']}, "
                f"up to {event['budget']:,} steps."
                + (f" A score is {event['measure']}." if "measure" in event else "")
            )
            self._live = self._go_live()
        elif event["event"] == "generation":
            view = Overview(self._start, event, self._widths)
            if self._live:
                self._live.update(view)
            else:
                self._say("  ".join(view.summary()))

    def _go_live(self) -> Live | _Cell | None:
        console = self._console
        if console.is_jupyter:
            return _Cell()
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

    def _say(self, message: str) -> None:
        self._console.print(Text(message), soft_wrap=True)
