"""A limit on the weights that are made, so that a few bytes of settings cannot fill the memory."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from agilerl.errors import UsageError

MAX_WEIGHTS = 250_000_000
"""In all of an agent's networks, without their targets."""
_account: ContextVar[list[int] | None] = ContextVar("weights made, and allowed", default=None)


@contextlib.contextmanager
def allowing(limit: int = MAX_WEIGHTS) -> Iterator[None]:
    token = _account.set([0, limit])
    try:
        yield
    finally:
        _account.reset(token)


def spend(count: int) -> None:
    """Before making that many."""
    if account := _account.get():
        account[0] += count
        if account[0] > account[1]:
            raise UsageError(
                f"The declared network has at least {account[0]:,} weights, but may have only "
                f"{account[1]:,}."
            )
