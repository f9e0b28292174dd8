"""Calling the user's rewards, tools and environments, so that their waiting costs no time.

Code runs in the caller's thread, where signals and thread-bound objects work, until it is seen to
wait. Code that computes would gain nothing from a thread. Coroutines share one event loop.
"""

import asyncio
import contextlib
import functools
import inspect
import logging
import threading
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from agilerl_llm.data.user_code import isolated_rng

_log = logging.getLogger("agilerl")
_T = TypeVar("_T")
_U = TypeVar("_U")
_WAITED, _DECAY = 0.2, 0.99
"""The seconds of recent waiting from which calls get threads, and what each call leaves of them."""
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
        self._waited, self._draws, self._is_async = 0.0, False, False
        self._latest: list[Future[object]] = []

    @property
    def overlaps(self) -> bool:
        """Whether a call is known to return before its work is done."""
        return self._is_async or self._uses_threads

    @property
    def _uses_threads(self) -> bool:
        return self._overlap and self._waited > _WAITED and not self._draws

    def __call__(self, work: Callable[[], object], seed: int | None = None) -> Future[object]:
        """With a `seed`, the global generators are seeded for the call, which keeps it in this
        thread if it draws from them.
        """
        future = Future[object]()
        if self._uses_threads:
            before, self._latest = self._latest, [future] * self._one_at_a_time
            threading.Thread(target=_after, args=(before, work, future), daemon=True).start()
            return future
        started, used = time.perf_counter(), time.thread_time()
        with contextlib.nullcontext(bool) if seed is None else isolated_rng(seed) as has_drawn:
            _run(work, future)
            self._draws |= has_drawn()
        self._is_async |= not future.done()
        seconds, used = time.perf_counter() - started, time.thread_time() - used
        has_waited = seconds > _SHORTEST_WAIT and used < _BUSY_SHARE * seconds
        self._waited = _DECAY * self._waited + seconds * has_waited
        if self._overlap and self._draws and self._waited > _WAITED:
            self._overlap = False
            _log.warning(
                "%s is slow, but it draws from a global random generator, so its calls cannot "
                "overlap. Give it a generator of its own.",
                self._what,
            )
        return future


def _after(before: list[Future[object]], work: Callable[[], object], into: Future[object]) -> None:
    futures.wait(before)
    try:
        _run(work, into)
    except BaseException as error:  # such as SystemExit, which would only end this thread
        into.set_exception(error)


def _run(work: Callable[[], object], into: Future[object]) -> None:
    try:
        result = work()
    except Exception as error:
        into.set_exception(error)
        return
    if inspect.isawaitable(result):
        asyncio.run_coroutine_threadsafe(_awaited(result, into), _event_loop())
    else:
        into.set_result(result)


async def _awaited(result: Awaitable[object], into: Future[object]) -> None:
    try:
        into.set_result(await result)
    except BaseException as error:
        into.set_exception(error)


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for the process, since clients and locks belong to the loop that first used them."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="agilerl-event-loop", daemon=True).start()
    return loop
