"""Calling the user's rewards, tools and environments, so that their waiting costs no time.

Code runs in the caller's thread, where signals and thread-bound objects work, until it is seen to
wait and to use neither. Code that computes would gain nothing from a thread.
Coroutines share one event loop.
"""

import asyncio
import contextlib
import functools
import inspect
import logging
import signal
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Generator, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from agilerl_llm.data.user_code import OwnGenerators

_log = logging.getLogger("agilerl")
_T = TypeVar("_T")
_U = TypeVar("_U")
_WAITED, _DECAY = 0.2, 0.99
"""The seconds of recent waiting from which calls get threads, and what each call leaves of them."""
_WATCHED = 3
"""The first calls, which are watched whether or not they wait."""
_THREAD_BOUND = {"sqlite3": "SQLite", "greenlet": "greenlets", "_tkinter": "Tk"}
_TIMERS = [getattr(signal, name) for name in ("alarm", "setitimer") if hasattr(signal, name)]
_SHORTEST_WAIT, _BUSY_SHARE = 0.005, 0.1


@dataclass(frozen=True)
class Pending(Generic[_T]):
    """A value that the caller's thread works out once these calls have returned."""

    calls: Sequence[Future[object]]
    result: Callable[[], _T]

    def then(self, change: Callable[[_T], _U]) -> "Pending[_U]":
        return Pending(self.calls, lambda: change(self.result()))

    def is_ready(self) -> bool:
        return all(call.done() for call in self.calls)


class Caller:
    """Of one function, or of one method of many objects. `what` names it in notices."""

    def __init__(self, what: str, overlap: bool = True, one_at_a_time: bool = True) -> None:
        self._what, self._overlap, self._one_at_a_time = what, overlap, one_at_a_time
        self._calls, self._waited, self._is_async = 0, 0.0, False
        self._obstacle = ""
        """What it has been seen to do that needs this thread."""
        self._uses_threads, self._latest = False, list[Future[object]]()

    @property
    def overlaps(self) -> bool:
        """Whether a call is known to return before its work is done."""
        return self._is_async or self._uses_threads

    def __call__(self, work: Callable[[], object], seed: int | None = None) -> Future[object]:
        """With a `seed`, the call has global generators of its own, unless it is in a thread."""
        future, self._calls = Future[object](), self._calls + 1
        if self._uses_threads:
            before, self._latest = self._latest, [future] * self._one_at_a_time
            threading.Thread(target=_after, args=(before, work, future), daemon=True).start()
            return future
        generators = None if seed is None else OwnGenerators(seed)
        is_watched = self._overlap and (self._calls <= _WATCHED or self._waited > _SHORTEST_WAIT)
        with generators or contextlib.nullcontext():
            started, used = time.perf_counter(), time.thread_time()
            with self._watching() if is_watched else contextlib.nullcontext():
                awaitable = _run(work, future)
            seconds, used = time.perf_counter() - started, time.thread_time() - used
        if awaitable:
            self._is_async = True
            _start(awaitable, generators, future)
        elif generators and generators.has_drawn:
            self._obstacle = "draws from a global random generator"
        has_waited = seconds > _SHORTEST_WAIT and used < _BUSY_SHARE * seconds
        self._waited = _DECAY * self._waited + seconds * has_waited
        if is_watched and self._waited > _WAITED:
            self._choose()
        return future

    def _choose(self) -> None:
        self._uses_threads, self._overlap = not self._obstacle, False
        if self._obstacle:
            _log.warning(
                "%s is slow, but it %s, so its calls cannot overlap.", self._what, self._obstacle
            )
        else:
            _log.info(
                "%s waits, so it is called from threads. overlap=False prevents that.", self._what
            )

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """For calls that would fail in a thread, where the user's code may hide the error."""

        def note(frame: object, event: str, function: object) -> None:
            if event == "c_call":
                owner = type(getattr(function, "__self__", None)).__module__
                if owner in _THREAD_BOUND or function in _TIMERS:
                    self._obstacle = f"uses {_THREAD_BOUND.get(owner, 'signals')}"

        if sys.getprofile():  # a profiler would not survive being replaced
            self._obstacle = self._obstacle or "runs under a profiler"
            yield
            return
        sys.setprofile(note)
        try:
            yield
        finally:
            sys.setprofile(None)


def _after(before: list[Future[object]], work: Callable[[], object], into: Future[object]) -> None:
    futures.wait(before)
    try:
        if awaitable := _run(work, into):
            _start(awaitable, None, into)
    except BaseException as error:  # such as SystemExit, which would only end this thread
        into.set_exception(error)


def _run(work: Callable[[], object], into: Future[object]) -> Awaitable[object] | None:
    """Returns what has yet to be awaited, if anything."""
    try:
        result = work()
    except Exception as error:
        into.set_exception(error)
        return None
    if inspect.isawaitable(result):
        return result
    into.set_result(result)
    return None


def _start(work: Awaitable[object], generators: OwnGenerators | None, into: Future[object]) -> None:
    async def finish() -> None:
        try:
            into.set_result(await (_Within(work, generators) if generators else work))
        except BaseException as error:
            into.set_exception(error)

    asyncio.run_coroutine_threadsafe(finish(), _event_loop())


@dataclass(frozen=True)
class _Within:
    """Awaits `work` with these generators in place whenever it runs, and not while it waits."""

    work: Awaitable[object]
    generators: OwnGenerators

    def __await__(self) -> Generator[object, None, object]:
        steps = self.work.__await__()
        go_on: Callable[[], object] = steps.__next__
        while True:
            try:
                with self.generators:
                    awaited = go_on()
            except StopIteration as end:
                return end.value
            try:
                yield awaited
                go_on = steps.__next__
            except BaseException as error:
                go_on = functools.partial(steps.throw, error)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since clients and locks belong to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="agilerl-event-loop", daemon=True).start()
    return loop
