"""Seeded initial weights, and a limit on them, so that a short manifest cannot fill memory."""

import contextlib
import math
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from agilerl.errors import UsageError

MAX_WEIGHTS = 250_000_000
"""In all of an agent's networks, without their targets."""


@dataclass
class _Budget:
    limit: int
    used: int = 0


_budget: ContextVar[_Budget | None] = ContextVar("weight budget", default=None)


@contextlib.contextmanager
def weight_limit(limit: int = MAX_WEIGHTS) -> Iterator[None]:
    """Refuse to create more weights than this within the context."""
    token = _budget.set(_Budget(limit))
    try:
        yield
    finally:
        _budget.reset(token)


def count_weights(count: int) -> None:
    """Call this before allocating them."""
    if budget := _budget.get():
        budget.used += count
        if budget.used > budget.limit:
            raise UsageError(
                f"The declared network has at least {budget.used:,} weights, but may have only "
                f"{budget.limit:,}."
            )


def seed_or_draw(seed: int | None = None) -> int:
    """Unseeded calls follow `torch.manual_seed`, as other modules do."""
    return int(torch.randint(2**31, ())) if seed is None else seed


def generator(seed: int | None) -> np.random.Generator:
    return np.random.default_rng(seed_or_draw(seed))


def orthogonal(rng: np.random.Generator, rows: int, columns: int) -> Tensor:
    """A matrix whose rows are orthonormal, or its columns if they are fewer."""
    normal = rng.standard_normal((max(rows, columns), min(rows, columns)), np.float32)
    q, r = torch.linalg.qr(torch.from_numpy(normal))
    q = q * r.diagonal().sign()  # or some directions would be favoured
    return q if rows >= columns else q.T


def uniform(rng: np.random.Generator, bound: float, *shape: int) -> Tensor:
    count_weights(math.prod(shape))
    return torch.from_numpy(rng.uniform(-bound, bound, shape).astype(np.float32))
