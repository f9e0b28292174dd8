"""A flag for code that rebuilds something stored, and so must skip checks added since."""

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
