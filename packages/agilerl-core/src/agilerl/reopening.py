"""What an earlier release stored must open, also where a new agent or run would be refused."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_reopening = ContextVar("whether something stored is being built again", default=False)
is_reopening = _reopening.get


@contextlib.contextmanager
def reopening(stored: bool = True) -> Iterator[None]:
    token = _reopening.set(stored)
    try:
        yield
    finally:
        _reopening.reset(token)
