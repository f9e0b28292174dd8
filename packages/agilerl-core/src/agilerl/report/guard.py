"""What stands between a run and its reporters, so that none of them can end it."""

import copy
import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from agilerl.errors import UsageError
from agilerl.protocols import Reporter

_log = logging.getLogger("agilerl")


class Guarded:
    """A failure is told once. Later rows are still offered, since a fault may pass."""

    def __init__(self, reporter: Reporter) -> None:
        self._reporter, self._told = reporter, False

    def record(self, event: Mapping[str, Any]) -> None:
        self._attempt(self._reporter.record, copy.deepcopy(event))

    def close(self) -> None:
        self._attempt(self._reporter.close)

    def _attempt(self, method: Callable[..., object], *arguments: Any) -> None:
        try:
            method(*arguments)
        except Exception as error:
            if not self._told:
                self._told, place = True, traceback.extract_tb(error.__traceback__)[-1]
                name = getattr(self._reporter, "name", type(self._reporter).__name__)
                cause = f"{type(error).__name__}: {error} ({place.filename}, line {place.lineno})"
                _log.warning("%s failed, and the run goes on. %s", name, cause)


class _Function:
    def __init__(self, function: Callable[[Mapping[str, Any]], object]) -> None:
        self._function = function
        self.name = f"The callback {getattr(function, '__name__', type(function).__name__)}"

    def record(self, event: Mapping[str, Any]) -> None:
        if event["event"] == "generation":
            self._function(event)

    def close(self) -> None:
        """A function holds nothing."""


def as_reporters(callback: Any) -> list[Reporter]:
    """From a function or a reporter, or a list of them."""
    if callback is None:
        return []
    if type(callback) in (list, tuple):
        return [reporter for each in callback for reporter in as_reporters(each)]
    if not isinstance(callback, type):
        if hasattr(callback, "record") and hasattr(callback, "close"):
            return [callback]
        if callable(callback):
            return [_Function(callback)]
    raise UsageError(
        "callback must be a function of one row, or an object with `record` and `close`, "
        f"not {callback!r}."
    )
