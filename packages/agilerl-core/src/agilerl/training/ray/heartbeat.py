"""Tells a worker that hangs from one that is only slow."""

import sys
import threading
import time
from collections.abc import Callable
from types import FrameType


class Heartbeats:
    """An actor on the driver's node, which notes when each worker was last heard from."""

    def __init__(self) -> None:
        self._latest: dict[int, float] = {}

    def beat(self, worker: int) -> None:
        self._latest[worker] = time.monotonic()

    def silences(self, workers: list[int]) -> list[float]:
        """In seconds. A worker that is new here begins at 0."""
        now = time.monotonic()
        return [now - self._latest.setdefault(worker, now) for worker in workers]


def beat_while_moving(
    beat: Callable[[], object], every: float, may_wait: Callable[[], bool]
) -> None:
    """From now on, call `beat` whenever this thread has moved on, or `may_wait` says it need not.

    It stands still while one call from our code, such as an environment's step, has not returned.
    A process that is frozen, or whose interpreter is held, gives no beat either.
    """
    thread = threading.get_ident()

    def watch() -> None:
        before = None
        while frame := sys._current_frames().get(thread):
            place = _innermost_of_ours(frame)  # it holds the frame, so no later one can equal it
            if place is None or place != before or may_wait():
                beat()
            before = place
            time.sleep(every)

    threading.Thread(target=watch, name="agilerl-heartbeat", daemon=True).start()


def _innermost_of_ours(frame: FrameType | None) -> tuple[FrameType, int] | None:
    while frame and not frame.f_globals.get("__name__", "").startswith("agilerl"):
        frame = frame.f_back
    return frame and (frame, frame.f_lasti)
