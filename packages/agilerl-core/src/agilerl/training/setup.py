"""Moved to run.py."""

from typing import Any

from agilerl.training import run


def make_population(config: Any, objects: None, size: int | None = None) -> Any:
    return run.make_population(config, size)
