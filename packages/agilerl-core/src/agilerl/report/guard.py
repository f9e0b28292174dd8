"""Wraps reporters and callbacks, so that none of them can end a run."""

import copy
import logging
import traceback
from collections.abc import Callable

from agilerl.errors import UsageError
from agilerl.protocols import Reporter
from agilerl.runs.journal import GenerationRow, JournalRow

_log = logging.getLogger("agilerl")


class Guarded:
    """A failure is logged once. Later rows are still offered, since a fault may pass."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._logged = reporter, False

    def record(self, event: JournalRow) -> None:
        self._attempt(self._reporter.record, copy.deepcopy(event))

    def close(self) -> None:
        self._attempt(self._reporter.close)

    def _attempt(self, method: Callable[..., object], *arguments: object) -> None:
        try:
            method(*arguments)
        except Exception as error:
            if not self._logged:
                self._logged, frame = True, traceback.extract_tb(error.__traceback__)[-1]
                name = getattr(self._reporter, "name", type(self._reporter).__name__)
                cause = f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})"
                _log.warning("%s failed, and the run goes on. %s", name, cause)


class _Callback:
    def __init__(self, function: Callable[[GenerationRow], object]) -> None:
        self._function = function
        self.name = f"The callback {getattr(function, '__name__', type(function).__name__)}"

    def record(self, event: JournalRow) -> None:
        if event["event"] == "generation":
            self._function(event)

    def close(self) -> None:
        """A function holds nothing."""


def as_reporters(callback: object) -> list[Reporter]:
    """From a function or a reporter, or a list of them."""
    if callback is None:
        return []
    if type(callback) is list or type(callback) is tuple:
        return [reporter for item in callback for reporter in as_reporters(item)]
    if not isinstance(callback, type):
        if hasattr(callback, "record") and hasattr(callback, "close"):
            return [callback]
        if callable(callback):
            return [_Callback(callback)]
    raise UsageError(
        "callback must be a function of one row, or an object with `record` and `close`, "
        f"not {callback!r}."
    )
